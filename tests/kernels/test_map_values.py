"""The Triton kernels on feature maps against the fp64 reference: outputs and every gradient."""

from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch import nn

from gait_kernels import norm_activate, pool_bands, without_triton
from gait_kernels.backbone.convolution import Conv
from gait_kernels.backbone.horizontal_pool import reference
from gait_kernels.cpu.folded import fold_layer
from gait_kernels.cpu.winograd import Winograd
from tests.helpers import relative_error
from tests.kernels.cases import (
    FLOORS,
    OPERATIONS,
    Shape,
    assert_matches_reference,
    every_map_operation,
    make_arguments,
    shapes_and_dtypes,
)

PAPER_BANDS = (16, 8, 4, 2, 1)
SHAPES = {
    "paper": Shape(clips=1, channels=256, height=16, width=11, bands=PAPER_BANDS, pool=False, conv=False),
    "ties": Shape(height=8, bands=(8, 4, 2, 1), levels=2, conv=False),
    "all equal": Shape(levels=1, norm="frozen", conv=False),
    "odd sizes": Shape(height=15, width=5, channels=7, bands=(5, 15, 3, 1), levels=3),
    "uneven bands": Shape(height=12, width=2, bands=(3, 6, 4), levels=3, pool=False),
    "smallest": Shape(clips=1, map_steps=3, channels=1, height=2, width=2, bands=(1,), norm="frozen"),
    "many channels": Shape(clips=1, channels=300, width=3),
    "many programs": Shape(clips=1, map_steps=3, channels=64, height=32, width=13, conv=False),
    "relu": Shape(slope=0.0, levels=3),
    "frozen": Shape(norm="frozen"),
    "large offset": Shape(offset=30.0),
}


@every_map_operation
@shapes_and_dtypes(SHAPES)
def test_matches_reference(triton_device, name, dtype, shape):
    assert_matches_reference(name, make_arguments(name, SHAPES[shape], dtype, triton_device))


RESIDUAL = {
    "3x3 pool": ("norm_activation", Shape(pool=3, height=7, width=6, slope=0.0, levels=3, two_readers=True)),
    "3x3 pool, frozen": ("norm_activation", Shape(pool=3, height=4, width=5, norm="frozen", levels=3)),
    "3x3 pool of one pixel": ("norm_activation", Shape(clips=4, pool=3, height=1, width=1, conv=False)),
    "strided conv": ("norm_activation", Shape(pool=0, geometry=((2, 1), (1, 2), (1, 2), 2), conv_bias=True)),
    "3D": ("norm_activation", Shape(pool=0, depth=3, geometry=((1, 2, 2), 1), two_readers=True)),
    "identity shortcut": ("norm_add", Shape(shortcut_norm=False, slope=0.0, channels=70, height=30)),
    "shortcut with a norm": ("norm_add", Shape(offset=3.0)),
    "frozen 3D block": ("norm_add", Shape(depth=3, norm="frozen", slope=0.0)),
    "no activation": ("norm_add", Shape(slope=1.0, shortcut_norm=False)),
    "32 to 32 channels": ("norm_activation", Shape(pool=0, channels=32, outputs=32, height=19, width=44)),
    "32 to 64 channels": ("norm_activation", Shape(channels=32, outputs=64, height=34, width=44)),
    "forked norm": ("norm_activation", Shape(pool=0, conv=False, two_readers=True, slope=0.0)),
    "forked pool": ("norm_activation", Shape(conv=False, two_readers=True, levels=3)),
    "forked block": ("norm_add", Shape(two_readers=True, shortcut_norm=False)),
    "forked block with a norm": ("norm_add", Shape(two_readers=True, slope=0.0)),
    "maximum over time": ("time_pool", Shape(map_steps=5, channels=70, slope=0.0, offset=3.0)),
    "ties over time": ("time_pool", Shape(map_steps=7, levels=2, height=9)),
    "ties with an identity": ("time_pool", Shape(map_steps=4, levels=2, shortcut_norm=False)),
    "one frozen frame": ("time_pool", Shape(clips=3, map_steps=1, norm="frozen")),
    "stem on pairs": ("stem", Shape(stem=(2, 5, 5), channels=32, height=20, width=44, pool=0, levels=2)),
    "strided stem on pairs": ("stem", Shape(stem=(2, 5, 5), stem_geometry=(2, 2), height=9, width=44)),
    "forked stem": (
        "stem",
        Shape(stem=(1, 3, 3), stem_geometry=(1, 1), width=8, pool=0, conv=False, two_readers=True),
    ),
    "paper's stem": ("stem", Shape(clips=1, channels=32, height=36, width=28, pool=0, levels=2)),
    "stem with two readers": ("stem", Shape(stem=(2, 3, 3), pool=0, slope=0.0, two_readers=True)),
    "ResNet's stem": (
        "stem",
        Shape(stem=(3, 7, 7), stem_geometry=(2, 3), height=9, width=12, pool=3, slope=0.0),
    ),
    "stem with a bias": (
        "stem",
        Shape(stem=(2, 4, 4), stem_geometry=((1, 2), (3, 1), (2, 1)), conv_bias=True),
    ),
    "frozen stem": ("stem", Shape(channels=70, norm="frozen", conv_bias=True, conv=False, pool=0)),
    "3D stem": ("stem", Shape(depth=5, stem=(1, 3, 3, 3), stem_geometry=((2, 1, 1), 1), pool=0)),
    "stem of one weight": ("stem", Shape(stem=(1, 1, 1), stem_geometry=(1, 0), norm="frozen", pool=0)),
    "stem on an offset": ("stem", Shape(offset=4.0, stem=(1, 3, 3), stem_geometry=(1, 0), height=9, pool=0)),
}


@shapes_and_dtypes(RESIDUAL)
def test_stems_and_residual_blocks_match_the_reference(triton_device, dtype, shape):
    name, sizes = RESIDUAL[shape]
    assert_matches_reference(name, make_arguments(name, sizes, dtype, triton_device))


def test_a_3x3_pool_never_picks_its_padding(triton_device):
    maps = torch.full((1, 1, 3, 3), -2.0, device=triton_device).requires_grad_()
    norm_activate(maps, identity_norm(triton_device), pool=3, slope=0.5).sum().backward()
    assert_gradient(maps, [[[[0.5, 0.5, 0], [0.5, 0.5, 0], [0, 0, 0]]]])


@pytest.mark.parametrize("dtype", FLOORS, ids=str)
@pytest.mark.parametrize("shape", ["ties", "odd sizes"])
def test_pooling_without_a_norm(triton_device, dtype, shape):
    arguments = make_arguments("horizontal_pool", replace(SHAPES[shape], norm=None), dtype, triton_device)
    assert_matches_reference("horizontal_pool", arguments)


@every_map_operation
def test_no_frames(triton_device, name):
    arguments = make_arguments(name, Shape(clips=0, norm="frozen", conv=False), device=triton_device)
    assert OPERATIONS[name][0](*arguments).shape == {"norm_activation": (0, 24, 2, 3)}.get(
        name, (0, 3, 2, 24)
    )


@every_map_operation
def test_a_zero_weight_ties_every_pixel(triton_device, name):
    maps, weight, *others = make_arguments(name, Shape(), device=triton_device)
    weight[::2] = 0
    assert_matches_reference(name, [maps, weight, *others])


@every_map_operation
@pytest.mark.parametrize("place", range(4))
def test_a_nan_is_not_lost_in_a_maximum(triton_device, name, place):
    arguments = make_arguments(name, Shape(clips=1, norm="frozen", conv=False), device=triton_device)
    arguments[0][1, 5, place // 2, place % 2] = torch.nan
    got, expected = (function(*arguments).isnan() for function in OPERATIONS[name])
    assert torch.equal(got, expected) and got.any()


def identity_norm(device):
    return nn.BatchNorm2d(1, eps=1e-30).to(device).eval()


def assert_gradient(maps, expected):
    """A GPU's division and square root may be 2 units off in the last place. A zero must be exact."""
    torch.testing.assert_close(maps.grad.cpu(), torch.as_tensor(expected).float(), rtol=2**-22, atol=0)


def test_a_window_s_gradient_goes_to_its_first_maximum(triton_device):
    maps = torch.tensor([[1.0, 2, 3, 3, 1, 1], [2, 2, 3, 3, 4, 4]], device=triton_device).requires_grad_()
    norm_activate(maps[None, None], identity_norm(triton_device), pool=True).sum().backward()
    assert_gradient(maps, [[0, 1, 1, 0, 0, 0], [0, 0, 0, 0, 1, 0]])


@pytest.mark.parametrize("slope", [0.0, 0.25])
def test_the_gradient_at_zero_is_the_slope(triton_device, slope):
    maps = torch.tensor([[-1.0, 0, 2]], device=triton_device).requires_grad_()
    norm_activate(maps[None, None], identity_norm(triton_device), slope=slope).sum().backward()
    assert_gradient(maps, [[slope, slope, 1]])


def test_a_band_s_gradient_is_split_over_its_pixels_not_over_its_rows(triton_device):
    maps = torch.tensor([[5.0, 5, 5, 0], [0, 0, 5, 0]], device=triton_device).requires_grad_()
    pool_bands(maps[None, None], 1, [1]).sum().backward()
    assert_gradient(maps, torch.tensor([[0.25, 0.25, 0.25, 0], [0, 0, 0.25, 0]]) + 1 / 8)


def test_horizontal_pooling_is_mean_plus_max_of_each_band():
    pooled = reference.pool_bands(torch.arange(8.0).view(1, 1, 4, 2), 1, [4, 2, 1])
    assert pooled.flatten().tolist() == [1.5, 5.5, 9.5, 13.5, 4.5, 12.5, 10.5]


@every_map_operation
def test_the_tolerance_rejects_a_slightly_wrong_result(triton_device, name):
    fused, _ = OPERATIONS[name]
    with pytest.raises(AssertionError, match="result 0"):
        assert_matches_reference(
            name,
            make_arguments(name, Shape(), device=triton_device),
            function=lambda *arguments: 1.0001 * fused(*arguments),
        )


@pytest.mark.parametrize("path", [nullcontext, without_triton])
def test_folded_layers_give_what_their_modules_do(triton_device, path):
    convs = [nn.Conv2d(1, 64, 5, 2, 2, bias=False), nn.Conv2d(64, 144, 3, 1, 1, bias=False)]
    norms = [nn.BatchNorm2d(64).eval(), nn.BatchNorm2d(144).eval()]
    for norm in norms:
        norm.weight.data.normal_(), norm.bias.data.normal_(), norm.running_mean.normal_()
        norm.running_var.uniform_(0.1, 3)
    plain = nn.Sequential(
        convs[0], norms[0], nn.LeakyReLU(), nn.MaxPool2d(2), convs[1], norms[1], nn.LeakyReLU()
    )
    frames = torch.randn(4, 1, 18, 14).to(triton_device)
    exact = reference.pool_bands(deepcopy(plain).double()(frames.cpu().double()), 2, [4, 1]).to(triton_device)
    own = relative_error(reference.pool_bands(plain.to(triton_device)(frames), 2, [4, 1]), exact)
    convs = [Conv(conv.weight, conv.bias, conv.stride, conv.padding) for conv in convs]
    layers = [fold_layer(*x, torch.float32) for x in zip(convs, norms, [(18, 14), (4, 3)], strict=True)]
    assert isinstance(layers[1].on_cpu, Winograd) == (triton_device.type == "cpu")
    with path():
        got = layers[1].pool_bands(layers[0].activate(frames, 0.01, 2), 0.01, 2, [4, 1])
        assert relative_error(got, exact) < max(1e-6, 2 * own)
