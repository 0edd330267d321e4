from dataclasses import replace

import numpy as np
import pytest

from gaitformer.simulation.walkers import draw_person, render_walk

PERSON = draw_person(np.random.default_rng(0))


def walk(person=PERSON, condition="nm-01", view="090"):
    return render_walk(person, condition, view, 80, np.random.default_rng(1)) / 255


def test_frames_are_aligned():
    frames = walk()
    assert frames.shape == (80, 64, 44)
    assert frames[:, 0].any(axis=1).all() and frames[:, -1].any(axis=1).all()
    assert np.average(np.arange(44), weights=frames.sum(axis=(0, 1))) == pytest.approx(21.5, abs=2)


@pytest.mark.parametrize("period", [23, 33])
def test_a_walk_repeats_with_the_person_s_period(period):
    frames = walk(replace(PERSON, period=period), view="054")
    best = min(range(5, 40), key=lambda lag: np.abs(frames[lag:] - frames[:-lag]).mean())
    assert best == pytest.approx(period, abs=1)


def test_stride_view_bag_and_coat_show():
    def spread(frames):
        return frames[:, 48:].any(axis=(0, 1)).sum()

    assert spread(walk(replace(PERSON, stride=0.5))) > spread(walk(replace(PERSON, stride=0.28))) + 3
    assert spread(walk()) > spread(walk(view="018")) + 10
    assert min(walk(condition="bg-01").sum(), walk(condition="cl-01").sum()) > 1.05 * walk().sum()
