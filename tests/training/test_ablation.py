import json
import pickle
import shutil
import signal
import statistics
import time

import pytest

from gaitformer.config.files import dump_config, load_config
from gaitformer.errors import InputError
from gaitformer.runs.run import build_model, load_run
from gaitformer.training.ablation_grids import grid_names, read_grid
from tests.helpers import gaitformer, run_cells_here, tiny_config
from tests.processes import start_python

GRID = "full:\nmax: {model.temporal: max, model.bands: [4, 1]}\n"


@pytest.fixture
def command(tmp_path, walkers):
    (tmp_path / "grid.yaml").write_text(GRID)
    (tmp_path / "tiny.yaml").write_text(dump_config(tiny_config(steps=2, split__test="005-006")))
    places = ["--config", tmp_path / "tiny.yaml", "--data", walkers, "--out", tmp_path / "out"]
    return ["ablate", tmp_path / "grid.yaml", *places, "--device", "cpu"]


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr("gaitformer.training.ablation.run_cells", run_cells_here)


def test_means_and_spreads_grow_with_the_seeds_and_nothing_runs_twice(command, tmp_path, in_process, capsys):
    assert gaitformer(*command, "--seeds", 3) == 0
    first = (tmp_path / "out/max/seed-3/eval.json").stat().st_mtime_ns
    assert gaitformer(*command, "--seeds", 3, 4) == 0
    assert (tmp_path / "out/max/seed-3/eval.json").stat().st_mtime_ns == first
    expected = tiny_config(steps=2, seed=4, model__temporal="max", model__bands=[4, 1], split__test="005-006")
    assert load_run(tmp_path / "out/max/seed-4").config == expected

    scores = [
        json.loads((tmp_path / f"out/max/seed-{n}/eval.json").read_text())["rank1"]["CL"] for n in (3, 4)
    ]
    mean, deviation = statistics.fmean(scores), statistics.stdev(scores)
    results = json.loads((tmp_path / "out/results.json").read_text())["rank1"]
    assert results["max"]["CL"] == {
        "mean": mean,
        "deviation": deviation,
        "seeds": {"3": scores[0], "4": scores[1]},
    }
    output = capsys.readouterr().out
    assert "2 of 4 runs are done" in output and output.endswith(f"{mean:.1f} ± {deviation:.1f}\n")


def test_other_settings_or_data_never_get_the_old_scores(command, walkers, tmp_path, in_process, capsys):
    (tmp_path / "grid.yaml").write_text("full:\n")
    assert gaitformer(*command, "--seeds", 0) == 0
    assert gaitformer(*command, "--steps", 3) == 1
    assert "was trained with steps 2, not 3" in capsys.readouterr().err
    for subject in range(1, 7):
        (tmp_path / "fewer").mkdir(exist_ok=True)
        (tmp_path / f"fewer/{subject:03d}").symlink_to(walkers / f"{subject:03d}")
    assert gaitformer(*command, "--data", tmp_path / "fewer") == 1
    assert "trained on other data" in capsys.readouterr().err


def test_any_changed_frame_or_base_setting_is_noticed(command, walkers, tmp_path, in_process, capsys):
    (tmp_path / "grid.yaml").write_text("full:\n")
    data = shutil.copytree(walkers, tmp_path / "data")
    command = [*command, "--data", data, "--seeds", 0]
    assert gaitformer(*command) == 0
    base = (tmp_path / "tiny.yaml").read_text()
    (tmp_path / "tiny.yaml").write_text(base.replace("triplet_margin: 0.2", "triplet_margin: 0.3"))
    assert gaitformer(*command) == 1 and "loss.triplet_margin 0.2, not 0.3" in capsys.readouterr().err
    (tmp_path / "tiny.yaml").write_text(base)
    frames = pickle.loads((path := data / "006/nm-05/162/162.pkl").read_bytes())
    frames[7] = frames[7, :, ::-1]
    path.write_bytes(pickle.dumps(frames))
    assert gaitformer(*command) == 1 and "trained on other data" in capsys.readouterr().err


def test_unchanged_files_are_not_read_again(command, walkers, tmp_path, in_process, monkeypatch, capsys):
    (tmp_path / "grid.yaml").write_text("full:\n")
    command = [*command, "--data", store := tmp_path / "store", "--seeds", 0]
    assert gaitformer("prepare", walkers, store) == 0 and gaitformer(*command) == 0
    with monkeypatch.context() as patch:
        patch.setattr("gaitformer.training.ablation.in_order", lambda *_: pytest.fail("read again"))
        assert gaitformer(*command) == 0
    with (store / "frames.u8").open("r+b") as frames:
        frames.seek(-1, 2), frames.write(b"x")
    assert gaitformer(*command) == 1 and "trained on other data" in capsys.readouterr().err


def test_other_results_are_not_overwritten(command, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    assert gaitformer(*command, "--out", tmp_path) == 1 and (tmp_path / "results.csv").read_text() == "mine"


def test_a_stopped_grid_resumes_and_a_failure_spares_the_others(command, tmp_path, capsys):
    (tmp_path / "grid.yaml").write_text("slow: {steps: 150, model.temporal: max}\nbad: {batch.subjects: 9}\n")
    process, log = start_python("-m", "gaitformer", *command, "--seeds", 0), tmp_path / "out/slow/seed-0.log"
    while process.poll() is None and not (log.exists() and "step 2/150" in log.read_text()):
        time.sleep(0.02)
    process.send_signal(signal.SIGTERM)
    assert "same command again" in process.communicate()[1] and process.returncode == 143

    assert gaitformer(*command, "--seeds", 0, "--jobs", 2) == 1
    output = capsys.readouterr()
    assert "Resuming" in log.read_text() and load_run(tmp_path / "out/slow/seed-0").step == 150
    assert "Failed: bad, seed 0: gaitformer: error: batch.subjects is 9" in output.out
    assert [line.split()[:2] for line in output.out.splitlines()[-2:]] == [["slow", "1"], ["bad", "0"]]


@pytest.mark.parametrize("name", grid_names())
def test_a_built_in_grid_s_variants_all_differ(name):
    variants = read_grid(name, "gaitgl-casiab" if name == "plug-in" else "casiab", {})
    assert len({dump_config(variant.config) for variant in variants}) == len(variants) > 1


def test_the_components_are_table_7_s():
    models = [build_model(x.config) for x in read_grid("components", "demo", {})]
    got = [(x.config.parts["temporal"].name, getattr(x.temporal, "position", "none")) for x in models]
    assert got == [
        ("tam", "afpe"),
        ("tam", "none"),
        ("decoder", "afpe"),
        ("decoder", "none"),
        ("max", "none"),
    ]


@pytest.mark.parametrize("baseline", ["gaitpart", "gaitgl"])
def test_the_plug_in_grid_gives_the_presets(baseline):
    configs = [variant.config for variant in read_grid("plug-in", f"{baseline}-oumvlp", {})]
    assert configs == [load_config(f"{baseline}-oumvlp"), load_config(f"{baseline}-tpa-oumvlp")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("../up: {}", "a name has"),
        ("results.json: {}", "a name has"),
        ("a: {}\nA: {}", "only in case"),
        ("a: {}\na: {}", "given twice"),
        ("a: {model.block: 2}", "variant 'a': unknown setting"),
        ("a: {seed: 2}", "--seeds"),
        ("steps: 2", "must hold variants"),
        ("", "must hold variants"),
    ],
)
def test_a_bad_grid_is_refused(tmp_path, text, message):
    (tmp_path / "grid.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_grid(str(tmp_path / "grid.yaml"), "demo", {})
