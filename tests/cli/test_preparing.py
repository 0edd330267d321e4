"""Every command prepares a walk as the run's training frames were prepared, wherever the walk lies."""

from pathlib import Path

import numpy as np
import pytest
import torch

from gaitformer import load, read_sequence
from tests.datasets import raw_walk, walk


def save(path, masks):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.save(path, masks)


def write_people(root, change=lambda masks: masks, draw=raw_walk):
    for person, name in enumerate("abcdef"):
        for take in (1, 2):
            save(f"{root}/{name}/walk{take}", change(draw(person, take)))


def speckled(masks):
    masks = masks.copy()
    masks[:, 0, 0] = 255
    return masks


@pytest.mark.parametrize("clean", [True, False])
def test_a_run_decides_on_clean_up_and_the_path_never_does(run, capsys, clean):
    write_people("people", speckled)
    run("prepare people store" + ("" if clean else " --no-clean"))
    run("train --data store --out run")
    masks, paths = speckled(raw_walk(9)), ["x/001/nm-01/090/090.npy", "x/ann/walk1.npy"]
    for path in paths:
        save(path, masks)
    model = load("run")
    wanted, other = (model.embed(read_sequence(paths[1], clean=x)) for x in (clean, not clean))
    assert not torch.allclose(wanted, other, atol=1e-3)
    for given in (*paths, "x/001", masks):
        assert torch.equal(model.embed(given), wanted)
    for data in ("people", "store"):
        run(f"eval run --data {data} --embeddings {data}.npz")
    np.testing.assert_array_equal(np.load("people.npz")["embeddings"], np.load("store.npz")["embeddings"])
    assert ("prepared with --no-clean" in capsys.readouterr().out) != clean


def test_every_command_asks_for_unusual_axes_and_takes_the_answer(run, capsys):
    write_people("usual")
    write_people("people", np.transpose)
    for line in (
        "prepare people store",
        "train --data people --out run",
        "eval RUN --data people",
        "embed RUN people --out e.npz",
        "enroll RUN people --gallery g.npz",
        "identify RUN people/a/walk1.npy --gallery people",
    ):
        run(line, status=1)
        assert "--axes" in capsys.readouterr().err, line
        run(f"{line} --axes WHT")
    run("embed RUN usual --out usual.npz")
    np.testing.assert_array_equal(np.load("e.npz")["embeddings"], np.load("usual.npz")["embeddings"])
    run("prepare people store --axes HWT", status=1)


def test_a_walk_with_unusual_axes_is_not_taken_for_a_spare_file(run):
    for name in ("ann", "bo"):
        save(f"people/{name}", raw_walk(len(name)).T)
    run("embed RUN people --out e.npz --axes WHT")
    assert np.load("e.npz")["subjects"].tolist() == ["ann", "bo"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda x: (x > 0) * (1 + np.arange(64, dtype=np.uint8)[:, None] // 8),
            "had labels, such as body parts",
        ),
        (lambda x: x.repeat(2, axis=1).repeat(2, axis=2), "128 pixels high, which were reduced to 64"),
    ],
)
def test_what_a_silhouette_cannot_hold_is_said(run, capsys, change, message):
    write_people("people", change, lambda person, take: walk(person, take, "090", 6))
    for line in ("prepare people store", "train --data people --out run"):
        run(line)
        assert message in capsys.readouterr().out, line
