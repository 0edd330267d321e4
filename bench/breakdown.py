"""One training step, stage by stage. The host waits for the device after each."""

import statistics
import time
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.cases import CASES
from bench.measure import check_fused
from bench.networks import model_and_batch
from bench.work import EAGER, Contender, Setup
from gait_kernels.maps import to_maps
from gaitformer.devices import autocast
from gaitformer.models.backbone import as_maps
from gaitformer.training.losses import training_losses
from gaitformer.training.step import build_optimizer

CONVOLUTIONS = "Convolutions alone, both ways"


class _Step:
    def __init__(self, setup: Setup, contender: Contender) -> None:
        torch.manual_seed(0)
        self.setup, (self.model, self.batch) = setup, model_and_batch(setup, contender)
        self.optimizer = build_optimizer(self.model, setup.whole.optimizer)

    def stages(self) -> Iterator[str]:
        """Yields each stage's name once it has been launched."""
        model, batch, setup = self.model, self.batch, self.setup
        assert model.tpa is not None
        with autocast(setup.device, setup.dtype):
            features = model.backbone(batch.frames)
            yield "Backbone, forward"
            tokens = model.tpa(cut_features := _cut(features), batch.frame_numbers)
            yield "TPA, forward"
            embeddings = model.head(cut_tokens := _cut(tokens)).flatten(1, 2)
        training_losses(model, embeddings, batch.labels, setup.whole)["loss"].backward()
        yield "Head and losses, both ways"
        tokens.backward(cut_tokens.grad)
        yield "TPA, backward"
        features.backward(cut_features.grad)
        yield "Backbone, backward"
        self.optimizer.step()
        self.optimizer.zero_grad()
        yield "AdamW"

    def convolutions(self) -> Iterator[str]:
        """The part of the backbone that no fusion between them can shorten."""
        frames, dtype = as_maps(self.batch.frames.to(self.setup.dtype)), self.setup.dtype
        for index, layer in enumerate(self.model.backbone.layers()):
            _, height, width = self.model.config.map_shapes[index]
            shape = (len(frames), height, width, layer.conv.in_channels)
            maps = to_maps(self.setup.random(*shape)).requires_grad_() if index else frames
            yield ""
            out = F.conv2d(maps, layer.conv.weight.to(dtype), None, layer.conv.stride, layer.conv.padding)
            torch.autograd.grad(out, [layer.conv.weight, maps][: 2 if index else 1], out.detach())
            yield CONVOLUTIONS


def _cut(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


def _milliseconds(stages: Iterator[str], device: torch.device) -> dict[str, float]:
    synchronize = torch.get_device_module(device).synchronize
    times: dict[str, float] = {}
    synchronize(device)
    start = time.perf_counter()
    for name in stages:
        synchronize(device)
        times[name] = times.get(name, 0) + 1000 * (time.perf_counter() - start)
        start = time.perf_counter()
    times.pop("", None)  # making the inputs
    return times


def break_down(setup: Setup, repeats: int) -> dict[str, dict[str, float]]:
    """Each path's median milliseconds by stage. The convolutions are the same on both."""
    check_fused(CASES["training_step"], setup)
    steps = {name: _Step(setup, name) for name in EAGER}
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in steps}
    for _ in range(1 + repeats):
        convolutions = _milliseconds(steps["reference"].convolutions(), setup.device)
        for name, step in steps.items():
            samples[name].append(_milliseconds(step.stages(), setup.device) | convolutions)
    return {
        name: {stage: statistics.median(sample[stage] for sample in taken[1:]) for stage in taken[0]}
        for name, taken in samples.items()
    }
