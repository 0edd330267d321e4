"""Replayed steps train as ordinary ones do, and whatever a replay would miss rules the graph out."""

import gc
import itertools
import random
import weakref
from functools import partial

import pytest
import torch
from torch import nn

from gaitformer.config.model import ModelConfig
from gaitformer.config.schema import BatchConfig, Config, OptimizerConfig
from gaitformer.errors import CannotCapture
from gaitformer.fusion.transform import fuse
from gaitformer.models.model import GaitModel
from gaitformer.runtime.devices import pick_device, repeatable
from gaitformer.runtime.graphs import capture, record
from gaitformer.training.replay import Replayer
from gaitformer.training.step import Batch, Stepper
from tests.graphs import allow_graphs

PARTS = {
    "backbone": {"stages": [[4], [8]], "stem_stride": 2},
    "temporal": {"heads": 2, "blocks": 2, "ffn_width": 16},
    "head": {"embedding_dim": 8},
}
MODEL = ModelConfig(classes=4, bands=[2, 1], values=PARTS)


@pytest.fixture
def graphs(monkeypatch):
    with repeatable(True, pick_device(), fused=True):
        yield allow_graphs(monkeypatch)


def train(edit=None, traced=False, lengths=(3,) * 5, dtype=torch.float32, **settings):
    """The losses and the final state of a run whose batch and rate change at each step, and what it said."""
    torch.manual_seed(0), random.seed(0)
    device, said = pick_device(), []
    config = Config(model=MODEL, batch=BatchConfig(2, 2), **settings)
    stepper = Stepper(fuse(GaitModel(MODEL)).to(device), config, dtype)
    if edit:
        edit(stepper)
    replayer, losses = Replayer(stepper, said.append, traced), []
    for step, length in enumerate(lengths, start=1):
        stepper.seed(step)
        frames, numbers = torch.rand(4, length, 64, 44).round(), torch.randint(9, (4, length)).cumsum(1)
        batch = Batch(*(x.to(device) for x in (frames, numbers, torch.randperm(4)[[0, 0, 1, 1]])))
        losses.append(replayer.step(batch, 1e-3 * step))
    return (losses, stepper.model.state_dict(), stepper.optimizer.state_dict()["state"]), said, replayer


def assert_trains_as_ordinary_steps_do(**options):
    results = [train(traced=traced, **options) for traced in (True, False)]
    torch.testing.assert_close(results[1][0], results[0][0], rtol=0, atol=0)
    assert results[0][1] == ["Steps are not replayed as a CUDA graph, since they are profiled."]
    return results[1][1:]


def use_sgd(stepper, **options):
    groups = [{"params": group["params"]} for group in stepper.optimizer.param_groups]
    stepper.optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9, **options)


@pytest.mark.parametrize("edit", [None, lambda stepper: use_sgd(stepper, fused=True)], ids=["adamw", "sgd"])
def test_replays_follow_the_batch_and_the_rate(graphs, edit):
    said, replayer = assert_trains_as_ordinary_steps_do(edit=edit)
    assert said == ["Steps are replayed as a CUDA graph, which agrees with an ordinary step."]
    assert replayer.replays and len(graphs) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_replays_in_16_bits_with_dropout(graphs, dtype):
    if dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this card has no bf16")
    options = {
        "edit": lambda stepper: stepper.model.backbone.stages.append(nn.Dropout2d(0.2)),
        "dtype": dtype,
    }
    assert assert_trains_as_ordinary_steps_do(lengths=(3,) * 26, **options)[1].replays


def test_muon_is_replayed_in_fp16(graphs):
    def lower_the_scale(stepper):  # so that only the first step or two overflow
        stepper.scaler = torch.amp.GradScaler(stepper.device.type, init_scale=16)

    options = {"edit": lower_the_scale, "dtype": torch.float16, "optimizer": OptimizerConfig("muon")}
    assert assert_trains_as_ordinary_steps_do(lengths=(3,) * 7, **options)[1].replays


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "fault", [lambda x: x.sum().item(), lambda x: x.view(7, -1)], ids=["CUDA's", "Python's"]
)
def test_a_failed_recording_gives_its_memory_back(fault):
    def work():
        x = torch.rand(2**26, device="cuda")
        return fault(x) if torch.cuda.is_current_stream_capturing() else x

    def reserved():
        gc.collect(), torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    before = reserved()
    with pytest.raises(RuntimeError):
        record(work, pick_device())
    assert work().mean().item() == pytest.approx(0.5, abs=0.01)
    assert reserved() < before + 2**26
    assert record(partial(torch.ones, 3, device="cuda"), pick_device())


def test_no_earlier_autograd_graph_is_alive_when_a_step_is_recorded(graphs, monkeypatch):
    """Its nodes would belong to the default stream, and CUDA would refuse the recording."""
    alive, recording = [], capture

    def leave_garbage(stepper):
        cycle = [stepper.model.head.classifier.sum()]
        cycle.append(cycle)
        alive.append(weakref.ref(cycle[0]))

    monkeypatch.setattr(
        "gaitformer.runtime.graphs.capture", lambda *x: alive.append(alive[0]()) or recording(*x)
    )
    gc.disable()
    try:
        assert train(leave_garbage)[2].replays and alive[1] is None
    finally:
        gc.enable()


def test_a_private_name_that_pytorch_has_dropped_costs_only_the_graph(monkeypatch):
    monkeypatch.setattr("gaitformer.runtime.graphs.record", lambda *_: torch._C._no_such_function())
    with pytest.raises(CannotCapture, match="_no_such_function"):
        capture(lambda: None, torch.device("cpu"))


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.count = factor, 0
        self.register_buffer("level", torch.ones(()))

    def forward(self, x):
        return x * self.factor(self, x)


class Declared(Scaled):
    replayable = True


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = itertools.count()

    def forward(self, x):
        return x * (1 + (next(self.steps) > 3))


def add(layer):
    return lambda stepper: stepper.model.backbone.stages.append(layer().to(stepper.device))


def scaled(factor):
    return add(lambda: Declared(factor))


class Warmed(torch.optim.AdamW):
    @torch.no_grad()
    def step(self):
        super().step()


def own_forward():
    (layer := nn.ReLU()).forward = torch.tanh
    return layer


def test_a_part_that_declares_it_is_replayed_with_the_modules_inside_it(graphs):
    def declared():
        (outer := nn.Sequential(Scaled(lambda *_: 2))).replayable = True
        return outer

    assert assert_trains_as_ordinary_steps_do(edit=add(declared))[1].replays


OBSTACLES = {
    "hooks must run": lambda stepper: stepper.model.head.register_forward_hook(lambda *_: None),
    "hooks must run at": lambda stepper: stepper.model.head.classifier.register_hook(lambda _: None),
    "hooks must run at every": lambda stepper: stepper.optimizer.register_step_post_hook(lambda *_: None),
    "the optimiser has neither": use_sgd,
    "changes an attribute": scaled(lambda m, _: setattr(m, "count", m.count + 1) or 1 + (m.count > 4)),
    "changes an attribute of": scaled(lambda m, _: setattr(m, "level", m.level * 1.1) or m.level),
    "Annealed does not declare": add(Annealed),
    "Scaled does not declare": add(lambda: Scaled(lambda *_: random.random())),
    "Warmed does not declare": lambda stepper: setattr(stepper.optimizer, "__class__", Warmed),
    "ReLU does not declare": add(own_forward),
    "reads a tensor's values": scaled(lambda _, x: 1 / x.max().item()),
    "reads a tensor's values on": scaled(lambda _, x: x[x > 0].mean()),
    "copies a tensor": scaled(lambda _, x: torch.tensor([2.0], device=x.device)),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_what_a_replay_would_miss_is_named_and_steps_stay_ordinary(graphs, reason):
    said, replayer = assert_trains_as_ordinary_steps_do(edit=OBSTACLES[reason])
    assert len(said) == 1 and reason in said[0] and not replayer.replays and graphs == []


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"lengths": (3, 3, 3, 3, 4, 3)}, "shape changes"), ({"micro_batch": 2}, "micro-batches")],
)
def test_a_batch_that_varies_or_is_split_takes_ordinary_steps(graphs, options, reason):
    said, replayer = assert_trains_as_ordinary_steps_do(**options)
    assert reason in said[-1] and not replayer.replays


@pytest.mark.parametrize("frozen", ["rate", "batch"])
def test_a_graph_that_keeps_its_rate_or_its_batch_fails_the_check(graphs, monkeypatch, frozen):
    def faulty(replayer):
        stepper, batch = replayer.stepper, replayer._batch
        if frozen == "batch":
            return stepper.step(Batch(batch.frames, batch.frame_numbers, labels), None)
        return stepper.step(batch, 1e-3)

    labels = torch.tensor([0, 1, 2, 3], device=pick_device())
    monkeypatch.setattr(Replayer, "_recorded_step", faulty)
    said, replayer = assert_trains_as_ordinary_steps_do(edit=lambda stepper: use_sgd(stepper, fused=True))
    assert "a replay disagrees with an ordinary step" in said[0] and not replayer.replays


def test_a_recording_that_breaks_off_leaves_the_run_unharmed(graphs, monkeypatch):
    def break_off(work, _):
        with monkeypatch.context() as patch:
            patch.setattr(Stepper, "update", lambda *_: None)
            work()
        raise RuntimeError("CUDA out of memory.\nTry less.")

    monkeypatch.setattr("gaitformer.runtime.graphs.record", break_off)
    said, _ = assert_trains_as_ordinary_steps_do()
    assert said == [
        "Steps are not replayed as a CUDA graph, since recording it failed (CUDA out of memory.)."
    ]
