import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gaitformer import plot
from gaitformer.models.temporal.positions import AFPE
from gaitformer.models.temporal.tam import CrossAttention
from gaitformer.reports.plots import model as plots
from gaitformer.runs import run as runs
from gaitformer.runs.run import build_model
from gaitformer.simulation.walkers import synthetic_walk
from tests.helpers import gaitformer
from tests.variants import variant_config


def untrained_run(folder, name):
    config = variant_config(name)
    runs.save_config(folder, config)
    runs.save_weights(folder, build_model(config), 0)
    return folder


def test_similarity_repeats_with_the_walk(tiny_run, tmp_path):
    np.save(tmp_path / "walk.npy", np.tile(synthetic_walk(12).frames, (3, 1, 1)))
    figure = plot("similarity", tiny_run, tmp_path / "walk.npy")
    (backbone,) = [axes for axes in figure.axes if axes.get_title() == "Backbone"]
    first_row = backbone.collections[0].get_array()[0]
    assert sorted(np.argsort(first_row)[-3:]) == [0, 12, 24]
    assert (backbone.get_xlabel(), backbone.get_ylabel()) == ("Frame number",) * 2


def test_the_plotted_parts_add_up_and_the_attention_sums_to_one(tiny_run):
    inside = plots.look_inside(runs.load_run(tiny_run).model, synthetic_walk(50), 40, "")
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


@pytest.fixture
def known():
    """Made-up insides of a model with 4 parts and 3 channels, on 12 frames that have a gap in time."""
    features, positioned, trend, seasonal = torch.randn(4, 4, 12, 3)
    for part, channel in ((0, 2), (2, 0), (3, 1)):
        seasonal[part, :, channel] *= 50
    numbers, attention = np.r_[0:6, 9:15], torch.randn(2, 2, 4, 12).softmax(dim=3)
    return plots.Inside(
        "", torch.rand(12, 64, 44), numbers, 6, features, positioned, trend, seasonal, attention
    )


def panels(figure):
    return {axes.get_title(): axes for axes in figure.axes}


def assert_drawn(drawn, expected):
    np.testing.assert_allclose(np.asarray(drawn, float), np.asarray(expected, float), atol=1e-4)


def test_similarity_draws_each_map_and_the_first_frames(known):
    drawn = panels(plots.similarity(known))
    for title, x in (
        ("Backbone", known.features),
        ("With positions", known.positioned),
        ("Seasonal part", known.seasonal),
    ):
        cosines = [
            [F.cosine_similarity(x[:, a].flatten(), x[:, b].flatten(), 0) for b in range(12)]
            for a in range(12)
        ]
        (mesh,) = drawn[title].collections
        assert_drawn(mesh.get_array(), cosines)
        assert_drawn(mesh.get_coordinates()[0, 5:8, 0], [4.5, 7, 9.5])  # the cells' edges, around the gap
    strip = drawn["Seasonal part: each frame's cosine to the first"]  # of 4/3 periods: frames 0 to 5
    assert_drawn(strip.images[0].get_array(), torch.cat(list(known.silhouettes[:6]), dim=1))
    assert_drawn(strip.images[1].get_array(), [cosines[0][:6]])
    assert [text.get_text() for text in strip.texts] == [f"{x:.3f}" for x in cosines[0][:6]]


def test_decomposition_draws_the_channels_that_vary_most(known):
    axes = plots.decomposition(known).axes
    for left, right, (part, channel) in zip(axes[::2], axes[1::2], ((0, 2), (2, 0), (3, 1)), strict=True):
        trend, seasonal = known.trend[part, :, channel], known.seasonal[part, :, channel]
        assert left.get_title() == f"Part {part}, channel {channel}"
        lines = {line.get_label().partition(",")[0]: line for line in (*left.lines, *right.lines)}
        for name, values in (("Feature", trend + seasonal), ("Trend", trend), ("Seasonal part", seasonal)):
            assert_drawn(lines[name].get_data(), [known.numbers, values.numpy()])


def test_attention_draws_each_block_and_stream_relative_to_uniform(known):
    drawn = panels(plots.attention(known))
    for block, stream in np.ndindex(2, 2):
        axes = drawn[f"Block {block + 1}, {('full', 'seasonal')[stream]} stream"]
        assert_drawn(axes.collections[0].get_array(), 12 * known.attention[block, stream])


def test_afpe_draws_three_periods_of_the_bases_and_of_the_table(tiny_run):
    top, middle, bottom = plot("afpe", tiny_run).axes[:3]
    angles, curves = 2 * np.pi * np.arange(90) / 30, {x.get_label(): x.get_ydata() for x in top.lines}
    assert_drawn([curves["cos, k = 1"], curves["sin, k = 1"]], [np.cos(angles), np.sin(angles)])
    (encoding,) = [x for x in runs.load_run(tiny_run).model.modules() if isinstance(x, AFPE)]
    table = encoding().detach().repeat(3, 1)
    assert_drawn(middle.collections[0].get_array(), (table - table.mean(dim=0)).T)
    assert_drawn(bottom.lines[0].get_ydata(), table.mean(dim=1))


def test_tsne_keeps_people_together_and_their_names_as_text(tmp_path):
    names = ["$\\frac$", "bob", "chloé"]
    points = 10 * F.one_hot(torch.arange(18) // 6) + torch.rand(18, 3)
    np.savez(tmp_path / "e.npz", embeddings=points.numpy(), subjects=np.repeat(names, 6))
    figure = plot("tsne", tmp_path / "e.npz")
    drawn = torch.tensor(np.concatenate([group.get_offsets() for group in figure.axes[0].collections]))
    nearest = torch.cdist(drawn, drawn).fill_diagonal_(torch.inf).argmin(dim=1)
    assert torch.equal(nearest // 6, torch.arange(18) // 6)
    assert [text.get_text() for text in figure.legends[0].texts] == names
    colours = [
        [tuple(x.get_facecolor()[0]) for x in y]
        for y in (figure.axes[0].collections, figure.legends[0].legend_handles)
    ]
    assert colours[0] == colours[1] and len(set(colours[0])) == 3
    assert gaitformer("plot", "tsne", tmp_path / "e.npz", "--out", tmp_path / "t.pdf") == 0


def test_the_grid_has_probes_in_rows(tmp_path, capsys):
    cells = '{"000": {"090": {"probes": 4, "hits": 1, "invalid": 0}}, "090": {}}'
    (tmp_path / "r.json").write_text(f'{{"format_version": 1, "cells": {{"NM": {cells}}}}}')
    axes = plot("views", tmp_path / "r.json").axes[0]
    assert axes.images[0].get_array().tolist() == [[None, 25], [None, None]] and "Probe" in axes.get_ylabel()
    assert [(text.get_position(), text.get_text()) for text in axes.texts] == [((1, 0), "25")]
    assert [x.get_text() for x in axes.get_xticklabels()] == ["000", "090"] and "NM: 25.0" in axes.get_title()
    (tmp_path / "r.json").write_text('{"format_version": 1, "rank1": 50}')
    assert gaitformer("plot", "views", tmp_path / "r.json", "--out", tmp_path / "v.png") == 1
    assert "no scores by view" in capsys.readouterr().err


def test_a_missing_extra_is_named(tiny_run, tmp_path, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "gaitformer.reports.plots.figures", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert gaitformer("plot", "afpe", tiny_run, "--out", tmp_path / "a.png") == 1
    assert 'needs matplotlib: in a clone of the project, run pip install ".[plot]"' in capsys.readouterr().err
