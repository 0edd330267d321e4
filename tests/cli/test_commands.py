import json
import re
import shlex
import shutil

import pytest
import torch

from gaitformer.cli.main import build_parser
from gaitformer.config.files import dump_config, load_config
from gaitformer.runs.run import load_run
from tests.datasets import contents
from tests.helpers import gaitformer, tiny_config
from tests.processes import run_python


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "tiny.yaml"
    path.write_text(dump_config(tiny_config()))
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory, walkers, config):
    out = tmp_path_factory.mktemp("runs") / "my [bold] run"
    assert gaitformer("train", "--config", config, "--data", walkers, "--out", out, "--fused") == 0
    return out


def test_train_applies_overrides_and_says_what_runs(tmp_path, walkers, config, capsys):
    overrides = ["--steps", 3, "--seed=7", "--model.bands", "[4,1]", "--optimizer.lr", "5e-4"]
    assert gaitformer("train", "--config", config, "--data", walkers, "--out", tmp_path, *overrides) == 0
    assert load_run(tmp_path).config == tiny_config(steps=3, seed=7, model__bands=[4, 1], optimizer__lr=5e-4)
    output = capsys.readouterr().out
    assert "Path: reference" in output and re.search(r"step 2/3 .* ETA \d:\d\d:\d\d", output)


def test_train_and_eval_through_triton(tmp_path, walkers, config, triton_device, capsys):
    data = shutil.copytree(
        walkers, tmp_path / "data", ignore=shutil.ignore_patterns("0[05][47]", "1??", "nm-02")
    )
    common = ["--data", data, "--fused"]
    short = ["--steps", 1, "--batch.frames", 2, "--test_frames", 2]
    assert gaitformer("train", "--config", config, "--out", tmp_path / "run", *short, *common) == 0
    assert gaitformer("eval", tmp_path / "run", "--subjects", "005", *common) == 0
    output = capsys.readouterr().out
    assert output.count("Path: fused, Triton kernels") == 2 and "agrees with the reference" in output


def test_eval_gives_one_result_for_any_path_and_batch_size(run, walkers, tmp_path, capsys):
    reports = []
    for options in (["--fused"], ["--batch-size", 1], ["--fused", "--batch-size", 33]):
        assert gaitformer("eval", run, "--data", walkers, "--json", tmp_path / "new/r.json", *options) == 0
        reports.append(json.loads((tmp_path / "new/r.json").read_text()))
    assert reports[0]["cells"] == reports[1]["cells"] == reports[2]["cells"]
    assert (reports[0]["subjects"], reports[0]["sequences"], reports[0]["step"]) == (3, 75, 4)
    output = capsys.readouterr().out
    assert "Probe   018   054   090   126   162  Mean" in output
    assert re.search(rf"^CL .* {reports[0]['rank1']['CL']:.1f}$", output, re.MULTILINE)


TRAIN = "train --config {config} --data {data} --out {out}"
EVAL = "eval {run} --data {data}"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{TRAIN} --data {{out}}/missing", "missing does not exist"),
        (
            f"{TRAIN} --data {{data}}/001",
            "expected <subject>/<condition>/<view>, such as 001/nm-01/090; found bg-01/018/018.pkl",
        ),
        (f"{TRAIN} --split.train 050-060", "none of the training subjects"),
        (f"{TRAIN} --split.test 075-124", "none of the test subjects"),
        (f"{TRAIN} --model.block 3", "did you mean 'model.blocks'"),
        (f"{TRAIN} --steps -1", "steps must be at least 1"),
        (f"{TRAIN} --batch.subjects 5", "the data has 4 training subjects"),
        (f"{TRAIN} --config casia", "neither a file nor a preset"),
        (f"{TRAIN} --config oumvlp", "laid out as casia-b, not as ou-mvlp"),
        (f"{TRAIN} --device cuda:99", "no device"),
        (f"{TRAIN} --out {{run}}", "my [bold] run already holds a run"),
        ("train --data {data} --out {out} --resume", "no run to resume"),
        (f"{TRAIN} --validation.subjects 3", "but the data has 4 training subjects"),
        (f"{TRAIN} --init {{out}}", "is not a folder"),
        (f"{TRAIN} --init {{run}} --model.blocks 1", "model.blocks is 2 there and 1 here"),
        (
            f"{TRAIN} --init {{run}} --split.train 4-7 --split.test 1-2",
            "trained on 2 of this run's test subjects",
        ),
        (f"{TRAIN} --out {{config}}", "is a file"),
        (f"{TRAIN} --out {{config}}/run", "Not a directory"),
        ("eval {out} --data {data}", "is not a folder"),
        (f"{EVAL} --subjects 004-007", "subject 004 is among both"),
        (f"{EVAL} --batch-size 0", "at least 1"),
        (f"{EVAL} --json {{run}}/model.safetensors", "not overwritten"),
        (f"{EVAL} --submission {{out}}.zip", "is for benchmarks that a server scores"),
        ("score {config} --protocol casia-b", "not a .npz file"),
        ("prepare {data} {out} --partition {config}", "header names a training column"),
        ("prepare {data} {out} --test-share 0.5", "a seeded split is for own data"),
        (f"{TRAIN} --model.temporal motion", "no temporal called 'motion'. The known ones are"),
        (f"{TRAIN} --model.temporal max --model.position afpe", "needs model.temporal tam or decoder"),
        (f"{TRAIN} --model.architecture gaitset --loss.classifier arcface", "which has no classifier"),
        (
            f"{TRAIN} --model.architecture gaitpart --model.local_bands [3,1]",
            "must each divide the backbone's",
        ),
        (f"{TRAIN} --model.local_bands [2,2]", "needs model.backbone gaitgl or gaitpart"),
        (f"{TRAIN} --batch.span 5", "at least batch.frames (6)"),
        ("embed {run} {out} --out {out}.npz", "does not exist"),
        ("embed {run} {config} --out {out}.npz", ".yaml is not a supported format"),
        ("embed {run} {data} --out {config}", "must end in .npz"),
        ("export {run} {run}/model.safetensors", "not overwritten"),
        ("identify {run} {data} --gallery {data} --far 1", "needs a calibration"),
        ("identify {run} {data} --gallery {data} --calibration {config}", "is damaged, or of another kind"),
        ("plot afpe {run} --out {out}.gif", "must end in .png"),
        ("plot similarity {run} --frames 1001", "at most 1000"),
        ("complexity casia", "neither a file nor a preset"),
        ("ablate table --config {config} --data {data} --out {out}", "neither a file nor a grid"),
        ("ablate blocks --config {config} --data {data} --out {out} --seeds 1 1", "a seed twice"),
        ("demo --out {run}", "already holds a run"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(
    command, message, run, walkers, config, tmp_path, capsys
):
    before = contents(run)
    places = {"config": config, "data": walkers, "out": tmp_path / "out", "run": run}
    assert gaitformer(*(word.format(**places) for word in command.split())) in (1, 2)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert contents(run) == before and list(tmp_path.iterdir()) == []


def test_a_corrupt_pickle_stops_training_before_it_starts(walkers, config, tmp_path, capsys):
    data = shutil.copytree(walkers, tmp_path / "data")
    (data / "003/bg-01/090/090.pkl").write_bytes(b"\x80\x04junk")
    assert gaitformer("train", "--config", config, "--data", data, "--out", tmp_path / "out") == 1
    assert "003/bg-01/090/090.pkl: truncated, corrupt" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_demo_learns_and_its_next_command_works(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/demo-1").mkdir(parents=True)
    assert gaitformer("demo", "--steps", 120) == 0
    output = capsys.readouterr().out
    before, after = map(float, re.findall(r"(?:before|after) training +NM +([\d.]+)", output))
    assert "Synthetic rank-1" in output and after > before + 15
    assert "rendered a video of 049" in output and output.endswith(" is named 049.\n")

    assert gaitformer(*shlex.split(output.partition("Next: gaitformer ")[2].splitlines()[0])) == 0
    assert re.search(rf"^NM .* {after}$", capsys.readouterr().out, re.MULTILINE)
    assert (tmp_path / "runs/demo-2/model.safetensors").is_file()


def test_the_help_of_train_is_one_screen_and_an_option_lists_every_setting(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    assert gaitformer("train", "--help") == 0
    assert len(capsys.readouterr().out.splitlines()) <= 45
    assert gaitformer("train", "--help-all") == gaitformer("--version") == 0
    text = capsys.readouterr().out
    for name, default in {"steps": 100000, "model.blocks": 6, "loss.arcface_scale": 32.0}.items():
        assert re.search(rf"--{name} .*\(default: {default}\)$", text, re.MULTILINE), name
    assert "--augment.flip " in text
    assert re.search(r"^gaitformer \d+\.\d+\.\d+$", text, re.MULTILINE)


def test_help_needs_no_torch():
    result = run_python("-X", "importtime", "-m", "gaitformer", "eval", "--help")
    assert "--plugin" in result.stdout
    assert not re.search(r"\| +(torch|matplotlib|onnx)$", result.stderr, re.MULTILINE)


def test_every_help_has_an_example_that_parses():
    def parsers(parser):
        nested = [
            x
            for action in parser._actions
            if isinstance(action.choices, dict)
            for x in action.choices.values()
        ]
        return [parser, *(x for child in nested for x in parsers(child))]

    top = build_parser()
    assert len(parsers(top)) == 23
    for parser in parsers(top):
        examples = re.findall(
            r"^  gaitformer (.+)$", parser.format_help().partition("example:")[2], re.MULTILINE
        )
        assert examples, parser.prog
        for example in examples:
            assert f"gaitformer {example}".startswith(parser.prog) and top.parse_args(shlex.split(example))


def test_running_out_of_memory_gets_one_line(run, walkers, monkeypatch, capsys):
    monkeypatch.setattr(
        "gaitformer.inference.embedding.model_input", lambda _: torch.empty(2**60, dtype=torch.uint8)
    )
    assert gaitformer("eval", run, "--data", walkers) == 1
    assert capsys.readouterr().err.startswith("gaitformer: error: out of memory")


def test_print_config_shows_what_would_run_and_needs_no_data(tmp_path, capsys):
    assert gaitformer("train", "--config", "casiab-small", "--model.blocks", 3, "--print_config") == 0
    (tmp_path / "shown.yaml").write_text(capsys.readouterr().out)
    assert load_config(tmp_path / "shown.yaml") == load_config("casiab-small", {"model.blocks": 3})
