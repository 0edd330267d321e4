import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest
import torch

import gaitformer
from gaitformer.errors import InputError
from gaitformer.evaluation.embeddings_file import read_embeddings
from gaitformer.inference.embedding import BatchEmbedder
from tests.helpers import gaitformer as command

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.fixture
def model(tiny_run):
    return gaitformer.load(tiny_run)


@pytest.fixture
def gallery(model, walkers, tmp_path):
    gaitformer.enroll(model, [walkers / "004/nm-01", walkers / "005/nm-01"], gallery=tmp_path / "people.npz")
    return tmp_path / "people.npz"


def test_only_new_walks_are_embedded(model, gallery, walkers, tmp_path, monkeypatch):
    embedded, embed = [], BatchEmbedder.__call__
    monkeypatch.setattr(
        BatchEmbedder, "__call__", lambda self, x, *y: embedded.extend(x) or embed(self, x, *y)
    )
    moved = shutil.copytree(walkers / "005/nm-01", tmp_path / "moved")
    result = gaitformer.enroll(model, [moved, walkers / "005/nm-02/090"], gallery=gallery, subject="5")
    assert result.people == {"004": 5, "005": 6} and len(result.known) == 5 and len(embedded) == 1
    saved = read_embeddings(gallery)
    assert torch.equal(saved.values[-1], model.embed(walkers / "005/nm-02/090")[0])


def test_a_file_with_new_frames_is_added_beside_the_old(model, walkers, tmp_path):
    for view in ("018", "090"):
        shutil.copy(walkers / f"005/nm-01/{view}/{view}.pkl", tmp_path / "today.pkl")
        result = gaitformer.enroll(model, tmp_path / "today.pkl", gallery=tmp_path / "g.npz", subject="Åsa")
    assert result.people == {"Åsa": 2} and len(read_embeddings(tmp_path / "g.npz").labels) == 2


def test_a_walk_gets_one_name(tiny_run, gallery, walkers, capsys):
    before = gallery.read_bytes()
    assert (
        command("enroll", tiny_run, walkers / "005/nm-01/090", "--gallery", gallery, "--subject", "Bo") == 3
    )
    assert "is enrolled as 005" in capsys.readouterr().err and gallery.read_bytes() == before


def test_a_person_is_removed_wholly(tiny_run, gallery, walkers, capsys):
    assert read_embeddings(gallery).trained_on == ["004"]
    assert command("enroll", tiny_run, "--gallery", gallery, "--remove", "4") == 0
    with np.load(gallery) as arrays:
        texts = [x for name in ("subjects", "paths", "trained_on") for x in arrays[name].tolist()]
        assert len(arrays["embeddings"]) == 5 and not any("004" in Path(x).parts for x in texts)
    assert command("enroll", tiny_run, "--gallery", gallery) == 0
    assert capsys.readouterr().out.split()[-4:] == ["Person", "Walks", "005", "5"]
    assert command("enroll", tiny_run, "--gallery", gallery, "--remove", "004") == 1

    assert gaitformer.enroll(tiny_run, gallery=gallery, remove="005").people == {}
    assert gaitformer.enroll(tiny_run, walkers / "006/nm-01", gallery=gallery).people == {"006": 5}


def test_other_files_are_refused_unchanged(model, walkers, tmp_path):
    other = shutil.copy(FIXTURES / "release-0.3/embeddings.npz", tmp_path / "other.npz")
    np.savez(masks := tmp_path / "masks.npz", masks=np.zeros((3, 64, 64)))
    for path, message in ((other, "other weights"), (masks, "not overwritten")):
        before = path.read_bytes()
        with pytest.raises(InputError, match=message):
            gaitformer.enroll(model, walkers / "005/nm-01", gallery=path)
        assert path.read_bytes() == before


def test_a_gallery_of_release_0_3_can_be_added_to(walkers, tmp_path):
    path = shutil.copy(FIXTURES / "release-0.3/embeddings.npz", tmp_path / "old.npz")
    before = read_embeddings(path)
    run = FIXTURES / "release-0.3/ablation/full/seed-0"
    assert gaitformer.enroll(run, walkers / "005/nm-01/090", gallery=path, subject="New").people["New"] == 1
    after = read_embeddings(path)
    assert after.labels[:-1] == before.labels and torch.equal(after.values[:-1], before.values)


def test_a_kill_while_writing_loses_nothing_and_leaves_no_copy(model, gallery, walkers, monkeypatch):
    before = gallery.read_bytes()
    with monkeypatch.context() as killed, pytest.raises(SystemExit):
        killed.setattr("os.fsync", lambda _: sys.exit())
        killed.setattr(Path, "unlink", lambda *_, **__: None)  # a killed process tidies nothing
        gaitformer.enroll(model, walkers / "006/nm-01", gallery=gallery)
    assert gallery.read_bytes() == before and list(gallery.parent.glob("*.partial"))
    assert gaitformer.enroll(model, gallery=gallery, remove="004").people == {"005": 5}
    assert not list(gallery.parent.glob("*.partial"))


def test_jobs_that_run_at_once_keep_each_other_s_people(tiny_run, gallery, walkers, monkeypatch):
    barrier, embed = Barrier(3, timeout=60), BatchEmbedder.__call__

    def together(*arguments):
        values = embed(*arguments)
        barrier.wait()
        return values

    monkeypatch.setattr(BatchEmbedder, "__call__", together)
    jobs = [(gaitformer.load(tiny_run), walkers / name / "nm-01") for name in ("006", "007", "007")]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda job: gaitformer.enroll(*job, gallery=gallery), jobs))
    assert gaitformer.enroll(tiny_run, gallery=gallery).people == dict.fromkeys(
        ["004", "005", "006", "007"], 5
    )
