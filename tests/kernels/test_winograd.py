import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from gait_kernels.winograd import transform
from tests.helpers import relative_error


@given(height=st.integers(1, 17), width=st.integers(1, 13), frames=st.integers(1, 3))
def test_it_is_the_convolution(height, width, frames):
    maps, weight = torch.randn(frames, 3, height, width).double(), torch.randn(5, 3, 3, 3).double()
    torch.testing.assert_close(
        transform(weight, height, width).convolve(maps), F.conv2d(maps, weight, padding=1)
    )


def test_fp32_errs_at_most_twice_as_much_as_the_direct_form():
    maps, weight = F.leaky_relu(torch.randn(2, 256, 16, 11)), torch.randn(256, 256, 3, 3)
    exact = F.conv2d(maps.double(), weight.double(), padding=1)
    direct = relative_error(F.conv2d(maps, weight, padding=1), exact)
    assert relative_error(transform(weight, 16, 11).convolve(maps), exact) < 2 * direct + 1e-6
