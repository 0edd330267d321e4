import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gaitformer import plot, runs
from gaitformer.data.walkers import synthetic_walk
from gaitformer.models.attention import CrossAttention
from gaitformer.models.build import new_model
from gaitformer.plots.inside import look_inside
from tests.helpers import gaitformer
from tests.variants import variant_config


def figure_of(*arguments):
    return plot(*arguments)


def untrained_run(folder, name):
    config = variant_config(name)
    runs.save_config(folder, config)
    runs.save_weights(folder, new_model(config.model), 0)
    return folder


def test_similarity_repeats_with_the_walk(tiny_run, tmp_path):
    np.save(tmp_path / "walk.npy", np.tile(synthetic_walk(12).frames, (3, 1, 1)))
    figure = figure_of("similarity", tiny_run, tmp_path / "walk.npy")
    (backbone,) = [axes for axes in figure.axes if axes.get_title() == "Backbone"]
    first_row = backbone.collections[0].get_array()[0]
    assert sorted(np.argsort(first_row)[-3:]) == [0, 12, 24]
    assert (backbone.get_xlabel(), backbone.get_ylabel()) == ("Frame number",) * 2


def test_the_plotted_parts_add_up_and_the_attention_sums_to_one(tiny_run):
    inside = look_inside(runs.load_run(tiny_run).model, synthetic_walk(50), 40, "")
    torch.testing.assert_close(inside.trend + inside.seasonal, inside.positioned)
    assert inside.attention.shape == (2, 2, 3, 40)
    torch.testing.assert_close(inside.attention.sum(dim=3), torch.ones(2, 2, 3))


def test_the_plotted_weights_are_those_that_attention_uses():
    attention, tokens, frames = CrossAttention(8, 2), torch.randn(1, 3, 2, 8), torch.randn(1, 3, 5, 8)
    values = attention.value(frames).unflatten(3, (2, 4))
    mixed = torch.einsum("nphkt,npthd->npkhd", attention.weights(tokens, frames), values).flatten(3)
    torch.testing.assert_close(attention.out(mixed), attention(tokens, frames, None))


@pytest.mark.parametrize(
    ("name", "kind", "frames", "message"),
    [
        ("gaitgl-tpa", "similarity", 1, None),
        ("gaitset", "similarity", 9, None),
        ("without-tam", "attention", 9, None),
        ("without-tam", "decomposition", 9, "has no trend"),
        ("gaitpart", "attention", 9, "does not attend"),
        ("without-afpe", "afpe", 0, "has no AFPE"),
    ],
)
def test_other_models_are_drawn_or_refused(name, kind, frames, message, tmp_path, capsys):
    run, out = untrained_run(tmp_path, name), tmp_path / "plot.svg"
    status = gaitformer("plot", kind, run, "--out", out, *["--frames", frames] * bool(frames))
    assert (status, out.exists()) == (bool(message), not message)
    assert (message or "") in capsys.readouterr().err


def test_tsne_keeps_people_together_and_their_names_as_text(tmp_path):
    names = ["$\\frac$", "bob", "chloé"]
    points = 10 * F.one_hot(torch.arange(18) // 6) + torch.rand(18, 3)
    np.savez(tmp_path / "e.npz", embeddings=points.numpy(), subjects=np.repeat(names, 6))
    figure = figure_of("tsne", tmp_path / "e.npz")
    drawn = torch.tensor(np.concatenate([group.get_offsets() for group in figure.axes[0].collections]))
    nearest = torch.cdist(drawn, drawn).fill_diagonal_(torch.inf).argmin(dim=1)
    assert torch.equal(nearest // 6, torch.arange(18) // 6)
    assert [text.get_text() for text in figure.legends[0].texts] == names
    assert gaitformer("plot", "tsne", tmp_path / "e.npz", "--out", tmp_path / "t.pdf") == 0


def test_the_grid_has_probes_in_rows(tmp_path, capsys):
    cells = '{"000": {"090": {"probes": 4, "hits": 1, "invalid": 0}}, "090": {}}'
    (tmp_path / "r.json").write_text(f'{{"format_version": 1, "cells": {{"NM": {cells}}}}}')
    axes = figure_of("views", tmp_path / "r.json").axes[0]
    assert axes.images[0].get_array().tolist() == [[None, 25], [None, None]] and "Probe" in axes.get_ylabel()
    (tmp_path / "r.json").write_text('{"format_version": 1, "rank1": 50}')
    assert gaitformer("plot", "views", tmp_path / "r.json", "--out", tmp_path / "v.png") == 1
    assert "no scores by view" in capsys.readouterr().err


def test_a_missing_extra_is_named(tiny_run, tmp_path, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "gaitformer.plots.figures", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert gaitformer("plot", "afpe", tiny_run, "--out", tmp_path / "a.png") == 1
    assert 'needs matplotlib: in a clone of the project, run pip install ".[plot]"' in capsys.readouterr().err
