"""Random networks, with shared layers, values that are used again, in-place changes and nested modules."""

import random
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gaitformer import fold, fuse
from tests.fusion.test_fuse import results

FUNCTIONS = {
    "relu": lambda x, _: F.relu(x),
    "relu_": lambda x, _: x.relu_(),
    "leaky": lambda x, _: F.leaky_relu(x, 0.2),
    "add": lambda x, y: x + y,
    "add to": lambda x, y: y + x,
    "add_": lambda x, y: x.add_(y),
    "mul_": lambda x, _: x.mul_(1.5),
    "gate": lambda x, y: x * y.sigmoid(),
    "pool": lambda x, _: F.interpolate(F.max_pool2d(x, 2), scale_factor=2),
    "wide pool": lambda x, _: F.interpolate(F.max_pool2d(x, 3, 2, 1), scale_factor=2),
    "view": lambda x, _: x.unflatten(0, (2, -1)).relu_().flatten(0, 1),
}


def random_layer(rng, depth):
    kinds = ["conv"] * 3 + ["norm"] * 4 + ["relu"] * 3 + ["identity"] + ["sequence", "program"] * depth
    layer = {
        "conv": lambda: nn.Conv2d(
            3, 3, size := rng.choice([1, 3]), padding=size // 2, bias=rng.random() < 0.3
        ),
        "norm": lambda: nn.BatchNorm2d(3).train(rng.random() < 0.8),
        "relu": lambda: nn.ReLU(inplace=rng.random() < 0.5),
        "identity": nn.Identity,
        "sequence": lambda: nn.Sequential(*(random_layer(rng, depth - 1) for _ in range(rng.randint(1, 4)))),
        "program": lambda: Program(rng, depth - 1),
    }[rng.choice(kinds)]()
    if rng.random() < 0.03:
        layer.register_forward_hook(lambda _, __, output: output + 1)
    return layer.requires_grad_(False) if rng.random() < 0.1 else layer


class Program(nn.Module):
    """Each step applies a layer or a function, mostly to the latest value."""

    def __init__(self, rng, depth):
        super().__init__()
        self.layers, self.steps = nn.ModuleList(), []
        for count in range(1, rng.randint(3, 9)):
            action = rng.choice(list(FUNCTIONS)) if rng.random() < 0.35 else len(self.layers)
            if isinstance(action, int) and self.layers and rng.random() < 0.1:
                action = rng.randrange(action)
            elif isinstance(action, int):
                self.layers.append(random_layer(rng, depth))
            self.steps.append(
                (action, rng.randrange(count) if rng.random() < 0.2 else -1, rng.randrange(count))
            )

    def forward(self, x):
        values = [x]
        for action, first, second in self.steps:
            is_layer = isinstance(action, int)
            values.append(
                self.layers[action](values[first])
                if is_layer
                else FUNCTIONS[action](values[first], values[second])
            )
        return values[-1] * values[len(values) // 2].cos()


def check(seed, device, dtype, tolerance):
    """False if PyTorch itself cannot differentiate the network."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    plain = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), Program(rng, depth=2)).to(device, dtype)
    plain.to(memory_format=rng.choice([torch.channels_last, torch.contiguous_format]))
    for parameter in plain.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    fused, x = fuse(deepcopy(plain)), torch.randn(4, 1, 4, 4, device=device, dtype=dtype)
    try:
        expected = results(plain, x)
    except RuntimeError:
        return False
    torch.testing.assert_close(results(fused, x), expected, rtol=tolerance, atol=tolerance)
    with torch.inference_mode(rng.random() < 0.3), torch.no_grad():
        expected = plain.eval()(x)
        torch.testing.assert_close(
            [fused.eval()(x), fold(fused)(x)], [expected] * 2, rtol=tolerance, atol=tolerance
        )
    return True


@pytest.mark.parametrize("first", [0, 200, 300])
def test_a_fused_network_computes_what_the_plain_one_does(first):
    assert sum(check(seed, "cpu", torch.float64, 1e-7) for seed in range(first, first + 100)) > 40


def test_and_so_in_triton(interpreter, triton_device):
    assert sum(check(seed, triton_device, torch.float32, 1e-3) for seed in range(12)) > 4
    assert interpreter is None or interpreter.launches
