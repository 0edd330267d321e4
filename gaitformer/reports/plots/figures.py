"""What all plots share: a figure that needs no display, and heat maps."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

FRAME = "Frame number"


def new_figure(title: str, width: float, height: float) -> Figure:
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(title, wrap=True)
    return figure


def heat_map(axes: Axes, x: ArrayLike, y: ArrayLike, values: ArrayLike, **style: Any) -> Any:
    """values [Y, X], each cell centred on its whole-number coordinates, with the first row on top."""
    image = axes.pcolormesh(_edges(x), _edges(y), np.asarray(values), rasterized=True, **style)
    axes.yaxis.set_inverted(True)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    return image


def _edges(centres: ArrayLike) -> ArrayLike:
    points = np.asarray(centres, float)
    return np.concatenate([points[:1] - 0.5, (points[1:] + points[:-1]) / 2, points[-1:] + 0.5])
