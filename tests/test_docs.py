"""The manual's commands and examples work as written, on synthetic stand-ins for the data that they name.

Only the models and the number of steps are shrunk. A `bash` block needs a cluster, and is only parsed.
"""

import json
import re
import shlex
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import yaml

from gaitformer.cli.main import build_parser
from gaitformer.config.files import dotted_settings, load_config
from gaitformer.training.ablation_grids import read_grid
from tests import datasets
from tests.helpers import SHRINK, gaitformer, run_cells_here
from tests.opengait.files import config_of, weights_of, write_checkpoint, write_config
from tests.processes import ROOT
from tests.video.scenes import Actor, film

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTES = [ROOT / f"{x}.md" for x in ("CHANGELOG", "kernels/README", "bench/README", "bench/results/README")]
OTHER_PROGRAMS = ("make ", "pip install ", "pytest ", "python bench/", "python -m bench.", "tensorboard ")
OUTPUTS = ("--out", "--json", "--csv", "--submission")


def blocks(language, pages=PAGES):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [(page.name, code) for page in pages for code in pattern.findall(page.read_text(encoding="utf-8"))]


def examples(language):
    assert blocks(language)
    return [pytest.param(code, id=name) for name, code in blocks(language)]


def arguments_of(line):
    """Those of gaitformer, without the launcher: test_distributed.py has the real one."""
    words = shlex.split(line, comments=True)
    assert words[0] in ("gaitformer", "torchrun", "srun"), line
    return words[words.index("gaitformer") + 1 :]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """Whatever a page takes for granted, under the name that it has there."""
    root, casia_b = tmp_path_factory.mktemp("stock"), datasets.casia_b_files([1, 2, 75, 76])
    for name, files in {
        "CASIA-B-pkl": datasets.merge(
            datasets.as_pickle(folder, datasets.walk(int(folder[:3]), len(folder), folder[-3:]))
            for folder in {name.rpartition("/")[0] for name in casia_b}
        ),
        "data/ou-mvlp": datasets.ou_mvlp_files([1, 2, 3, 4]),
        "Gait3D": datasets.gait3d_files(range(4)),
        "my-masks": datasets.own_files("abcdefgh"),
        "sessions/day1": datasets.own_files(["alice", "bob"]),
        "people": datasets.own_files(["alice", "bob"]),
        "walks": datasets.as_images("unknown-1", datasets.raw_walk(1)),
    }.items():
        datasets.write_files(root / name, files)
    write_config(root, gaitbase := config_of("gaitbase")).rename(root / "gaitbase.yaml")
    write_checkpoint(root, weights_of(gaitbase)).rename(root / "GaitBase-60000.pt")
    gait3d = {"TRAIN_SET": ["0000", "0001"], "TEST_SET": ["0002", "0003"]}
    files = {
        "GaitDatasetB-silh.zip": datasets.zip_bytes(casia_b),
        "CASIA-B.json": json.dumps({"TRAIN_SET": ["001", "002"], "TEST_SET": ["075", "076"]}).encode(),
        "Gait3D.json": json.dumps(gait3d | {"PROBE_SET": ["0002-camid0_videoid2-seq0"]}).encode(),
        "grid.yaml": next(code for _, code in blocks("yaml") if code.startswith("# grid")).encode(),
    }
    datasets.write_files(
        root,
        files
        | {f"data/casia-b/{name}": x for name, x in datasets.casia_b_files([1, 2, *range(75, 81)]).items()},
    )
    for person, name in enumerate(["alice.mp4", "hall.mp4"]):
        film(root / name, [Actor([(0, 225), (2.4, -25)], person)])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        short = {"steps": "2", "split.train": "001-008"}
        patch.setattr("gaitformer.training.demo.load_config", lambda name, _: load_config(name, short))
        for line in (
            "gaitformer demo --out runs/demo",
            "gaitformer train --config casiab-small --data data/casia-b --out runs/small",
            "gaitformer train --config oumvlp --data data/ou-mvlp --out runs/ou",
            "gaitformer eval runs/small --data data/casia-b --json results.json --embeddings embeddings.npz",
        ):
            run(arguments_of(line))
    return root


def run(words):
    if words[0] in ("train", "ablate"):
        words += SHRINK + ["--model.local_bands=[2,2]"] * any(re.match("gait(part|gl)-", x) for x in words)
    expanded = [x for word in words for x in ("=" not in word and sorted(Path().glob(word))) or [word]]
    assert gaitformer(*expanded) == 0, words


@pytest.fixture(scope="module")
def traces():
    return {}


@pytest.fixture
def workspace(tmp_path, monkeypatch, stock, traces, own_parts):
    """An empty folder but for the demo's run. A model is traced once, and a grid runs its last cell."""
    from gaitformer.inference import export
    from gaitformer.runs.run import weights_digest

    def trace_once(model, trace=export._trace):
        return traces.get(key := weights_digest(model)) or traces.setdefault(key, trace(model))

    monkeypatch.setattr(export, "_trace", trace_once)
    monkeypatch.setattr(
        "gaitformer.training.ablation.run_cells", lambda x, *others: run_cells_here(x[-1:], *others)
    )
    monkeypatch.setattr("gaitformer.reports.complexity.PAPER", {"demo": (1, 1)})
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    Path("runs").mkdir()
    Path("runs/demo").symlink_to(stock / "runs/demo")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks("sh", [page])], ids=lambda page: page.name)
def test_commands_run(page, stock, workspace):
    lines = [line for _, code in blocks("sh", [page]) for line in code.splitlines()]
    commands = [arguments_of(line) for line in lines if not line.startswith(OTHER_PROGRAMS)]
    for words in commands:
        if words == ["demo", "--out", "runs/demo"]:  # the stock has run it
            continue
        for before, word in pairwise(words):
            is_output = before in OUTPUTS or (words[0] == "prepare" and word == words[2])
            name = next((x for x in (word, word.partition("/")[0]) if (stock / x).exists()), None)
            if name and not is_output and not Path(name).exists():
                (shutil.copytree if (stock / name).is_dir() else shutil.copy)(stock / name, name)
        run(words)
    assert commands or page.name in ("benchmarks.md", "kernels.md")  # theirs are the benchmark's


@pytest.mark.parametrize("code", examples("bash"))
def test_cluster_commands_parse(code):
    (line,) = [line for line in code.replace("\\\n", "").splitlines() if "gaitformer" in line]
    assert build_parser().parse_args(arguments_of(line)).resume


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_run_and_their_assertions_hold(code, workspace):
    assert "\nassert " in code
    exec(code, {})


@pytest.mark.parametrize("text", examples("yaml"))
def test_each_setting_of_the_yaml_examples_takes_effect(tmp_path, text):
    (path := tmp_path / "example.yaml").write_text(text)
    written = yaml.load(text, yaml.BaseLoader)
    if text.startswith("# grid"):
        pairs = [(x.config, written[x.name]) for x in read_grid(path, "casiab", {})]
    else:
        pairs = [(load_config(path), {name: x for name, x in written.items() if name != "base"})]
    for config, settings in pairs:
        for name, value in dotted_settings(settings).items():
            section, _, key = name.partition(".")
            holder = getattr(config, section)
            found = holder.added.get(key) if key in getattr(holder, "added", ()) else getattr(holder, key)
            assert str(found) == value, name


@pytest.mark.parametrize("page", PAGES + NOTES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        headings = (
            re.findall(r"^#+ (.+)$", path.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
        )
        assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-").lower() for x in headings], anchor
