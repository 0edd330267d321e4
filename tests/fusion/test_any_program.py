"""Random networks in random programs: residual blocks, shared layers, hooks and in-place changes."""

import random
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gait_kernels.backbone.batch_norm.reference import BatchNorm
from gaitformer import fold, fuse
from tests.fusion.blocks import Skip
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


def random_layer(rng, depth, kind=None):
    def layers(*kinds):
        return nn.Sequential(*(random_layer(rng, depth - 1, x) for x in kinds if rng.random() < 0.85))

    def pooled():
        pool = rng.choice([nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1)])
        return nn.Sequential(layers("conv", "norm", "relu"), pool, nn.Upsample(scale_factor=2))

    def skip():
        shortcut = rng.choice([(), (), ("conv", "norm"), ("norm",), (None,)])
        branch = layers(rng.choice(["conv", None]), "norm", "relu", "conv", "norm")
        return Skip(branch, layers(*shortcut), random_layer(rng, 0, "relu"), rng.random() < 0.5)

    kinds = (
        ["conv", "norm", "relu"] * 2
        + ["identity"]
        + ["sequence", "program", "pooled", "skip", "skip"] * depth
    )
    layer = {
        "conv": lambda: nn.Conv2d(
            3, 3, size := rng.choice([1, 3]), padding=size // 2, bias=rng.random() < 0.3
        ),
        "norm": lambda: rng.choice([nn.BatchNorm2d, BatchNorm])(3).train(rng.random() < 0.8),
        "relu": lambda: rng.choice([nn.ReLU, nn.LeakyReLU])(inplace=rng.random() < 0.5),
        "identity": nn.Identity,
        "sequence": lambda: layers(*[None] * rng.randint(1, 4)),
        "program": lambda: Program(rng, depth - 1),
        "pooled": pooled,
        "skip": skip,
    }[kind or rng.choice(kinds)]()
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


def observe(model, x, seed):
    """What a random program sees of the model: features, their gradients, and the state after an update."""
    rng, features = random.Random(seed), []
    watched = rng.sample(list(model.modules()), rng.randint(0, 2))
    hooks = [layer.register_forward_hook(lambda _, __, y: features.append(y)) for layer in watched]
    seen = results(model, x)
    for hook in hooks:
        hook.remove()
    model.zero_grad()
    output = model(x)
    output.mul(output.detach().cos()).sum().backward()
    seen = deepcopy({name: y.detach() for name, y in seen.items()})
    torch.optim.SGD(model.parameters(), 1e-3).step()
    layout = output.is_contiguous(), output.is_contiguous(memory_format=torch.channels_last)
    return seen, features, layout, model.state_dict()


def check(seed, device, dtype, tolerance):
    """False if PyTorch itself cannot differentiate the network."""
    rng, layouts = random.Random(seed), [torch.channels_last, torch.contiguous_format]
    torch.manual_seed(seed)
    plain = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), *(random_layer(rng, 2) for _ in range(3)))
    plain.to(device, dtype, memory_format=rng.choice(layouts))
    for parameter in plain.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    fused = fuse(deepcopy(plain))
    x = torch.randn(4, 2, 4, 4, device=device, dtype=dtype).contiguous(memory_format=rng.choice(layouts))
    try:
        expected = observe(plain, x, seed)
    except RuntimeError:
        return False
    torch.testing.assert_close(observe(fused, x, seed), expected, rtol=tolerance, atol=tolerance)
    with torch.inference_mode(rng.random() < 0.3), torch.no_grad():
        expected, got = plain.eval()(x), [fused.eval()(x), fold(fused)(x)]
    torch.testing.assert_close(got, [expected] * 2, rtol=tolerance, atol=tolerance, check_stride=True)
    return True


@pytest.mark.filterwarnings("error:.* runs unfused")
@pytest.mark.parametrize("first", [0, 100])
def test_a_fused_network_computes_what_the_plain_one_does(first, monkeypatch):
    if first:  # as for large maps
        monkeypatch.setattr("gaitformer.fusion.chain.Chain._gains_nothing", lambda *_: False)
        monkeypatch.setattr("gaitformer.fusion.matching.fewest_values_to_fold", lambda *_: 0)
    assert sum(check(seed, "cpu", torch.float64, 1e-7) for seed in range(first, first + 100)) > 40


def test_and_so_in_triton(interpreter, triton_device):
    assert sum(check(seed, triton_device, torch.float32, 1e-3) for seed in range(12)) > 4
    assert interpreter is None or interpreter.launches
