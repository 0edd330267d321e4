import json
import pickle
import shutil

import cv2
import numpy as np
import pytest
import torch

from gaitformer import build_model, load, read_sequence, registry
from gaitformer.data.sampling import Sampling
from gaitformer.errors import InputError
from gaitformer.evaluation.embeddings_file import read_embeddings
from gaitformer.inference import walk_embedder
from gaitformer.runs import run as runs
from gaitformer.runs.run import load_run, weights_digest
from gaitformer.simulation.walkers import film, synthetic_walk
from tests.helpers import gaitformer, relative_error
from tests.processes import ROOT


@pytest.fixture(scope="module")
def model(tiny_run):
    return load(tiny_run, fused=True)


def write_frames(folder, masks):
    folder.mkdir(parents=True)
    for number, mask in enumerate(masks):
        cv2.imwrite(str(folder / f"{number}.png"), mask)


def test_every_form_of_a_walk_gives_one_embedding(model, tmp_path):
    masks = film(synthetic_walk(20).frames[..., 10:54], (120, 160))
    write_frames(tmp_path / "frames", masks)
    np.save(tmp_path / "walk.npy", masks > 0)
    (tmp_path / "walk.pkl").write_bytes(pickle.dumps(masks))
    forms = [
        tmp_path / "frames",
        masks,
        str(tmp_path / "walk.npy"),
        tmp_path / "walk.pkl",
        tmp_path / "walk.pkl",
    ]
    forms += [torch.tensor(masks) / 255, read_sequence(tmp_path / "frames")]
    expected = model.embed(masks)
    assert expected.shape == (1, 3, 8)
    torch.testing.assert_close(model.embed(forms), expected.expand(7, -1, -1))
    torch.testing.assert_close(model.embed(np.stack([masks, masks])), expected.expand(2, -1, -1))
    assert model.embed([]).shape == (0, 3, 8)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("all_frames", [False, True])
def test_rows_keep_their_order_and_ignore_their_batch(tiny_run, fused, all_frames, monkeypatch):
    walks = [synthetic_walk(length, seed=length) for length in (40, 1, 230, 7, 33, 2)]
    model = load(tiny_run, fused, all_frames=all_frames, batch_size=3)
    alone = torch.cat([model.embed(walk) for walk in walks])
    monkeypatch.setattr(walk_embedder, "_HELD_FRAMES", 275)
    torch.testing.assert_close(model.embed(walks), alone)


def test_a_long_recording_embeds_like_a_clip_of_it(tiny_run):
    """Its period is 25 frames, so 30 samples of all 1,500 would show one pose."""
    model, cycle = load(tiny_run), synthetic_walk(25).frames
    model.batches.sampling = Sampling(30, 30)
    clip, recording, one_pose = model.embed([np.tile(cycle, (n, 1, 1)) for n in (4, 60)] + [cycle[:1]])
    assert relative_error(recording, clip) < 0.2 * relative_error(one_pose, clip)


@pytest.mark.parametrize("bad", [np.zeros((4, 64, 44)), np.ones((64, 44, 3, 3)), [[1], [1, 2]], "missing"])
def test_in_python_a_bad_sequence_raises_and_is_named(model, bad):
    with pytest.raises(InputError, match="missing" if isinstance(bad, str) else "sequence 1"):
        model.embed([synthetic_walk(5), bad])


def test_embed_then_score_is_eval(tiny_run, walkers, tmp_path):
    assert gaitformer("prepare", walkers, tmp_path / "store") == 0
    assert gaitformer("eval", tiny_run, "--data", walkers, "--json", tmp_path / "eval.json") == 0
    expected = json.loads((tmp_path / "eval.json").read_text())
    for paths in ([tmp_path / "store"], walkers.glob("00[5-7]/*/*/*.pkl"), [walkers, walkers / "005"]):
        assert gaitformer("embed", tiny_run, *paths, "--out", tmp_path / "e.npz", "--fused") == 0
        scoring = ["--protocol", "casia-b", "--subjects", "5-7", "--json", tmp_path / "score.json"]
        assert gaitformer("score", tmp_path / "e.npz", *scoring) == 0
        got = json.loads((tmp_path / "score.json").read_text())
        assert all(got[key] == expected[key] for key in ("cells", "weights", "sampling", "sequences"))


@pytest.mark.parametrize(
    ("given", "subjects"),
    [
        (["people"], "alice alice bob"),
        (["people.zip"], "alice alice bob"),
        (["people/bob", "people/alice"], "bob alice alice"),
        (["people/alice/1.npy", "people/bob"], "alice bob"),
        (["people/bob/../bob"], "bob"),
    ],
)
def test_subjects_are_the_entries_of_the_common_folder(model, tmp_path, given, subjects):
    write_frames(tmp_path / "people/bob", synthetic_walk(3).frames)
    write_frames(tmp_path / "people/alice/day 2", synthetic_walk(3, seed=1).frames)
    np.save(tmp_path / "people/alice/1.npy", synthetic_walk(3, seed=2).frames)
    shutil.make_archive(tmp_path / "people", "zip", tmp_path, "people")
    embeddings, skipped = model.embed_labelled([tmp_path / path for path in given])
    assert ([label.subject for label in embeddings.labels], skipped) == (subjects.split(), [])


def test_bad_sequences_are_named_and_skipped_and_the_status_says_so(tiny_run, walkers, tmp_path, capsys):
    data = shutil.copytree(walkers / "005", tmp_path / "data/005").parent
    (data / "005/bg-01/018/018.pkl").write_bytes(b"\x80\x04junk")
    (data / "005/bg-01/054/054.pkl").write_bytes(pickle.dumps(np.zeros((9, 64, 44), np.uint8)))
    (data / "005/bg-01/090/090.pkl").write_bytes(pickle.dumps(print))
    (data / "005/bg-01/126/126.pkl").unlink()
    shutil.copy(data / "005/bg-01/162/162.pkl", data / "005/bg-01/162/copy.pkl")
    write_frames(data / "005/nm-03/090", synthetic_walk(4).frames)
    (data / "005/nm-03/090/2.png").write_bytes(b"")
    assert gaitformer("embed", tiny_run, data, "--out", tmp_path / "e.npz") == 3
    output = capsys.readouterr()
    assert all(f"005/bg-01/{view}" in output.err for view in ("018", "054", "090", "126", "162"))
    assert "nm-03/090/2.png" in output.err and "skipped 5" in output.err
    assert "Too short to show a step, but embedded: 1" in output.out
    saved = read_embeddings(tmp_path / "e.npz")
    assert len(saved.labels) == 21 and sorted(set(saved.frames)) == [3, 41]
    with pytest.warns(UserWarning, match="2.png"):
        torch.testing.assert_close(saved.values, load(tiny_run).embed([x.path for x in saved.labels]))


def test_the_digest_of_a_stored_run_never_changes_and_sees_the_period(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/run-0.2", tmp_path / "run")
    assert {weights_digest(load_run(run, fused).model) for fused in (False, True)} == {"e627319c6626ad22"}
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("period: 30", "period: 24"))
    assert weights_digest(load_run(run).model) != "e627319c6626ad22"


@pytest.mark.parametrize("kind", ["backbone", "temporal", "head"])
def test_no_digest_depends_on_today_s_defaults(kind, monkeypatch):
    """Every setting of ours has its fixed entry, and the digest is the same when all defaults change."""
    for name in registry.names(kind):
        part = registry.Part(kind, name)
        assert part.settings.keys() <= runs._COVERED | runs._unlisted_values(part).keys(), name
    model = build_model("gaitbase-casiab-small")
    before, settings_of = weights_digest(model), registry.settings_of
    monkeypatch.setattr(
        registry,
        "settings_of",
        lambda *x: {name: y._replace(default=7) for name, y in settings_of(*x).items()},
    )
    assert weights_digest(model) == before
