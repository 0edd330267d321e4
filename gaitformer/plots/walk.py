"""Plots of one walk: the frames' similarity, the trend and the seasonal part, and the attention."""

import numpy as np
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor

from gaitformer.errors import InputError
from gaitformer.plots.figures import FRAME, heat_map, new_figure
from gaitformer.plots.inside import Inside

_SILHOUETTES = 20
_CHANNELS = 3


def cosine_similarity(features: Tensor) -> Tensor:
    """[P, T, C] -> [T, T], over all parts and channels."""
    rows = F.normalize(features.transpose(0, 1).flatten(1), dim=1)
    return rows @ rows.T


def similarity(inside: Inside) -> Figure:
    """Figures 4 and 5: the cosine between all pairs of frames, and below it each frame's to the first."""
    named = {
        "Backbone": inside.features,
        "With positions": inside.positioned,
        "Seasonal part": inside.seasonal,
    }
    maps = {name: cosine_similarity(x) for name, x in named.items() if x is not None}
    figure = new_figure(f"Similarity of frames: {inside.title}", 12, 5.8)
    rows = figure.add_gridspec(2, 1, height_ratios=[2.2, 1])
    above, below = figure.add_subfigure(rows[0]), figure.add_subfigure(rows[1])
    for axes, (name, values) in zip(
        above.subplots(1, len(maps), squeeze=False)[0], maps.items(), strict=True
    ):
        image = heat_map(axes, inside.numbers, inside.numbers, values, cmap="coolwarm")
        axes.set(title=name, xlabel=FRAME, ylabel=FRAME, aspect="equal")
        above.colorbar(image, cax=axes.inset_axes((1.04, 0, 0.05, 1)), label="Cosine")

    cycles = int(np.searchsorted(inside.numbers, inside.numbers[0] + 4 * inside.period / 3))
    steps = list(range(0, max(cycles, 1), -(-max(cycles, 1) // _SILHOUETTES)))
    first_row, (height, width) = values[0, steps], inside.silhouettes.shape[1:]
    strip = below.subplots()
    strip.imshow(
        np.hstack(list(inside.silhouettes[steps].numpy())),
        cmap="gray",
        extent=(0, len(steps), 0, height / width),
    )
    strip.imshow(first_row[None].numpy(), cmap=image.cmap, norm=image.norm, extent=(0, len(steps), -0.4, 0))
    for place, value in enumerate(first_row.tolist()):
        colour = "white" if abs(image.norm(value) - 0.5) > 0.35 else "black"
        strip.text(place + 0.5, -0.2, f"{value:.3f}", ha="center", va="center", size="small", color=colour)
    strip.set(
        title=f"{name}: each frame's cosine to the first",
        xlabel=FRAME,
        ylim=(-0.4, height / width),
        yticks=[],
    )
    strip.set_xticks(np.arange(len(steps)) + 0.5, inside.numbers[steps])
    return figure


def decomposition(inside: Inside) -> Figure:
    """Draw the trend and the seasonal part of the three channels, in different parts, that vary most."""
    if inside.trend is None or inside.seasonal is None:
        raise InputError("this model has no trend or seasonal part: that needs model.temporal tam")
    spreads, channels = inside.seasonal.square().mean(dim=1).max(dim=1)
    parts = sorted(spreads.topk(min(_CHANNELS, len(spreads))).indices.tolist())
    figure = new_figure(f"Trend and seasonal part: {inside.title}", 11, 1 + 2 * len(parts))
    grid = figure.subplots(len(parts), 2, sharex=True, squeeze=False)
    for (left, right), part in zip(grid, parts, strict=True):
        trend, seasonal = (x[part, :, channels[part]] for x in (inside.trend, inside.seasonal))
        left.plot(inside.numbers, trend + seasonal, label="Feature")
        left.plot(inside.numbers, trend, label=f"Trend, over {inside.period} frames")
        left.set(title=f"Part {part}, channel {int(channels[part])}", ylabel="Value")
        right.axhline(0, color="lightgrey")
        right.plot(inside.numbers, seasonal, color="C2", label="Seasonal part")
        right.set(title="Feature minus trend", ylabel="Value")
    figure.legend(handles=[*left.lines, right.lines[1]], loc="outside lower center", ncols=3)
    for axes in grid[-1]:
        axes.set_xlabel(FRAME)
    return figure


def attention(inside: Inside) -> Figure:
    """Draw the attention weights, with a row for each block and a column for each stream."""
    if inside.attention is None:
        raise InputError("this model does not attend: that needs model.temporal tam or decoder")
    blocks, streams, parts, steps = inside.attention.shape
    relative = inside.attention * steps
    figure = new_figure(f"Attention, the mean over heads: {inside.title}", 11, 1 + 2 * blocks)
    grid = figure.subplots(blocks, streams, sharex=True, sharey=True, squeeze=False)
    for (block, stream), axes in np.ndenumerate(grid):
        image = heat_map(axes, inside.numbers, np.arange(parts), relative[block, stream])
        name = ("full stream", "seasonal stream")[stream] if streams > 1 else "decoder"
        axes.set(title=f"Block {block + 1}, {name}", xlabel=FRAME, ylabel="Part")
        axes.label_outer()
        figure.colorbar(image, ax=axes, label="Weight (1 is uniform)")
    return figure
