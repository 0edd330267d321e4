"""The convolutions for inference on a CPU: with packed weights, by Winograd's algorithm, and in int8."""

import pickle
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F

from gait_kernels import Conv
from gait_kernels.backbone.maps import to_pixels
from gait_kernels.cpu.int8 import Int8, fit_grid
from gait_kernels.cpu.packed import Packed, has_onednn
from gait_kernels.cpu.winograd import Winograd
from tests.helpers import relative_error
from tests.processes import run_python

needs_int8 = pytest.mark.skipif(not has_onednn(torch.int8), reason="int8 needs oneDNN on x86-64")


def grid_of(maps):
    return fit_grid(to_pixels(maps).flatten(0, -2))


@pytest.mark.parametrize("height", [1, 2, 3, 4, 5, 16])
@pytest.mark.parametrize(("width", "frames"), [(1, 2), (4, 1), (6, 2), (9, 1), (11, 3)])
def test_winograd_is_the_convolution(height, width, frames):
    maps = torch.randn(frames, 3, height, width).double()
    conv = Conv(torch.randn(5, 3, 3, 3).double(), torch.randn(5).double(), padding=1)
    torch.testing.assert_close(Winograd(conv)(maps, 0.1), F.leaky_relu(conv.apply(maps), 0.1))


def test_winograd_in_fp32_errs_at_most_twice_as_much_as_the_direct_form():
    maps = F.leaky_relu(torch.randn(2, 256, 16, 11))
    conv = Conv(torch.randn(256, 256, 3, 3), 30 * torch.randn(256), padding=1)
    exact = conv.apply(maps.double())
    assert relative_error(Winograd(conv)(maps), exact) < 2 * relative_error(conv.apply(maps), exact) + 1e-6


@pytest.mark.parametrize("slope", [0.0, 0.2, 1.0])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-8)])
def test_packed_weights_serve_any_input_and_can_be_copied(slope, dtype, limit):
    conv = Conv(torch.randn(8, 3, 3, 2).to(dtype), torch.randn(8).to(dtype), (2, 1), (1, 2), (1, 2), groups=2)
    layer = Packed(conv)
    for frames, size in ((1, 5), (9, 12), (2, 7)):
        maps = torch.randn(frames, 6, size, size + 1).to(dtype)
        assert relative_error(layer(maps, slope), F.leaky_relu(conv.apply(maps.double()), slope)) < limit
    for copy in (deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        torch.testing.assert_close(copy(maps, slope), layer(maps, slope))


@needs_int8
@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize("leak", [0.0, 0.01, 0.3, 1.0, 50.0])
def test_int8_is_near_the_convolution_for_any_range(axes, leak):
    """The channels differ in size, and one is dead. Padding must stand for 0, not for the lowest value."""
    sizes = torch.tensor([1, 4, 0.5, 0, 2]).view(-1, *[1] * axes)
    maps = sizes * F.leaky_relu(torch.randn(6, 5, *[7] * axes), leak)
    conv = Conv(torch.randn(9, 5, *[3] * axes), torch.randn(9), stride=2, padding=1)
    conv.weight[0], conv.bias[0], grid = 0, 10 + 10 * leak, grid_of(maps)
    assert (grid.zero == 0) == (leak <= 0.01)
    assert (
        1e-4
        < relative_error(Int8(conv, grid, torch.float32)(maps, 0.1), F.leaky_relu(conv.apply(maps), 0.1))
        < 0.03
    )


@needs_int8
@pytest.mark.parametrize("slope", [None, 0.0, 0.01])
def test_handing_over_in_integers_equals_rounding_the_floats(slope):
    maps = torch.randn(4, 5, 9, 8)
    layer = Int8(Conv(torch.randn(6, 5, 3, 3), torch.randn(6), padding=1), grid_of(maps), torch.float32)
    floats = layer(maps, 1.0 if slope is None else slope)
    grid = grid_of(floats / 2)  # so that some values saturate
    assert grid.saturates(slope) and not grid_of(maps).saturates(0.5) and grid.round(floats).max() == 255
    assert (layer.onto(grid, maps) != grid.round(floats)).float().mean() < 1e-3


@needs_int8
def test_a_flat_region_has_no_bias_and_a_mask_is_exact():
    maps = torch.full((2, 16, 6, 6), 0.37) * torch.rand(16, 1, 1)
    conv = Conv(torch.randn(8, 16, 3, 3))
    assert relative_error(Int8(conv, grid_of(maps), torch.float32)(maps), conv.apply(maps)) < 1e-5
    for mask in (torch.randint(0, 2, (2, 1, 6, 6)).float(), torch.randint(-1, 2, (2, 1, 6, 6)).float()):
        grid = grid_of(mask)
        torch.testing.assert_close((grid.round(mask).float() - grid.zero) * grid.step, mask)


@needs_int8
def test_the_weights_get_7_bits_where_8_would_overflow():
    script = "from gait_kernels.cpu.int8 import weight_limit; print(weight_limit())"
    assert run_python("-c", script, ONEDNN_MAX_CPU_ISA="AVX2").stdout == "63\n"
