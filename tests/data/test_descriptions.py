"""Data sets as registered parts: a user's description works as ours do, and other code knows no names."""

import ast
import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import gaitformer as package
from gaitformer import registry
from gaitformer.data.description import dataset_named
from gaitformer.data.store import Store
from gaitformer.errors import InputError
from gaitformer.masks.sequence import Label
from gaitformer.runs.seen import Seen, Stage
from tests.datasets import as_images, casia_b_files, merge, raw_walk, walk, write_files, zip_bytes
from tests.helpers import SHRINK, gaitformer
from tests.processes import ROOT, run_python

CORRIDOR = merge(
    as_images(f"cam{camera}/p{subject:02d}_{condition}", raw_walk(subject, take, view))
    for subject in range(1, 7)
    for camera, view in ((1, "054"), (2, "090"))
    for take, condition in enumerate(("slow1", "slow2", "bag1"))
)


@pytest.fixture(autouse=True)
def forget(monkeypatch, tmp_path):
    """Gives the function that unregisters the test's data sets, as a new process would have it."""
    known = {name: registry.lookup("dataset", name) for name in registry.names("dataset")}
    built_in = {name: x for name, x in known.items() if x.__module__.startswith("gaitformer.")}

    def reset():
        monkeypatch.setitem(registry._parts, "dataset", dict(built_in))
        monkeypatch.setattr(registry, "plugins", [])

    reset()
    monkeypatch.chdir(tmp_path)
    return reset


def describe(name="mine", **attributes):
    package.register("dataset", name)(type("Mine", (package.Dataset,), attributes))


def read(path):
    return json.loads(Path(path).read_text())


def test_the_example_goes_through_every_command(forget, capsys):
    """With the commands that docs/data.md gives."""
    example, page = (ROOT / "examples/my_dataset.py").read_text(), (ROOT / "docs/data.md").read_text()
    code, commands = (re.findall(rf"```{x}\n(.*?)```", page, re.DOTALL)[0] for x in ("py", "shell"))
    assert example.endswith(code) and len(example.splitlines()) < 25
    write_files(Path(), {"examples/my_dataset.py": example.encode(), "grid.yaml": b"full:\n"})
    write_files(Path("corridor"), CORRIDOR)
    for line in (
        *commands.replace("gaitformer ", "").splitlines(),
        "train --data data/corridor --out runs/corridor --resume --steps 3",
        "ablate grid.yaml --config casiab-small --data corridor --out grid --seeds 0",  # in another process
    ):
        assert gaitformer(*line.split(), *SHRINK * ("--config" in line)) == 0, line
    results = read("eval.json")
    assert read("runs/corridor/partition.json")["TEST_SET"] == ["p03", "p06"]
    assert (results["protocol"], list(results["rank1"])) == ("corridor", ["Slow", "Bag"])
    assert (
        results["cells"]["Bag"]["1"]["2"]["probes"] == 2 and results["cells"] == read("score.json")["cells"]
    )
    assert np.load("corridor.npz")["trained_on"].tolist() == ["p01", "p02", "p04", "p05"]
    assert list(read("grid/results.json")["rank1"]["full"]) == ["Slow", "Bag"]

    assert package.load("runs/corridor").run.step == 3

    forget()
    for line in (
        "train --config casiab --data data/corridor --out new",
        "eval runs/corridor --data corridor",
    ):
        assert gaitformer(*line.split()) == 1
        assert re.search("no dataset called 'corridor'.*--plugin", capsys.readouterr().err), line


@pytest.mark.parametrize("line", ["prepare . ../store --dataset casiab", "score . --protocol casiab"])
def test_a_misspelt_name_lists_the_known_ones(line, capsys):
    assert gaitformer(*line.split()) == 1
    assert "casia-b, casia-e, ccgr, ccgr-mini, ccpg, custom, gait3d, grew, ou-mvlp" in capsys.readouterr().err


def test_a_faulty_description_is_named():
    describe("nobody", layout=r"(?P<person>\d+)")
    package.register("dataset", "plain")(type("Plain", (), {}))
    for name, message in (("nobody", r"needs a group \(\?P<subject>"), ("plain", "must be a subclass")):
        with pytest.raises(InputError, match=message):
            dataset_named(name)


@pytest.mark.parametrize(
    ("gallery", "probes"),
    [(["nm-01"], {"NM": "nm-05"}), ("nm-01", {"NM": ["nm-05"]}), ({"BG": "x"}, {"NM": "y"})],
)
def test_a_faulty_protocol_is_named(gallery, probes):
    with pytest.raises(InputError, match="need a regular expression"):
        package.CrossView(gallery, probes)


def test_a_description_laid_out_like_ours_wins_when_it_is_named_or_is_the_run_s():
    """It is own data, so its specks are cleaned away. Embedded as CASIA-B, they would stay."""
    describe(layout=r"(?P<subject>\d+)/(?P<condition>nm-\d+)/(?P<view>\d+)", ranges=("1-2", "3-4"))
    specked = raw_walk(4, 1).copy()
    specked[:, 0, 0] = 255
    files = casia_b_files(range(1, 5)) | as_images("004/nm-05/090", specked, "004-nm-05-090-{:03d}.png")
    source = write_files(Path("source"), files)
    assert Store(package.prepare(source, "theirs")).dataset.name == "casia-b"
    assert Store(package.prepare(source, "store", dataset="mine")).dataset.name == "mine"
    assert gaitformer("train", "--config", "casiab", "--data", "store", "--out", "run", *SHRINK) == 0
    assert package.evaluate("run", source).protocol == "mine"
    model = package.load("run")
    assert model.embed(source).allclose(model.embed("store"), atol=1e-6)
    assert not model.embed(source).allclose(model.embed("theirs"), atol=1e-6)


def test_a_layout_that_fits_any_names_leaves_each_file_a_walk_and_gets_a_seeded_split():
    describe(layout="(?P<subject>[^/]+)/(?P<condition>[^/]+)/(?P<view>[^/]+)")
    files = {
        f"{name}/coat/{view}.pkl": pickle.dumps(walk(ord(name), ord(view)))
        for name in "abc"
        for view in ("l", "r")
    }
    store = Store(package.prepare(write_files(Path("source"), files), "store"))
    assert (store.dataset.name, store.labels[1][:3], len(store.partition.test)) == (
        "mine",
        ("a", "coat", "r"),
        1,
    )


def test_a_description_chooses_among_a_walk_s_files_and_keeps_an_archive_s_top_folder():
    describe(layout=r"cam(?P<view>\d)/(?P<subject>\d+)", file=r".*-aligned\.pkl")
    files = {
        f"cam1/{subject}/{name}.pkl": pickle.dumps(walk(subject, frames=frames))
        for subject in (1, 2)
        for name, frames in (("a-aligned", 5), ("a", 6))
    }
    Path("one-camera.zip").write_bytes(zip_bytes(files))
    sequences = Store(package.prepare("one-camera.zip", "store")).read([0, 1])
    assert [(x.label.key, len(x.frames)) for x in sequences] == [("1-1", 5), ("2-1", 5)]


@pytest.mark.parametrize(
    ("attributes", "shared"),
    [({}, {"1"}), ({"published": True}, set()), ({"published": True, "same_people_as": "casia-b"}, {"1"})],
)
def test_only_another_benchmark_s_subjects_are_taken_for_other_people(attributes, shared):
    describe(**attributes)
    labels = [Label("001", "", "")]
    assert Seen((Stage("casia-b", ["1"], [], []),)).among("mine", labels) == shared
    assert Seen((Stage("not loaded", ["1"], [], []),)).among("mine", labels) == {"1"}


def test_preparing_does_not_import_torch():
    write_files(Path("source"), casia_b_files([1]))
    result = run_python(
        "-X", "importtime", "-m", "gaitformer", "prepare", Path("source").resolve(), Path("store").resolve()
    )
    assert "Found CASIA-B" in result.stdout and not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


def mentions(source, name):
    """Strings that are the data set's name, and identifiers that contain it."""
    plain, found = re.sub("[-_]", "", name), []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and str(node.value).lower() == name:
            found.append(node.value)
        words = [getattr(node, key, None) for key in ("id", "attr", "name", "arg", "module")]
        found += [x for x in words if isinstance(x, str) and plain in x.replace("_", "").lower()]
    return found


def test_no_data_set_s_name_is_used_outside_its_description():
    assert mentions('CASIA_B_TEST if x == "casia-b" else "like CASIA-B"', "casia-b") == [
        "CASIA_B_TEST",
        "casia-b",
    ]
    sources = {path: path.read_text(encoding="utf-8") for path in (ROOT / "gaitformer").rglob("*.py")}
    for path in (ROOT / "gaitformer/opengait/configs").glob("*.py"):
        # In OpenGait's files, one `dataset_name` is the default, and two choose the deeper GaitGL.
        sources[path] = re.sub('"(CASIA-B|OUMVLP|GREW)"', '""', sources[path])
    for name in registry.names("dataset"):
        home = ROOT / f"{registry.lookup('dataset', name).__module__.replace('.', '/')}.py"
        assert [path for path, text in sources.items() if mentions(text, name)] == [home], name
