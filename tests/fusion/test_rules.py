"""A rule runs only for a block that it has been seen to equal."""

import random
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gait_kernels
from bench import launches
from gaitformer import TPA, Residual, build_model, explain, fold, fuse, register
from gaitformer.fusion import checking, transform
from gaitformer.models.backbones.gaitbase import Block
from gaitformer.models.complexity import count_macs
from gaitformer.models.layers import Bands
from gaitformer.models.temporal.tam import Stream
from tests.fusion.blocks import import_timm, narrow_resnet
from tests.fusion.test_fuse import assert_same, results
from tests.helpers import relative_error, tiny_config
from tests.variants import variant_config

MAPS = torch.randn(4, 4, 6, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
KEPT = []


class Written(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)

    def forward(self, x, shortcut=None):
        return F.relu(self.norm(self.conv(x)) + (x if shortcut is None else shortcut))


def ruled(rule):
    """A plain block of a class of its own, with that rule."""
    kind = type(f"Written{id(rule)}", (Written,), {})
    register("fusion", kind)(rule)
    return kind().double()


def test_a_block_without_a_rule_runs_as_written_and_explain_says_so():
    plain = Written().double()
    assert_same(model := fuse(deepcopy(plain)), plain, MAPS)
    assert "the module: runs as written, since Written has no rule" in explain(model, MAPS)


RIGHT = {
    "batch norm + shortcut + ReLU": lambda block: [Residual([block.conv, block.norm]), nn.ReLU()],
    "fused by its rule": lambda block, x: gait_kernels.norm_add_activate(
        block.conv(x), block.norm, x, slope=0
    ),
}
WRONG = {
    "their calls": lambda block: [Residual([block.conv, block.norm]), nn.LeakyReLU()],
    "the output": lambda block: [Residual([block.norm, block.conv]), nn.ReLU()],
    "the gradients": lambda block, x: F.relu(block.norm(block.conv(x)) + x.detach()),
    "the buffers": lambda block, x: (block.norm(x), F.relu(block.norm(block.conv(x)) + x))[1],
    "AttributeError": lambda block: [block.missing],
}


@pytest.mark.parametrize("fate", RIGHT)
def test_a_user_s_rule_runs(fate, triton_device, interpreter):
    plain, maps = ruled(RIGHT[fate]).to(triton_device, torch.float32), MAPS.to(triton_device, torch.float32)
    model = fuse(deepcopy(plain))
    torch.testing.assert_close(results(model, maps), results(plain, maps), rtol=1e-4, atol=1e-4)
    assert fate in explain(model, maps) and (interpreter is None or interpreter.launches)


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_rule_is_not_used(fault):
    plain = ruled(WRONG[fault])
    nn.init.zeros_(plain.norm.weight)  # as at the start of training, which must hide nothing
    with pytest.warns(UserWarning, match=f"runs unfused, since .*{fault}"):
        torch.testing.assert_close(results(model := fuse(deepcopy(plain)), MAPS), results(plain, MAPS))
    assert fault in explain(model, MAPS)


@pytest.mark.filterwarnings("ignore:.* runs unfused")
@pytest.mark.parametrize("fate", RIGHT)
def test_an_argument_that_the_rule_does_not_know_reaches_the_block(fate):
    model = fuse(deepcopy(plain := ruled(RIGHT[fate])))
    for args, kwargs in (((), {}), ((-MAPS,), {}), ((), {"shortcut": -MAPS})):
        torch.testing.assert_close(model(MAPS, *args, **kwargs), plain(MAPS, *args, **kwargs))


def _keeps(self, maps):
    self.kept = self.branch(maps)
    return F.relu(self.kept + self.shortcut(maps), inplace=True)


def _counts(self, maps):
    self.calls = getattr(self, "calls", 0) + 1
    return F.relu(self.branch(maps) + self.shortcut(maps), inplace=True)


def _seldom_skips(self, maps):
    return maps if random.random() < 1e-9 else F.relu(self.branch(maps) + self.shortcut(maps), inplace=True)


SOURCE_EDITS = {
    "their calls: ['clamp']": lambda self, x: F.relu(self.branch(x) + self.shortcut(x)).clamp(max=1e4),
    "their calls: ['dropout']": lambda self, x: F.dropout(F.relu(self.branch(x) + self.shortcut(x)), 0.1),
    "the attributes": _keeps,
    "the attributes that": _counts,
    "the random numbers": _seldom_skips,
    "the tensors that they keep": lambda self, x: F.relu(
        (s := self.branch(x), self.log(s))[0] + self.shortcut(x)
    ),
}


def edit_source(monkeypatch, method, edited):
    """As if the source file had said so, or a notebook had reloaded it."""
    monkeypatch.setitem(method.__globals__, "random", random)
    monkeypatch.setattr(method, "__code__", edited.__code__.replace(co_qualname=method.__qualname__))


@pytest.mark.parametrize("cause", SOURCE_EDITS)
def test_an_edit_to_a_block_s_source_is_noticed(monkeypatch, cause):
    model = fuse(nn.Sequential(Block(4, 4, 1)).double())
    model[0].log = KEPT.append
    assert "shortcut + ReLU" in explain(model, MAPS)
    edit_source(monkeypatch, Block.forward, SOURCE_EDITS[cause])
    with pytest.warns(UserWarning, match="Block runs unfused"):
        report = explain(model, MAPS)
    assert cause in report and "shortcut + ReLU" not in report


def _with_a_gain(self, tokens, frames, lengths):
    tokens = tokens + self.gain * self.attention(self.attention_norm(tokens), frames, lengths)
    return tokens + self.ffn(self.ffn_norm(tokens))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.filterwarnings("ignore:TPA runs unfused")
def test_a_new_setting_of_tpa_takes_effect_once_an_instance_sets_it(monkeypatch, compiled):
    edit_source(monkeypatch, Stream.forward, _with_a_gain)
    monkeypatch.setattr(Stream, "gain", 1, raising=False)
    plain, features = TPA(8, blocks=1).double(), torch.randn(1, 2, 5, 8).double()
    fused = fuse(deepcopy(plain))
    torch.compiler.reset()
    call = torch.compile(fused, backend="eager", fullgraph=True) if compiled else fused
    for gain, fate in ((None, "fused TPA"), (3, "differ in the output"), (1, "fused TPA")):
        for model in (plain, fused) if gain else ():
            model.blocks[0].seasonal_stream.gain = gain
        torch.testing.assert_close(call(features), plain(features))
        assert fate in explain(fused, features)


def test_a_replaced_method_in_tpa_is_called_once_a_call(monkeypatch):
    calls, original = [], Stream.forward
    monkeypatch.setattr(Stream, "forward", lambda *x: calls.append(1) or original(*x))
    with pytest.warns(UserWarning, match="TPA runs unfused, since blocks.0.full_stream was edited"):
        TPA(8, blocks=1, fused=True)(torch.randn(1, 2, 5, 8))
    assert len(calls) == 2


@pytest.mark.filterwarnings("ignore:Bands runs unfused")
def test_an_edit_to_the_pooling_s_source_takes_effect(monkeypatch):
    edit_source(monkeypatch, Bands.forward, lambda self, x: x.mean(dim=(3, 4))[:, None])
    plain = build_model(tiny_config()).double()
    assert_same(fuse(deepcopy(plain)), plain, torch.rand(2, 2, 64, 44).double())


@pytest.mark.parametrize("name", ["gaitbase", "deepgaitv2", "deepgaitv2-3d", "gaitset", "gaitpart", "gaitgl"])
@pytest.mark.filterwarnings("error")
def test_none_of_our_rules_is_refused(name):
    model = build_model(variant_config(name), fused=True)
    assert "left alone" not in explain(model, torch.rand(2, 3, 64, 44))


def test_patterns_are_matched_and_rules_checked_once(monkeypatch):
    model, frames, calls = build_model(tiny_config(), fused=True), torch.rand(2, 2, 64, 44), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for module, name in ((transform, "_new_plan"), (checking, "_check")):
        own = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x, own=own, name=name: calls.append(name) or own(*x))

    def step():
        calls.clear()
        model(frames).sum().backward()
        optimizer.step()
        return set(calls)

    assert [step(), step()] == [{"_new_plan", "_check"}, set()]
    model.backbone.stages[0][0][2].negative_slope = 0.2
    assert [step(), step()] == [{"_new_plan"}, set()]


def test_timm_s_resnet_is_fused_and_agrees(interpreter, triton_device, capsys):
    plain, x = narrow_resnet().to(triton_device), torch.randn(4, 3, 40, 40, device=triton_device)
    fused, exact = fuse(deepcopy(plain), verbose=True), results(deepcopy(plain).double(), x.double())
    assert capsys.readouterr().out.count("fused with a ReLU") == sum("running_mean" in x for x in exact)
    got, own = results(fused, x), results(plain, x)
    for name, truth in exact.items():
        error, plain_error = (relative_error(x[name].double(), truth.double()) for x in (got, own))
        assert error <= 2 * plain_error + 1e-5, name
    assert interpreter is None or len(interpreter.launches) > 36

    report, state = explain(fused, x), deepcopy(fused.state_dict())
    assert "layer1.0.bn1: batch norm + ReLU + next convolution" in report
    assert "\nbn1: stem convolution + batch norm + ReLU + max pool" in report
    assert all(f"layer2.0.{name}: batch norm + shortcut + ReLU" in report for name in ("bn2", "downsample.1"))
    assert "bn1: folded convolution + batch norm + ReLU" in explain(fold(fused), x)
    torch.testing.assert_close(fused.state_dict(), state, rtol=0, atol=0)


@pytest.mark.filterwarnings("error:.* runs unfused")
@pytest.mark.parametrize("name", ["resnet26", "seresnet18", "resnet26d", "resnetblur18", "checkpointed"])
def test_timm_s_other_resnets_agree(name):
    plain = narrow_resnet("resnet18" if name == "checkpointed" else name, drop_path_rate=0.2).double()
    plain.set_grad_checkpointing(name == "checkpointed")
    assert_same(model := fuse(deepcopy(plain)), plain, images := torch.randn(4, 3, 40, 40).double())
    assert "layer1.0.bn1: batch norm + ReLU" in explain(model.train(), images)


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_torchvision_s_resnets_agree(name):
    plain = getattr(pytest.importorskip("torchvision.models"), name)(num_classes=3).double()
    assert_same(model := fuse(deepcopy(plain)), plain, images := torch.randn(4, 3, 64, 64).double())
    assert "left alone" not in explain(model.train(), images)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_timm_s_resnet_saves_at_most_55_percent_as_much_for_the_backward(layout):
    pytest.importorskip("triton")
    timm = import_timm()

    def saved(transform):
        def build():
            model, images = transform(timm.create_model("resnet18")), torch.empty(32, 3, 224, 224)
            return lambda: model(images.contiguous(memory_format=layout))

        return launches.count(build).saved_bytes

    assert 0 < saved(fuse) <= 0.55 * saved(lambda model: model)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("preset", ["gaitbase-tpa-casiab-small", "demo"])
def test_rules_hold_when_their_first_call_is_under_the_flop_counter(preset):
    model, frames = build_model(preset, fused=True), torch.rand(2, 3, 64, 44)
    assert count_macs(lambda: model(frames).sum().backward()) > 0
    assert "unfused" not in explain(model, frames)
