"""Embedding in int8 on a CPU. The convolutions take integers, whose ranges come from synthetic walkers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gait_kernels import Conv, without_triton
from gait_kernels.backbone.maps import to_pixels
from gait_kernels.cpu.int8 import Grid, Int8, fit_grid, weight_limit
from gait_kernels.cpu.packed import has_onednn
from gaitformer.errors import InputError
from gaitformer.fusion.agreement import MAX_ERRORS, check_close, relative_error
from gaitformer.fusion.layers import memory, remembered
from gaitformer.fusion.transform import fuse, plain_copy
from gaitformer.inference.embedder import Embedder
from gaitformer.models.layers import compute_dtype
from gaitformer.models.model import GaitModel
from gaitformer.runtime.devices import cpu_has_bf16, full_precision
from gaitformer.simulation.walkers import draw_person, render_walk

_WALKS = (("nm", "090"), ("cl", "000"), ("bg", "036"), ("cl", "108"), ("bg", "144"), ("nm", "180"))
_FRAMES = 9
_SPOILT_PIXELS = 0.01  # in every other walk: real masks have holes and specks
_FEWEST_PIXELS = 8  # a convolution of smaller maps, as in a squeeze-and-excitation block, takes no time


def sample_clips() -> tuple[Tensor, Tensor]:
    """The frames [6, 9, 64, 44] and frame numbers that the ranges are measured on, always the same."""
    rng, clips, strides = np.random.default_rng(0), [], [1 + index % 3 for index in range(len(_WALKS))]
    for index, (walk, stride) in enumerate(zip(_WALKS, strides, strict=True)):
        frames = render_walk(draw_person(rng), *walk, _FRAMES * stride, rng)[::stride] / np.float32(255)
        spoilt = (frames > 0.5) ^ (rng.random(frames.shape) < _SPOILT_PIXELS)
        clips.append(spoilt if index % 2 else frames)
    return torch.tensor(np.stack(clips)), torch.outer(torch.tensor(strides), torch.arange(_FRAMES))


def error_limit(embeddings: Tensor) -> float:
    """The relative error that int8 may have, for a model that gives these embeddings of `sample_clips`.

    It is a quarter of their distance from their mean, which is what tells people apart, but at least 2^-5.
    Some models' embeddings are mostly a common offset, so no one share of the norm would suit all models.
    """
    return max(
        MAX_ERRORS["int8"], relative_error(embeddings.mean(dim=0).expand_as(embeddings), embeddings) / 4
    )


class Int8Embedder(Embedder):
    """Embeds with the fused form of `model`, whose 2D and 3D convolutions compute in int8.

    The head computes in fp32, and all else in bf16 if the processor has it. It raises `Disagreement` if
    synthetic walkers' embeddings stray from those in fp32.
    """

    def __init__(self, model: GaitModel) -> None:
        if not has_onednn(torch.int8):
            raise InputError(
                "int8 needs an x86-64 processor and a PyTorch with oneDNN. On others, write a file for "
                "ONNX Runtime with `gaitformer export --precision int8`"
            )
        copy, clips = plain_copy(model), sample_clips()
        grids, expected = _calibrate(copy, clips)
        fuse(copy)
        for layer, grid in grids.items():
            memory(layer).grid, vars(layer)["_conv_forward"] = grid, partial(_convolve_alone, layer)
        super().__init__(copy, torch.bfloat16 if cpu_has_bf16() else torch.float32)
        self.model.head.forward = partial(_in_fp32, self.model.head.forward)
        self.layers, self.limit = len(grids), error_limit(expected)
        self._correction = torch.zeros(())
        what = "in int8, this model's embedding of synthetic walkers"
        check_close(what, got := self(*clips), expected, self.limit, "Run with --precision bf16 or fp32")
        # Much of the error is the same for everyone. It would count against a gallery that was made in fp32.
        self._correction = (expected - got).mean(dim=0)

    @property
    def description(self) -> str:
        weights = "" if weight_limit() == 127 else " (with 7-bit weights, as this processor has no VNNI)"
        rest = "bf16" if self.dtype == torch.bfloat16 else "fp32"
        return f"{self.layers} convolutions in int8{weights}, and the rest in {rest}"

    def _embed(self, *inputs: Any) -> Tensor:
        with without_triton():  # under its interpreter too
            return super()._embed(*inputs) + self._correction


def _in_fp32(head: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return head(tokens.float())


@torch.no_grad()
def _calibrate(model: GaitModel, clips: tuple[Tensor, Tensor]) -> tuple[dict[nn.Module, Grid], Tensor]:
    """A grid for the input of each convolution that int8 can run, and the clips' embeddings."""
    inputs: dict[nn.Module, list[Tensor]] = {}

    def note(layer: Any, maps: Tensor, *weights: Tensor) -> Tensor:
        if (
            maps.ndim == layer.weight.ndim
            and maps.shape[2:].numel() >= _FEWEST_PIXELS
            and _own(layer, *weights)
        ):
            inputs.setdefault(layer, []).append(to_pixels(maps).flatten(0, -2).clone())
        return type(layer)._conv_forward(layer, maps, *weights)

    layers = list(filter(_is_usual_convolution, model.modules()))
    for layer in layers:
        layer.__dict__["_conv_forward"] = partial(note, layer)
    with full_precision():
        embeddings = model(*clips)
    for layer in layers:
        del layer._conv_forward
    if not embeddings.isfinite().all():
        raise InputError("the model gives embeddings that are not finite")
    if not inputs:
        raise InputError("int8 is for convolutions, and this model has none that it covers: use fp32 or bf16")
    return {layer: fit_grid(torch.cat(rows)) for layer, rows in inputs.items()}, embeddings


def _is_usual_convolution(layer: Any) -> bool:
    if getattr(type(layer), "_conv_forward", None) not in (nn.Conv2d._conv_forward, nn.Conv3d._conv_forward):
        return False
    return layer.groups == 1 and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def _own(layer: Any, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether the layer is run with its stored weights, and not with ones that are made for each call."""
    return weight is layer._parameters.get("weight") and bias is layer._parameters.get("bias")


def _convolve_alone(layer: Any, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Run one convolution in int8, from floats to floats. It serves layers that `fuse` leaves alone."""
    if not _own(layer, weight, bias):
        return type(layer)._conv_forward(layer, maps, weight, bias)
    conv, dtype = Conv(weight, bias, layer.stride, layer.padding, layer.dilation), compute_dtype(weight)
    output = remembered(layer, (dtype,), lambda: Int8(conv, memory(layer).grid, dtype))(maps)
    return output if maps.stride(1) == 1 else output.contiguous()
