"""A fused module computes what the plain one does, whatever is done to it before or after fusing."""

import pickle
from copy import deepcopy

import pytest
import torch
from torch import nn

from gaitformer import build_model, explain, fold, fuse
from tests.helpers import tiny_config

pytestmark = pytest.mark.filterwarnings("ignore:.* runs unfused")


def results(model, x):
    torch.manual_seed(1)
    output = model(x)
    (output * torch.randn(output.shape, dtype=torch.float64).to(output)).sum().backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"output": output, **gradients, **dict(model.named_buffers())}


def assert_same(fused, plain, x):
    torch.testing.assert_close(results(fused, x), results(plain, x), rtol=1e-8, atol=1e-10)
    with torch.no_grad():
        expected = plain.eval()(x)
        torch.testing.assert_close([fused.eval()(x), fold(fused)(x)], [expected] * 2, rtol=1e-8, atol=1e-10)


class Doubled(nn.LeakyReLU):
    def forward(self, x):
        return 2 * super().forward(x)


def _layer(model):
    return model.backbone.stages[1][0]


def _stream(model):
    return model.tpa.blocks[1].seasonal_stream


EDITS = {
    "gelu": lambda m: _layer(m).__setitem__(2, nn.GELU()),
    "relu": lambda m: _layer(m).__setitem__(2, nn.ReLU()),
    "slope": lambda m: setattr(_layer(m)[2], "negative_slope", 0.3),
    "negative slope": lambda m: _layer(m).__setitem__(2, nn.LeakyReLU(-0.3)),
    "subclass": lambda m: _layer(m).__setitem__(2, Doubled()),
    "own forward": lambda m: setattr(_layer(m)[2], "forward", torch.tanh),
    "dropout": lambda m: _layer(m).append(nn.Dropout2d()),
    "group norm": lambda m: _layer(m).__setitem__(1, nn.GroupNorm(2, 8)),
    "norm without weights": lambda m: _layer(m).__setitem__(1, nn.BatchNorm2d(8, affine=False)),
    "cumulative norm": lambda m: setattr(_layer(m)[1], "momentum", None),
    "frozen norm": lambda m: _layer(m)[1].eval(),
    "frozen layer": lambda m: _layer(m).requires_grad_(False),
    "frozen backbone": lambda m: m.backbone.eval().requires_grad_(False),
    "bias": lambda m: _layer(m).__setitem__(0, nn.Conv2d(4, 8, 3, padding=1)),
    "dilation": lambda m: _layer(m).__setitem__(0, nn.Conv2d(4, 8, 3, 1, 2, 2, groups=2, bias=False)),
    "reflection": lambda m: setattr(_layer(m)[0], "padding_mode", "reflect"),
    "weight norm": lambda m: nn.utils.parametrizations.weight_norm(_layer(m)[0]),
    "average pool": lambda m: m.backbone.stages[0].__setitem__(1, nn.AvgPool2d(2)),
    "wide pool": lambda m: m.backbone.stages[0].__setitem__(1, nn.MaxPool2d(3, 2, 1)),
    "hook on a norm": lambda m: _layer(m)[1].register_forward_hook(lambda _, __, y: y + 1),
    "hook on a convolution": lambda m: _layer(m)[0].register_forward_pre_hook(lambda _, x: x[0].sin()),
    "hook on a stage": lambda m: m.backbone.stages[0].register_forward_hook(lambda _, __, y: y.sin()),
    "hook on the backbone": lambda m: m.backbone.register_forward_hook(lambda _, __, y: y.sin()),
    "backward hook": lambda m: _layer(m)[0].register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
    "hook in TPA": lambda m: _stream(m).attention.key.register_forward_hook(lambda _, __, y: 2 * y),
    "activation in TPA": lambda m: _stream(m).ffn.__setitem__(1, nn.ReLU()),
    "approximation in TPA": lambda m: setattr(_stream(m).ffn[1], "approximate", "tanh"),
    "epsilon in TPA": lambda m: setattr(_stream(m).ffn_norm, "eps", 0.1),
    "heads in TPA": lambda m: setattr(_stream(m).attention, "heads", 3),
    "attention in TPA": lambda m: setattr(_stream(m).attention, "attend", lambda q, k, v, _: v[:, :, :1]),
    "no bias in TPA": lambda m: setattr(_stream(m).attention.out, "bias", None),
    "layer drop in TPA": lambda m: _stream(m).ffn.append(nn.Dropout(0.5)),
    "narrower layer in TPA": lambda m: setattr(
        _stream(m), "ffn", nn.Sequential(nn.Linear(12, 3), nn.GELU(), nn.Linear(3, 12))
    ),
    "fewer blocks": lambda m: m.tpa.blocks.pop(0),
    "activation in AFPE": lambda m: m.tpa.afpe.mlp.__setitem__(1, nn.Tanh()),
}


@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_takes_effect(edit, before):
    frames = torch.rand(2, 2, 64, 44, dtype=torch.float64)
    plain = build_model(tiny_config()).double()
    fused = deepcopy(plain)
    if not before:
        with torch.no_grad():
            fuse(fused).eval()(frames)
    for model in (plain, fused.train()):
        torch.manual_seed(0)
        EDITS[edit](model)
    assert_same((fuse(fused) if before else fused).double(), plain.double(), frames)


def test_a_global_hook_sees_every_layer():
    models, frames, seen = (
        [build_model(tiny_config(), x) for x in (False, True)],
        torch.rand(2, 2, 64, 44),
        [],
    )
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: seen[-1].append((type(m), type(y)))):
        for model in models:
            seen.append([])
            model(frames)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("copy", [deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_fused_and_has_its_own_weights(copy):
    model, frames = build_model(tiny_config(), True), torch.rand(2, 2, 64, 44)
    other, before = copy(model), model(frames)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(other(frames), before) and "batch norm + LeakyReLU" in explain(other, frames)
    assert other.state_dict().keys() == build_model(tiny_config()).state_dict().keys()


def test_a_replica_for_data_parallel_uses_its_own_attributes():
    model, x = fuse(nn.Sequential(nn.LeakyReLU(0.5))), torch.tensor(-1.0)
    replica = model._replicate_for_data_parallel()
    replica[0] = nn.LeakyReLU(0.25)
    assert [model(x), replica(x), model(x)] == [-0.5, -0.25, -0.5]


@pytest.mark.parametrize("training", [True, False])
def test_a_compiled_model_keeps_its_fused_operations(triton_device, training):
    graphs, model = (
        [],
        build_model(tiny_config(model__blocks=1, model__stem_stride=2), True).to(triton_device),
    )
    torch.compiler.reset()
    compiled = torch.compile(
        model.train(training), backend=lambda x, _: graphs.append(x.code) or x, fullgraph=True
    )
    with torch.set_grad_enabled(training):
        compiled(torch.rand(2, 1, 64, 44, device=triton_device))
    assert all(f"gait_kernels.{name}." in graphs[0] for name in ("stem", "horizontal_pool", "streams_attend"))


@pytest.mark.parametrize("mode", ["train", "eval", "fold"])
def test_layers_as_wide_as_the_paper_s_compile_as_one_graph(mode):
    model = nn.Sequential(nn.Conv2d(128, 256, 3, padding=1), nn.BatchNorm2d(256), nn.LeakyReLU()).train(
        mode == "train"
    )
    maps = torch.randn(2, 128, 16, 11)
    with torch.set_grad_enabled(mode == "train"):
        expected = model(maps)
        torch.compiler.reset()
        compiled = torch.compile((fold if mode == "fold" else fuse)(model), fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(maps), expected, atol=1e-4, rtol=1e-4)
