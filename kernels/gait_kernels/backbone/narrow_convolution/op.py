"""Which convolutions, and which of their gradients, run in our kernels and not in cuDNN.

The operators that span a convolution call these. Their reference is PyTorch's convolution itself.
"""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from gait_kernels import backend
from gait_kernels.launch import launch
from gait_kernels.operators import operator

# Channels read and written, where both kernels beat cuDNN on an H200. Reading 64 channels, they lose.
_CHANNELS = {(32, 32), (32, 64)}


def _fits(pixels: Tensor, weight: Tensor, geometry: Sequence[int]) -> bool:
    usual = list(geometry) == [1] * 7 and weight.shape[1:3] == (3, 3) and pixels.shape[2] % 2 == 0
    halved = pixels.dtype == torch.float16 or (pixels.dtype == torch.bfloat16 and not backend.interpreting())
    capability = backend.compute_capability(pixels.device)
    on_hopper = capability == 90 or (capability is None and pixels.device.type != "cuda")
    return usual and halved and on_hopper and not os.environ.get(backend.WITHOUT_WGMMA)


def convolves(pixels: Tensor, weight: Tensor, geometry: Sequence[int]) -> bool:
    """Whether `convolve` takes these pixels [F, H, W, C] and this weight [O, ..., C]."""
    return _fits(pixels, weight, geometry) and (weight.shape[3], weight.shape[0]) in _CHANNELS


def gradient(
    which: int, grad: Tensor, pixels: Tensor, weight: Tensor, geometry: Sequence[int]
) -> Tensor | None:
    """Return the gradient of the pixels (0) or of the weight (1), or None to leave it to cuDNN."""
    from gait_kernels.backbone.narrow_convolution import kernel

    channels = weight.shape[-1], weight.shape[0]
    if not _fits(pixels, weight, geometry):
        return None
    if which == 0:
        return kernel.convolve(grad, weight, mirrored=True) if channels[::-1] in _CHANNELS else None
    return kernel.weight_gradient(pixels, grad) if channels in _CHANNELS else None


@operator("narrow_convolution")
def convolve(pixels: Tensor, weight: Tensor) -> Tensor:
    """Run the convolution in our kernel. Autograd does not follow this call."""
    from gait_kernels.backbone.narrow_convolution import kernel

    return launch("narrow_convolution", kernel.convolve, pixels, weight)


@convolve.register_fake
def _convolve_fake(pixels: Tensor, weight: Tensor) -> Tensor:
    return pixels.new_empty(*pixels.shape[:3], weight.shape[0])
