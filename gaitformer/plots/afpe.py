"""Figure 9: AFPE's bases, the table that it makes of them, and that table's mean."""

import numpy as np
import torch
from matplotlib.figure import Figure

from gaitformer.errors import InputError
from gaitformer.models.model import GaitModel
from gaitformer.models.temporal.positions import frequencies
from gaitformer.models.temporal.tpa import TPA
from gaitformer.plots.figures import FRAME, heat_map, new_figure

_COMPONENTS = 5  # ten curves, as in the paper
_PERIODS = 3


@torch.no_grad()
def afpe(model: GaitModel, title: str) -> Figure:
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
    top.set(
        title="Bases" if components <= _COMPONENTS else f"The first {2 * _COMPONENTS} bases", ylabel="Value"
    )
    figure.legend(loc="outside lower center", ncols=_COMPONENTS)
    varying = (table - table.mean(dim=0)).T
    limit = varying.abs().max().item()
    image = heat_map(
        middle, numbers, np.arange(len(varying)), varying, cmap="coolwarm", vmin=-limit, vmax=limit
    )
    middle.set(title="The learned table, less each channel's mean", ylabel="Channel")
    figure.colorbar(image, ax=middle, label="Value")
    bottom.plot(numbers, table.mean(dim=1))
    bottom.set(title="The table's mean over channels", xlabel=FRAME, ylabel="Value")
    return figure
