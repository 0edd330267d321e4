"""With a run trained on CASIA-B's 001-074. `pytest -s` prints the figures that docs/accuracy.md has."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from gaitformer import load, read_sequence
from gaitformer.data.partitions import Partition
from gaitformer.data.sampling import model_input, stack_clips, tsn_indices
from gaitformer.evaluation.embeddings_file import read_embeddings
from gaitformer.masks.sequence import Sequence
from tests.evaluation.scores import score
from tests.helpers import gaitformer, relative_error

RUN, DATA = os.environ.get("GAITFORMER_RUN"), os.environ.get("GAITFORMER_CASIA_B")
pytestmark = pytest.mark.skipif(
    not (RUN and DATA), reason="set GAITFORMER_CASIA_B, and GAITFORMER_RUN to a run"
)
PROBES = {"NM": "nm-05 nm-06", "BG": "bg-01 bg-02", "CL": "cl-01 cl-02"}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("real") / "e.npz"
    subjects = [Path(DATA, f"{number:03d}") for number in range(75, 125)]
    assert gaitformer("embed", RUN, *subjects, "--out", path, "--fused") == 0
    return path


def select(file, first, last, conditions):
    every = read_embeddings(file)
    kept = [
        n for n, x in enumerate(every.labels) if first <= int(x.subject) <= last and x.condition in conditions
    ]
    return every._replace(values=every.values[kept], labels=[every.labels[n] for n in kept], frames=None)


def test_embed_then_score_is_eval(file, tmp_path):
    assert gaitformer("eval", RUN, "--data", DATA, "--fused", "--json", tmp_path / "eval.json") == 0
    assert gaitformer("score", file, "--protocol", "casia-b", "--json", tmp_path / "score.json") == 0
    evaluated, scored = (json.loads((tmp_path / f"{x}.json").read_text()) for x in ("eval", "score"))
    assert scored["cells"] == evaluated["cells"]


def test_a_threshold_from_other_people_keeps_strangers_out(file, tmp_path):
    calibration = tmp_path / "calibration.json"
    assert (
        gaitformer("score", file, "--protocol", "casia-b", "--subjects", "75-99", "--json", calibration) == 0
    )
    model, gallery = load(RUN), select(file, 100, 112, "nm-01")
    for kind, conditions in PROBES.items():
        known, strangers = select(file, 100, 112, conditions), select(file, 113, 124, conditions)
        own, others = (model.identify(x, gallery, calibration=calibration) for x in (known, strangers))
        right = [x.match == y.subject for x, y in zip(own.answers, known.labels, strict=True) if x.match]
        accepted = 100 * np.mean([x.match is not None for x in others.answers])
        print(f"{kind}: {sum(right)} right and {right.count(False)} wrong of {len(own.answers)}")
        print(f"    {accepted:.1f}% of {len(others.answers)} strangers, at {own.threshold}")
        assert accepted <= 5 and sum(right) > 0


def test_a_long_recording_is_recognised_as_well_as_its_clip(file):
    model, probes = load(RUN, fused=True), select(file, 75, 124, "cl-01")
    gallery, walks = (
        select(file, 75, 124, "nm-01 nm-02 nm-03 nm-04"),
        [read_sequence(x.path) for x in probes.labels],
    )

    def rank1(values):
        both, everyone = torch.cat([gallery.values, values]), Partition("", frozenset(), frozenset())
        return score("casia-b", both, gallery.labels + probes.labels, everyone).json["rank1"]["CL"]

    def repeated(pick):
        numbers = [pick(12 * len(walk.frames)) for walk in walks]
        clips = (
            Sequence(x.label, x.frames[n % len(x.frames)], n) for x, n in zip(walks, numbers, strict=True)
        )
        return rank1(torch.cat(list(map(model.embed, clips))))

    clip, long, sparse = rank1(probes.values), repeated(np.arange), repeated(lambda n: tsn_indices(n, 30))
    print(f"The clip {clip:.1f}, 12 times over {long:.1f}, and 30 samples of that {sparse:.1f}")
    assert long > clip - 1


def test_onnx_agrees_on_real_walks(tmp_path):
    from gaitformer.inference.export import open_session

    model = load(RUN, device="cpu")
    model.export(tmp_path / "model.onnx")
    session = open_session((tmp_path / "model.onnx").read_bytes())
    for count, steps in ((1, 30), (1, 75), (8, 30), (8, 75)):
        walks = [read_sequence(Path(DATA, f"{80 + n:03d}/nm-05/054")) for n in range(count)]
        clips = stack_clips(walks, [tsn_indices(len(walk.frames), steps) for walk in walks])
        frames, numbers = model_input(clips.frames), clips.frame_numbers
        (got,) = session.run(None, {"frames": frames.numpy(), "frame_numbers": numbers.numpy()})
        error = max(map(relative_error, torch.from_numpy(got), model.model(frames, numbers)))
        print(f"{count} x {steps} frames: {error:.1e}")
        assert error < 1e-4
