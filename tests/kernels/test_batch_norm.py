"""Batch norm's statistics: their accuracy on both paths, and the running ones."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from gait_kernels import Conv, norm_activate, stem_activate, without_triton
from gait_kernels.backbone.batch_norm.reference import BatchNorm
from gait_kernels.backbone.maps import to_maps
from gait_kernels.settings import DEFAULTS, Setting
from tests.helpers import relative_error

both_paths = pytest.mark.parametrize("path", [nullcontext, without_triton])


def silhouettes(frames, channels, offset=0.0):
    """Pixels [F, 64, 44, C] with one value for the background and one for the body."""
    body = (torch.rand(frames, 64, 44, 1) < 0.3).float()
    return body * (0.1 + torch.rand(channels)) + (offset + torch.rand(channels))


@both_paths
@pytest.mark.parametrize("momentum", [0.1, None])
def test_running_statistics_follow_pytorch_s(triton_device, path, momentum):
    ours, theirs = (nn.BatchNorm2d(5, momentum=momentum).to(triton_device) for _ in range(2))
    for scale in (1, 3, 2):
        maps = scale * torch.randn(2, 5, 3, 2, device=triton_device) + scale
        theirs(maps)
        with path():
            norm_activate(maps, ours, pool=True)
    with path():
        norm_activate(maps, ours.eval())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@both_paths
def test_a_stem_s_running_statistics_are_those_of_its_convolution(triton_device, path):
    conv = nn.Conv2d(2, 16, 3, 2, 1).to(triton_device)
    ours, theirs = (nn.BatchNorm2d(16).to(triton_device) for _ in range(2))
    frames = torch.rand(3, 2, 9, 8, device=triton_device)
    theirs(conv(frames))
    with path():
        stem_activate(frames, Conv(conv.weight, conv.bias, 2, 1), ours)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("training", [True, False])
def test_the_pytorch_path_is_accurate_on_silhouettes(training):
    """PyTorch's channels-last kernels for the CPU are off by 1e-3 and more here."""
    maps = to_maps(silhouettes(300, 8))
    grad = (maps > 0.5) * torch.randn_like(maps) + 0.1

    def results(norm, maps, grad):
        output = norm.train(training)(maps.requires_grad_())
        d_maps, *d_weights = torch.autograd.grad(output, [maps, norm.weight, norm.bias], grad)
        return output, d_maps, torch.cat(d_weights), norm.running_mean + norm.running_var

    exact = results(nn.BatchNorm2d(8).double(), maps.double().contiguous(), grad.double())
    assert max(map(relative_error, results(BatchNorm(8), maps, grad), exact)) < 1e-5


def exact_moments(pixels):
    variance, mean = torch.var_mean(pixels.flatten(0, 2).double(), dim=0, correction=0)
    return mean, variance


def mean_and_variance(moments):
    count, total, squares = moments
    return total / count, squares / count - (total / count) ** 2


def test_twenty_million_values_with_an_offset(interpreter, triton_device, monkeypatch):
    """The first layer's count at the paper's batch. Summing x^2 in fp32 would lose the variance."""
    from gait_kernels.backbone.batch_norm import kernel

    if interpreter:  # its time goes by the number of tiles
        monkeypatch.setitem(DEFAULTS, "moments", Setting(2**19, 4))
        monkeypatch.setattr("gait_kernels.backbone.max_pool.kernel.channel_tile", lambda *_: 1)
    pixels = silhouettes(7680, 1, offset=1000.0).to(triton_device)
    (mean, variance), (true_mean, true_variance) = (
        mean_and_variance(kernel.moments(pixels, None, 1)[0]),
        exact_moments(pixels),
    )
    assert (mean - true_mean).abs() < 1e-5 * true_variance.sqrt()
    assert relative_error(variance, true_variance) < 1e-5


def test_moments_add_up_across_devices(triton_device):
    from gait_kernels.backbone.batch_norm import kernel

    shares = [silhouettes(frames, 3, offset).to(triton_device) for frames, offset in ((1, 100.0), (3, 101.0))]
    got = mean_and_variance(sum(kernel.moments(share, None, 1)[0] for share in shares))
    torch.testing.assert_close(got, exact_moments(torch.cat(shares)), rtol=2e-6, atol=0)


@both_paths
def test_one_value_a_channel_cannot_train(triton_device, path):
    with path(), pytest.raises(ValueError, match="more than one value"):
        norm_activate(torch.ones(1, 3, 1, 1, device=triton_device), nn.BatchNorm2d(3).to(triton_device))
