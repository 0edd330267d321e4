"""Every command agrees on who is who, and no score includes someone whom the weights have seen."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from gaitformer import load
from gaitformer.runs.run import load_run
from tests.datasets import as_images, walk, write_files
from tests.helpers import gaitformer, run_cells_here


def write_walks(*paths):
    """Each is another walk, in a .npy file."""
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, walk(sum(str(path.parent).encode()), int.from_bytes(str(path).encode()), "090", 3))


def write_people(root, names):
    write_walks(*(f"{root}/{name}/walk{take}" for name in names for take in (1, 2)))


def read(path):
    return json.loads(Path(path).read_text())


def subjects(path="e.npz"):
    return sorted(set(np.load(path)["subjects"].tolist()))


def test_every_command_asks_who_the_people_are_and_takes_the_answer(run, monkeypatch, capsys):
    monkeypatch.setattr("gaitformer.training.ablation.run_cells", run_cells_here)
    write_walks(*(f"tree/{day}/{name}/w{n}" for day in ("mon", "tue") for name in "abcde" for n in (1, 2)))
    Path("grid.yaml").write_text("full:\n")
    for line in (
        "prepare tree store",
        "train --data tree --out run",
        "eval RUN --data tree --json r.json",
        "embed RUN tree --out e.npz",
        "identify RUN tree/mon/a --gallery tree --json a.json",
        "ablate grid.yaml --data tree --out grid --seeds 0",
    ):
        run(line, status=1)
        assert "--subject-level 2 if they are a, b, ..., e" in capsys.readouterr().err, line
        run(f"{line} --subject-level 2")
    assert subjects() == list("abcde") == sorted(set(read("store/index.json")["subject"]))
    assert read("r.json")["subjects"] == read("a.json")["gallery"]["people"] == 5
    assert (
        load_run(Path("run")).config.model.classes == 3
        and read("grid/full/seed-0/eval.json")["subjects"] == 2
    )

    run("prepare tree days --subject-level 1")
    for data in ("store", "days --subject-level 2"):
        run(f"eval RUN --data {data} --json s.json")
        assert read("s.json") == read("r.json")
        run(f"embed RUN {data} --out e.npz")
        assert subjects() == list("abcde")


def test_unlabelled_probes_are_embedded_and_identified_but_never_scored(run, capsys):
    write_people("tree/gallery", "abc")
    write_walks("tree/probe/x7", "tree/probe/a")
    run("prepare tree store")
    assert "2 sequences (a probe without a subject): probe/a, probe/x7" in capsys.readouterr().out
    for paths in ("tree", "tree/gallery tree/probe"):
        run(f"embed RUN {paths} --out e.npz")
        assert subjects() == ["", "a", "b", "c"]
    for line in ("score e.npz --protocol custom", "eval RUN --data tree", "eval RUN --data store"):
        run(f"{line} --json r.json")
        assert (read("r.json")["subjects"], read("r.json")["probes"]) == (3, 6)
    run("identify RUN tree/probe --gallery e.npz --json a.json")
    assert read("a.json")["gallery"] == {"people": 3, "sequences": 6} and len(read("a.json")["probes"]) == 2

    np.savez("old.npz", embeddings=np.eye(4), subjects=["gallery", "gallery", "probe", "probe"])
    run("score old.npz --protocol custom", status=1)
    assert "unlabelled probes cannot be scored" in capsys.readouterr().err


def test_a_folder_and_its_store_test_the_same_people(run):
    write_people("people", "abcdef")
    run("prepare people store")
    run("prepare people chosen --test-share 0.3")
    for data, count in (("people", 6), ("store", 6), ("chosen", 2)):
        run(f"eval RUN --data {data} --embeddings e.npz")
        assert len(subjects()) == count


def test_score_leaves_out_the_training_subjects_as_eval_does(run, capsys):
    write_people("people", "abcdef")
    run("train --data people --out run")
    run("eval run --data people --json eval.json")
    run("embed run people --out e.npz")
    assert np.load("e.npz")["trained_on"].tolist() == read("run/partition.json")["TRAIN_SET"]
    run("score e.npz --protocol custom --json r.json")
    assert all(read("r.json")[key] == read("eval.json")[key] for key in ("subjects", "probes", "rank1"))
    assert read("r.json")["verification"]["other_pairs"] == 8
    run("identify run people/a --gallery e.npz --calibration r.json")
    run("score e.npz --protocol custom --other-people --json r.json")
    assert (read("r.json")["subjects"], read("r.json")["training_subjects"]) == (6, "other people")

    run(f"embed run people/{read('run/partition.json')['TRAIN_SET'][0]} --out e.npz")
    run("score e.npz --protocol custom", status=1)
    assert "trained on all the test subjects" in capsys.readouterr().err


def test_a_run_remembers_everyone_through_init_and_resuming(run, capsys):
    for name, names in (("one", "abcd"), ("two", "efgh"), ("three", "ijkl")):
        write_people(name, names)
    run("train --data one --out a --split.test_share 0")
    run("train --data two --out b --init a")
    run("train --data three --out c --init b")
    shutil.rmtree("a")
    run("train --data three --out c --resume --steps 3")
    run("eval c --data one", status=1)
    assert "trained on all the test subjects (a, b, ..., d)" in capsys.readouterr().err
    run("eval c --data two --embeddings e.npz")
    assert subjects() == read("b/partition.json")["TEST_SET"]
    run("embed c one --out e.npz")
    assert np.load("e.npz")["trained_on"].tolist() == list("abcd")

    run("train --data one --out d --init c", status=1)
    (line,) = capsys.readouterr().err.splitlines()
    assert "c was trained on 1 of this run's test subjects" in line and not Path("d").exists()
    run("train --data one --out d --init c --split.test_share 0 --validation.subjects 2", status=1)
    assert "were trained on all but 0 of the training subjects" in capsys.readouterr().err


def test_namesakes_of_an_earlier_stage_can_be_tested_but_the_earlier_people_cannot(run, walkers):
    write_people("one", "1234")
    write_walks(*(f"two/{name}/take{take}" for name in "1234" for take in (1, 2)))
    run("train --data one --out a --split.test_share 0")
    run("train --data two --out b --init a --other-people")
    run("eval b --data two")
    run("eval b --data one", status=1)
    run(f"train --data {walkers} --out public --split.train 1-4 --split.test 5-7")
    run("train --data two --out c --init public")
    run("eval c --data two")
    run(f"eval c --data {walkers} --subjects {read('c/partition.json')['TEST_SET'][0]}", status=1)


def test_init_refuses_weights_that_are_not_finite(run, tiny_run, walkers, capsys):
    path = shutil.copytree(tiny_run, Path("broken")) / "model.safetensors"
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    tensors["head.projection"][0, 0, 0] = float("nan")
    save_file(tensors, path, safe_open(tiny_run / path.name, "pt").metadata())
    arguments = ["--config", tiny_run / "config.yaml", "--data", walkers, "--init", "broken", "--out", "new"]
    assert gaitformer("train", *arguments) == 1 and not Path("new").exists()
    assert "not finite, such as head.projection" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["{}", "{}.store", "{}.npz"])
def test_several_galleries_are_searched_and_their_people_merged_only_when_asked(run, form):
    for site, names in (("north", ["ann", "bo"]), ("south", ["ann", "cy"])):
        write_people(site, names)
        run(f"prepare {site} {site}.store")
        run(f"embed RUN {site} --out {site}.npz")
    north, south = form.format("north"), form.format("south")
    write_walks("probe")
    line = f"identify RUN probe.npy --gallery {north} --gallery {south} --gallery {north} --json a.json"
    for option, expected in (("", {f"{north}/ann", f"{south}/ann"}), ("--merge-people", {"ann"})):
        run(f"{line} {option}")
        assert {x["subject"] for x in read("a.json")["probes"][0]["ranking"]} == expected | {"bo", "cy"}
        assert read("a.json")["gallery"]["sequences"] == 8


@pytest.mark.filterwarnings("ignore:Folders of one name")
def test_several_paths_are_people_or_folders_of_people(run, tiny_run, capsys):
    write_people("north", ["ann", "bo"])
    write_people("south", ["ann"])
    write_walks("x/001/nm-01/090", "x/001/nm-02/090", "y/001/nm-01/090")
    for paths, expected in {
        "north/ann north/bo": ["ann", "bo"],
        "north/ann": ["ann"],
        "north/ann/walk1.npy north/ann/walk2.npy": ["walk1", "walk2"],
        "north south --subject-level 1": ["bo", "north/ann", "south/ann"],
        "north/ann south/ann north/bo --subject-level 0 --merge-people": ["ann", "bo"],
        "x/001/nm-01 x/001/nm-02": ["001"],
        "x y": ["x/001", "y/001"],
    }.items():
        run(f"embed RUN {paths} --out e.npz")
        assert subjects() == expected, paths
    for paths in ("north south", "north/ann north/bo south/ann"):
        run(f"embed RUN {paths} --out e.npz", status=1)
        assert "--subject-level 0 if they are " in capsys.readouterr().err
    model = load(tiny_run)
    assert model.identify(walk(9), [["north"], ["south"]]).people == ["bo", "north/ann", "south/ann"]
    found = model.identify(walk(9), [model.embed_labelled(site)[0] for site in ("north", "south")])
    assert found.people == ["bo", "embeddings 1/ann", "embeddings 2/ann"]


def test_frames_beside_the_people_s_folders_do_not_make_them_one_person(run):
    write_people("people", "ab")
    write_files(Path(), as_images("people", walk(1)))
    run("embed RUN people --out e.npz", status=3)
    assert subjects() == ["a", "b"]


def test_a_probe_that_is_in_the_gallery_is_flagged(run, capsys):
    write_people("people", "ab")
    write_walks("new")
    shutil.copy("people/a/walk1.npy", "copy.npy")
    run("identify RUN people/b/walk2.npy copy.npy new.npy --gallery people --json a.json")
    assert [probe["in_gallery"] for probe in read("a.json")["probes"]] == [True, True, False]
    output = capsys.readouterr()
    assert output.out.count("found itself") == 2 and "2 of 3 probes are also in the gallery" in output.err


def test_one_person_under_two_names_is_one_subject(run, capsys):
    write_people("people", "bcd")
    Path("people/a").symlink_to("d")
    for line in (
        "eval RUN --data people --embeddings",
        "embed RUN people --out",
        "embed RUN people/a people/b people/c people/d --out",
    ):
        run(f"{line} e.npz")
        assert subjects() == list("bcd") and "a link to" in "".join(capsys.readouterr()), line


@pytest.mark.parametrize("names", [("01", "02"), ("IMG_0001", "IMG_0002"), ("left", "right")])
def test_enroll_asks_whose_walks_these_are_unless_they_are_named_like_walks(run, capsys, names):
    write_walks(*(f"people/{person}/{name}" for person in ("ann", "ben") for name in names))
    run("enroll RUN people/ann --gallery g.npz", status=1)
    assert "--subject NAME" in capsys.readouterr().err and not Path("g.npz").exists()
    run("enroll RUN people/ann --gallery g.npz --subject ann")
    run("enroll RUN people/ben --gallery g.npz --subject-level 0")
    write_people("people", ["cy"])
    run("enroll RUN people/cy --gallery g.npz")
    assert subjects("g.npz") == ["ann", "ben", "cy"]


def test_a_removal_happens_only_if_everything_else_succeeds(run, capsys):
    write_people("people", ["Bob", "bob"])
    run("enroll RUN people --gallery g.npz")
    before = Path("g.npz").read_bytes()
    write_walks("new")
    Path("broken.npy").write_bytes(b"junk")
    for paths in ("people/Bob/walk1.npy", "new.npy broken.npy", "new.npy missing"):
        run(f"enroll RUN {paths} --gallery g.npz --remove bob --subject bob", status=1)
        assert "the gallery is unchanged" in capsys.readouterr().err and Path("g.npz").read_bytes() == before
    run("enroll RUN new.npy --gallery g.npz --remove bob --subject bob")
    assert np.load("g.npz")["subjects"].tolist() == ["Bob", "Bob", "bob"]


def test_a_partition_file_stands_for_the_subject_level(run):
    write_people("tree/patients", "abc")
    write_people("tree/controls", "def")
    Path("p.json").write_text(json.dumps({"TRAIN_SET": list("abde"), "TEST_SET": list("cf")}))
    run("prepare tree store --partition p.json")
    run("train --data tree --out run --partition p.json")
    for data in ("store", "tree --partition p.json"):
        run(f"eval run --data {data} --embeddings e.npz")
        assert subjects() == ["c", "f"]


def test_training_on_one_person_names_that_cause(run, walkers, capsys):
    write_people("one", "a")
    for data in ("one", "one/a", walkers / "001"):
        run(f"train --data {data} --out run", status=1)
        assert "at least two people" in capsys.readouterr().err, data


def test_results_say_who_was_scored_and_whether_the_probe_s_camera_counts(run, walkers, capsys):
    write_walks(
        *(f"part/{x}/nm-0{n}/{view}" for x in ("075", "078") for n in (1, 5) for view in ("000", "090"))
    )
    run("eval RUN --data part --subjects 075-124 --json r.json")
    assert "same-camera" not in capsys.readouterr().out
    run("compare r.json")
    run("inspect part --run RUN --subjects 075-124 --out page.html")
    for text in (capsys.readouterr().err, Path("page.html").read_text()):
        assert "Test subjects: 075, 078 (2 of 075-124)." in text
    write_people("people", "ab")
    run("eval RUN --data people")
    assert "same-camera matches count" in capsys.readouterr().out


def test_saved_probes_are_mirrored_as_the_walks_are_or_refused(run, capsys):
    write_people("people", "ab")
    np.save("probe.npy", np.load("people/b/walk1.npy")[:, :, ::-1])
    run("embed RUN probe.npy --out plain.npz")
    run("identify RUN plain.npz --gallery people --mirror", status=1)
    assert "embed --mirror" in capsys.readouterr().err
    run("embed RUN probe.npy --out both.npz --mirror")
    for option in ("", "--mirror"):
        run(f"identify RUN probe.npy --gallery people --json a.json {option}")
        run(f"identify RUN both.npz --gallery people --json b.json {option}")
        assert read("a.json") == read("b.json") and read("a.json")["probes"][0]["mirrored"] == bool(option)


def test_a_copy_of_a_walk_is_never_scored_against_it(run, capsys):
    write_people("people", "abc")
    run("eval RUN --data people --json before.json")
    shutil.copy("people/a/walk1.npy", "people/a/walk3.npy")
    run("embed RUN people --out e.npz")
    for line in ("eval RUN --data people", "score e.npz --protocol custom"):
        run(f"{line} --json after.json")
        assert all(read("after.json")[key] == read("before.json")[key] for key in ("probes", "rank1", "mAP"))
    assert "(an identical copy): a/walk3.npy = a/walk1.npy" in capsys.readouterr().out
