"""A fused module computes what the plain one does, whatever is done to it before or after fusing."""

import pickle
import sys
from copy import deepcopy
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from bench import launches
from gaitformer import TPA, build_model, explain, fold, fuse
from gaitformer.models.layers import Bands
from gaitformer.models.temporal.tam import Stream
from tests.helpers import relative_error, tiny_config

pytestmark = pytest.mark.filterwarnings("ignore:TPA runs unfused")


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
    assert torch.equal(other(frames), before) and "next convolution" in explain(other, frames)
    assert other.state_dict().keys() == build_model(tiny_config()).state_dict().keys()


def test_a_replica_for_data_parallel_uses_its_own_attributes():
    replica = fuse(nn.LeakyReLU(0.5))._replicate_for_data_parallel()
    replica.negative_slope = 0.25
    assert replica(torch.tensor(-1.0)) == -0.25


@pytest.mark.parametrize("at_import", [True, False])
def test_an_edit_to_tpa_s_code_takes_effect_and_is_reported(monkeypatch, at_import):
    def edited(self, tokens, frames, lengths):
        return tokens + 0.5 * self.attention(self.attention_norm(tokens), frames, lengths)

    if at_import:  # as if the source file had said so
        monkeypatch.setattr(Stream.forward, "__code__", edited.__code__)
    else:
        monkeypatch.setattr(Stream, "forward", edited)
    plain, features = TPA(8, blocks=1), torch.randn(1, 2, 5, 8)
    with pytest.warns(UserWarning, match="TPA runs unfused, since its code was edited"):
        assert torch.equal(fuse(deepcopy(plain))(features), plain(features))


def test_an_edit_to_the_pooling_s_code_takes_effect(monkeypatch):
    monkeypatch.setattr(Bands.forward, "__code__", (lambda _, x: x.mean(dim=(3, 4))[:, None]).__code__)
    assert fuse(Bands([2]))(torch.rand(1, 3, 4, 2, 2)).shape == (1, 1, 3, 4)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, grad):
        return -grad


class Written(nn.Module):
    """Layers, and a `forward` of the kind that people write."""

    def __init__(self, forward):
        super().__init__()
        self.first, self.norm = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.act, self.second = nn.ReLU(inplace=True), nn.Conv2d(4, 4, 3, padding=1, bias=False)
        self.block, self.function = nn.Sequential(nn.BatchNorm2d(4), nn.LeakyReLU()), forward
        self.volume = nn.Sequential(
            nn.Conv3d(4, 4, (3, 1, 1), padding=(1, 0, 0)),
            nn.BatchNorm3d(4),
            nn.ReLU(),
            nn.Conv3d(4, 2, 3, 2, 1),
        )

    def forward(self, x):
        return self.function(self, self.first(x))


def _in_place_alias(m, x):
    m.act(y := m.norm(x))
    return m.second(y) + y


def _added_in_place(m, x):
    y = m.norm(x)
    y += x
    return m.act(y)


def _second_call_used_first(m, x):
    first, second = m.norm(x), m.norm(x * 2 + 1)
    return second.relu() + first


def _without_gradients(m, x):
    y = m.norm(x)
    with torch.no_grad():
        scale = F.relu(y).mean()
    return scale * y


def _shortcut_changed_afterwards(m, x):
    shortcut = m.block[0](x.sin())
    total = m.norm(x) + shortcut
    shortcut.mul_(2)
    return m.act(total) * shortcut


def _added_through_an_alias(m, x):
    y = alias = m.norm(x)
    y += x
    return m.act(alias) + Reversed.apply(y)


def _in_3d(m, x):
    """Four frames are one clip. The first convolution's output is read twice, as in a P3D block."""
    y = m.act(m.norm(x))[None].transpose(1, 2)
    return m.volume(F.relu(y + m.volume[1](m.volume[0](y)).sin()))


FORWARDS = {
    "residual": lambda m, x: m.second(m.act(m.norm(m.second(x)) + x)),
    "shortcut first": lambda m, x: F.leaky_relu(torch.add(x, m.norm(x.cos())), 0.2),
    "shortcut with a norm": lambda m, x: F.max_pool2d(F.relu(m.norm(x) + m.block[0](m.second(x))), 2),
    "no activation after the sum": lambda m, x: m.second(m.norm(x) + x).mul_(2),
    "two readers": lambda m, x: m.act(m.block[0](m.second(y := F.relu(m.norm(x)))) + y),
    "added to itself": lambda m, x: m.act((y := m.norm(x)) + y),
    "scaled or broadcast sum": lambda m, x: m.act(m.norm(x).add(x, alpha=2) + (m.block[0](x) + x[:1]) + 1),
    "shortcut changed afterwards": _shortcut_changed_afterwards,
    "added through an alias": _added_through_an_alias,
    "custom function of a sum": lambda m, x: Reversed.apply(m.act(m.norm(x) + m.block[0](x.cos()))),
    "wide pool": lambda m, x: m.second(F.max_pool2d(m.act(m.norm(x.sin())), 3, 2, 1)),
    "3D": _in_3d,
    "modules": lambda m, x: m.second(m.act(m.norm(x))),
    "functions": lambda m, x: m.second(F.max_pool2d(F.leaky_relu(m.norm(x), 0.2), 2)),
    "keywords": lambda m, x: F.relu(input=m.norm(input=x)),
    "used twice": lambda m, x: (lambda y: m.second(F.relu(y)) + torch.cat([y, y.relu()]).mean())(m.norm(x)),
    "in-place alias": _in_place_alias,
    "added in place": _added_in_place,
    "added to an activation": lambda m, x: F.leaky_relu(m.norm(x), 0.1).add_(x),
    "never used": lambda m, x: (m.norm(x), x)[1],
    "called twice": _second_call_used_first,
    "without gradients": _without_gradients,
    "flat view": lambda m, x: m.act(m.norm(x)).view(len(x), -1),
    "split view": lambda m, x: m.act(m.norm(x)).view(2, -1, *x.shape[1:]).amax(dim=1),
    "branch on values": lambda m, x: m.act(y) if (y := m.norm(x)).max() > 0 else x,
    "custom function": lambda m, x: Reversed.apply(m.act(m.norm(x))) + Reversed.apply(m.block(x)),
    "checkpoint": lambda m, x: m.second(checkpoint(m.block, m.act(m.norm(x)), use_reentrant=False)),
    "reentrant checkpoint": lambda m, x: checkpoint(m.block, m.act(m.norm(x)), use_reentrant=True),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", FORWARDS)
def test_any_forward_keeps_its_meaning(name):
    plain = Written(FORWARDS[name]).double()
    assert_same(fuse(deepcopy(plain)), plain, torch.randn(4, 2, 6, 6, dtype=torch.float64))


@pytest.mark.parametrize(
    "name",
    [
        "functions",
        "used twice",
        "flat view",
        "custom function",
        "checkpoint",
        "two readers",
        "shortcut with a norm",
        "wide pool",
        "3D",
    ],
)
def test_and_so_in_triton(name, interpreter, triton_device):
    plain, x = Written(FORWARDS[name]).to(triton_device), torch.randn(4, 2, 6, 6, device=triton_device)
    torch.testing.assert_close(results(fuse(deepcopy(plain)), x), results(plain, x), rtol=1e-4, atol=1e-4)
    assert interpreter is None or interpreter.launches
    with torch.no_grad():
        torch.testing.assert_close(fold(plain)(x), plain.eval()(x), rtol=1e-4, atol=1e-4)


def test_a_shortcut_that_changes_before_the_sum_is_used_is_refused():
    model = fuse(Written(lambda m, x: m.act((m.norm(x) + (y := x.sin()), y.add_(1))[0])))
    with pytest.raises(RuntimeError, match="in place"):
        model(torch.randn(2, 2, 4, 4))


def test_frames_that_need_a_gradient_get_it():
    plain, x = Written(FORWARDS["modules"]).double(), torch.randn(4, 2, 6, 6).double().requires_grad_()
    torch.testing.assert_close(
        *(torch.autograd.grad(m(x).sin().sum(), x) for m in (fuse(deepcopy(plain)), plain))
    )


def test_what_a_forward_returns_is_an_ordinary_tensor():
    model = fuse(Written(lambda m, x: {"maps": [m.act(m.norm(x))]}))
    assert type(model(torch.randn(2, 2, 4, 4))["maps"][0]) is torch.Tensor


def test_an_input_that_changes_before_its_layer_has_run_is_refused():
    model = fuse(Written(lambda m, x: (m.norm(x := x + 0), x.add_(1))[0])).eval()
    with torch.no_grad(), pytest.raises(RuntimeError, match="in place"):
        model(torch.randn(2, 2, 4, 4))


@pytest.fixture(scope="module")
def timm():
    if not find_spec("timm"):
        pytest.skip("timm is not installed")
    with pytest.MonkeyPatch.context() as patch:
        if not find_spec("torchvision"):  # timm imports it for things that ResNet does not use
            for name in [".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets", ""]:
                patch.setitem(
                    sys.modules, f"torchvision{name}", MagicMock(FrozenBatchNorm2d=type("Unused", (), {}))
                )
        import timm

    return timm


@pytest.fixture(scope="module")
def resnet18(timm):
    torch.manual_seed(0)
    return timm.create_model("resnet18", num_classes=5, channels=(8, 8, 16, 16), zero_init_last=False)


def test_timm_s_resnet_is_fused_and_agrees(resnet18, interpreter, triton_device, capsys):
    x = torch.randn(4, 3, 40, 40, device=triton_device)
    plain = deepcopy(resnet18).to(triton_device)
    fused, exact = fuse(deepcopy(plain), verbose=True), results(deepcopy(plain).double(), x.double())
    assert capsys.readouterr().out.count("fused with a ReLU") == sum("running_mean" in x for x in exact)
    got, own = results(fused, x), results(plain, x)
    for name, truth in exact.items():
        error, plain_error = (relative_error(x[name].double(), truth.double()) for x in (got, own))
        assert error <= 2 * plain_error + 1e-5, name
    assert interpreter is None or len(interpreter.launches) > 36


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_timm_s_resnet_saves_at_most_70_percent_as_much_for_the_backward(timm, layout):
    pytest.importorskip("triton")

    def saved(transform):
        def build():
            model, images = transform(timm.create_model("resnet18")), torch.empty(32, 3, 224, 224)
            return lambda: model(images.contiguous(memory_format=layout))

        return launches.count(build).saved_bytes

    assert 0 < saved(fuse) <= 0.7 * saved(lambda model: model)


def test_explain_names_each_layer_s_fate_and_changes_nothing(resnet18):
    model = fuse(deepcopy(resnet18))
    report = explain(model, torch.randn(2, 3, 40, 40))
    assert "layer1.0.bn1: batch norm + ReLU + next convolution" in report
    assert "\nbn1: stem convolution + batch norm + ReLU + max pool" in report
    for name in ("bn2", "downsample.1"):
        assert f"layer2.0.{name}: batch norm + shortcut + ReLU" in report
    torch.testing.assert_close(model.state_dict(), resnet18.state_dict(), rtol=0, atol=0)
    assert "bn1: folded convolution + batch norm + ReLU" in explain(fold(model), torch.randn(2, 3, 40, 40))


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
