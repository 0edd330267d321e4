"""Videos given to `identify`, `enroll`, `embed` and `prepare`."""

import json
import shutil

import pytest
import torch

import gaitformer
from gaitformer.data.footage import SeveralPeople
from gaitformer.data.store import Store
from tests.helpers import gaitformer as command


@pytest.fixture(scope="module")
def masks(videos, tmp_path_factory):
    gaitformer.segment(videos, out := tmp_path_factory.mktemp("masks"))
    return out


def test_a_video_gives_the_embeddings_of_its_segmented_walks(tiny_run, videos, masks):
    model = gaitformer.load(tiny_run)
    assert torch.equal(model.embed(videos / "ann.mp4"), model.embed(masks / "ann"))


def test_identify_answers_each_walk_with_its_times_whichever_way_it_goes(
    tiny_run, videos, masks, tmp_path, capsys
):
    gallery, answers = tmp_path / "people.npz", tmp_path / "answers.json"
    assert (
        command(
            "enroll",
            tiny_run,
            masks / "ann",
            videos / "bo.avi",
            "--walks",
            "1",
            "--gallery",
            gallery,
            "--subject-level",
            "0",
        )
        == 0
    )
    assert command("identify", tiny_run, videos / "ann.mp4", "--gallery", gallery, "--json", answers) == 0
    there, back = json.loads(answers.read_text())["probes"]
    record = json.loads((masks / "ann/walks.json").read_text())["walks"]
    assert [(x["start"], x["end"]) for x in (there, back)] == [(x["start"], x["end"]) for x in record]
    assert (there["in_gallery"], there["mirrored"], back["mirrored"]) == (True, False, True)
    assert [x["subject"] for x in back["ranking"]] == ["ann", "bo"]
    assert f"walk-0002 ({back['start']:.2f} s to {back['end']:.2f} s)" in capsys.readouterr().out


def test_no_bystander_is_filed_under_another_s_name(tiny_run, videos, masks, tmp_path, capsys):
    gallery = tmp_path / "people.npz"
    for source in (videos / "two.mp4", masks / "two"):
        assert command("enroll", tiny_run, source, "--gallery", gallery, "--subject", "Ann") == 1
        error = capsys.readouterr().err
        assert (
            "several people" in error and "walk 2: " in error and "--walks" in error and not gallery.exists()
        )
    for walks, message in (("3", "has no walk 3"), ("other.mp4=1", "fits no video")):
        assert command("enroll", tiny_run, masks / "two", "--gallery", gallery, "--walks", walks) == 1
        assert message in capsys.readouterr().err
    assert gaitformer.enroll(tiny_run, masks / "two/walk-0001", gallery=gallery, subject="Ann").people == {
        "Ann": 1
    }

    with pytest.warns(UserWarning, match="gets no name"):
        embeddings, _ = gaitformer.load(tiny_run).embed_labelled(masks / "two")
    assert [label.subject for label in embeddings.labels] == ["", ""]


def test_prepare_takes_videos_and_asks_about_a_crowded_one(videos, tmp_path):
    source, store = tmp_path / "people", tmp_path / "store"
    for person, name in (("ann", "two.mp4"), ("bo", "bo.avi")):
        (source / person).mkdir(parents=True)
        shutil.copy(videos / name, source / person)
    (source / "bo/cut.avi").write_bytes((videos / "bo.avi").read_bytes()[:40000])
    with pytest.raises(SeveralPeople, match=r"ann/two\.mp4"):
        gaitformer.prepare(source, store)
    assert command("prepare", source, store, "--walks", "two.mp4=1") == 0
    assert [(x.subject, x.path) for x in Store(store).labels] == [
        ("ann", "ann/two/walk-0001"),
        ("bo", "bo/bo/walk-0001"),
    ]
    assert "truncated or corrupt,bo/cut" in (store / "dropped.csv").read_text()


@pytest.mark.filterwarnings("ignore:.*also in the gallery")
def test_the_embeddings_file_of_a_video_gives_the_video_s_answers(tiny_run, videos, masks, tmp_path):
    model, gallery = gaitformer.load(tiny_run), [masks / "ann/walk-0001", masks / "bo/walk-0001"]
    saved, _ = model.embed_labelled(videos / "ann.mp4", out=tmp_path / "e.npz")
    for mirror in (None, True, False):
        direct, stored = (
            model.identify(x, gallery, mirror=mirror) for x in (videos / "ann.mp4", tmp_path / "e.npz")
        )
        assert stored == direct and direct.answers[1].mirrored == (mirror is not False)
    with pytest.warns(
        UserWarning, match="cannot be tried walking the other way"
    ):  # as release 0.4.0 wrote it
        model.identify(saved._replace(mirrored=None, times=None), gallery)


def test_a_folder_of_segment_is_treated_as_its_video(tiny_run, masks, tmp_path, capsys):
    for person, video in (("ann", "ann"), ("bo", "bo")):
        shutil.copytree(masks / video, tmp_path / f"people/{person}/IMG_7")
    store = Store(gaitformer.prepare(tmp_path / "people", tmp_path / "store"))
    assert [(x.subject, x.view) for x in store.labels] == [("ann", ""), ("ann", ""), ("bo", "")]

    shutil.copytree(masks / "two", tmp_path / "people/bo/IMG_8")
    for line in (["train", "--config", "own-data", "--out", tmp_path / "run"], ["eval", tiny_run]):
        assert command(*line, "--data", tmp_path / "people") == 1
        assert "IMG_8 shows several people" in capsys.readouterr().err


def test_one_walk_of_several_people_is_not_enrolled_without_a_question(tiny_run, masks, tmp_path):
    folder = shutil.copytree(masks / "bo", tmp_path / "bo")
    record = json.loads((folder / "walks.json").read_text()) | {"several_people": "two are in view at once"}
    (folder / "walks.json").write_text(json.dumps(record))
    with pytest.raises(SeveralPeople):
        gaitformer.enroll(tiny_run, folder, gallery=tmp_path / "g.npz", subject="Bo")
