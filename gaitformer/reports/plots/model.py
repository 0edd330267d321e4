"""Plots of what a model computes: on one walk (Figures 4 and 5), and its position encoding (Figure 9)."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from gait_kernels.temporal.decomposition.reference import decompose
from gaitformer.data.sampling import model_input
from gaitformer.errors import InputError
from gaitformer.fusion.transform import plain_copy
from gaitformer.masks.sequence import Sequence
from gaitformer.models.model import GaitModel
from gaitformer.models.temporal.positions import frequencies
from gaitformer.models.temporal.tam import CrossAttention
from gaitformer.models.temporal.tpa import TPA
from gaitformer.reports.plots.figures import FRAME, heat_map, new_figure

_SILHOUETTES = 20
_CHANNELS = 3

_COMPONENTS = 5  # ten curves, as in the paper
_PERIODS = 3


@dataclass(frozen=True)
class Inside:
    """What a model computes on one walk. Features are [parts, T, channels], and are None if it lacks them.

    T counts the backbone's time steps, which are frames in most models, and three frames in GaitGL.
    """

    title: str
    silhouettes: Tensor  # [T, 64, 44], of each step
    numbers: NDArray[np.int64]
    period: int
    features: Tensor
    positioned: Tensor | None = None
    trend: Tensor | None = None
    seasonal: Tensor | None = None
    attention: Tensor | None = None  # [blocks, streams, P, T], the mean over heads and tokens


@torch.no_grad()
def look_inside(model: GaitModel, walk: Sequence, frames: int, title: str) -> Inside:
    """Run the plain model on the walk's first `frames` frames, and record what it computes."""
    clip, given = model_input(torch.tensor(walk.frames[:frames])), torch.tensor(walk.frame_numbers[:frames])
    model = plain_copy(model)
    vars(model.backbone)["max_before_bands"] = False  # the figures need every step
    features, numbers, _ = model.encode(clip[None], given[None])
    silhouettes, tpa = clip[torch.searchsorted(given, numbers[0])], model.temporal
    known = (title, silhouettes, numbers[0].numpy(), model.config.period, features[0])
    if not isinstance(tpa, TPA):
        return Inside(*known)

    weights: list[Tensor] = []
    hooks = [
        module.register_forward_pre_hook(lambda own, inputs: weights.append(own.weights(*inputs[:2])[0]))
        for module in tpa.modules()
        if isinstance(module, CrossAttention)
    ]
    tpa(features, numbers)
    for hook in hooks:
        hook.remove()
    attention = torch.stack(weights).mean(dim=(2, 3)).unflatten(0, (len(tpa.blocks), -1))
    full = tpa.add_positions(features, numbers)
    trend, seasonal = (x[0] for x in decompose(full, numbers, tpa.period)) if tpa.decompose else (None, None)
    return Inside(*known, None if tpa.position == "none" else full[0], trend, seasonal, attention)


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
    panels = above.subplots(1, len(maps), squeeze=False)[0]
    for axes, (name, values) in zip(panels, maps.items(), strict=True):
        image = heat_map(axes, inside.numbers, inside.numbers, values, cmap="coolwarm")
        axes.set(title=name, xlabel=FRAME, ylabel=FRAME, aspect="equal")
        above.colorbar(image, cax=axes.inset_axes((1.04, 0, 0.05, 1)), label="Cosine")

    cycles = int(np.searchsorted(inside.numbers, inside.numbers[0] + 4 * inside.period / 3))
    steps = list(range(0, max(cycles, 1), -(-max(cycles, 1) // _SILHOUETTES)))
    first_row, (height, width) = values[0, steps], inside.silhouettes.shape[1:]
    strip = below.subplots()
    side_by_side = np.hstack(list(inside.silhouettes[steps].numpy()))
    strip.imshow(side_by_side, cmap="gray", extent=(0, len(steps), 0, height / width))
    strip.imshow(first_row[None].numpy(), cmap=image.cmap, norm=image.norm, extent=(0, len(steps), -0.4, 0))
    for place, value in enumerate(first_row.tolist()):
        colour = "white" if abs(image.norm(value) - 0.5) > 0.35 else "black"
        strip.text(place + 0.5, -0.2, f"{value:.3f}", ha="center", va="center", size="small", color=colour)
    strip.set_title(f"{name}: each frame's cosine to the first")
    strip.set(xlabel=FRAME, ylim=(-0.4, height / width), yticks=[])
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


@torch.no_grad()
def afpe(model: GaitModel, title: str) -> Figure:
    """Draw AFPE's bases, the table that it learns from them, and that table's mean over the channels."""
    if not isinstance(tpa := model.temporal, TPA) or tpa.afpe is None:
        raise InputError(f"this model has no AFPE: it is {model.description}")
    period, components = tpa.period, tpa.afpe.bases.shape[1] // 2
    numbers = np.arange(_PERIODS * period)
    bases, table = tpa.afpe.bases[numbers % period], tpa.afpe()[numbers % period]
    figure = new_figure(f"AFPE with a period of {period} and T_d = {components}: {title}", 10, 7.5)
    top, middle, bottom = figure.subplots(3, 1, sharex=True, height_ratios=[1, 2, 1])
    for index, k in enumerate(frequencies(period, components)[:_COMPONENTS].tolist()):
        top.plot(numbers, bases[:, index], f"C{index}-", label=f"cos, k = {k}")
        top.plot(numbers, bases[:, components + index], f"C{index}--", label=f"sin, k = {k}")
    shown = "Bases" if components <= _COMPONENTS else f"The first {2 * _COMPONENTS} bases"
    top.set(title=shown, ylabel="Value")
    figure.legend(loc="outside lower center", ncols=_COMPONENTS)
    varying = (table - table.mean(dim=0)).T
    limit = varying.abs().max().item()
    channels = np.arange(len(varying))
    image = heat_map(middle, numbers, channels, varying, cmap="coolwarm", vmin=-limit, vmax=limit)
    middle.set(title="The learned table, less each channel's mean", ylabel="Channel")
    figure.colorbar(image, ax=middle, label="Value")
    bottom.plot(numbers, table.mean(dim=1))
    bottom.set(title="The table's mean over channels", xlabel=FRAME, ylabel="Value")
    return figure
