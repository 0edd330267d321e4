"""One training step: forward, losses, backward and the optimiser's update."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gait_kernels import uses_triton
from gaitformer.config.schema import Config, OptimizerConfig
from gaitformer.fusion.layers import is_fused, restoring
from gaitformer.models.model import GaitModel
from gaitformer.runtime import distributed
from gaitformer.runtime.devices import autocast
from gaitformer.runtime.profiling import stage
from gaitformer.training import parallel
from gaitformer.training.losses import ArcFace, Objective


class Batch(NamedTuple):
    """This process's clips, and the labels of every process's."""

    frames: Tensor  # [N, T, 64, 44] in 0..1
    frame_numbers: Tensor
    labels: Tensor


def learning_rate(step: int, config: Config) -> float:
    """Return the schedule's rate at `step`, which counts from 1."""
    return config.optimizer.parts["schedule"].build(step=step, steps=config.steps, lr=config.optimizer.lr)()


def build_optimizer(
    model: nn.Module, config: OptimizerConfig, dtype: torch.dtype = torch.float32
) -> torch.optim.Optimizer:
    return config.parts["algorithm"].build(
        model=model, params=list(model.parameters()), lr=config.lr, dtype=dtype
    )


class Stepper:
    """Owns the optimiser and the loss scale. `dtype` is what the network computes in; losses are fp32."""

    def __init__(self, model: GaitModel, config: Config, dtype: torch.dtype, compiled: bool = False) -> None:
        self.model, self.config, self.dtype = model, config, dtype
        self.device = model.device
        alone = distributed.size() == 1
        if not alone:
            parallel.synchronize_norms(model)
        self.objective = Objective(config.loss, model).to(next(model.parameters()))
        for term in self.objective.modules():
            if isinstance(term, ArcFace) and is_fused(model):
                term.fuse(dtype)
        self.network: Any = model
        if compiled:  # outside the kernels, synchronising a norm breaks the graph
            whole = alone or (is_fused(model) and uses_triton(self.device))
            self.network = torch.compile(model, fullgraph=whole, dynamic=False)
        if not alone:
            if not self.objective.classifies:  # DDP would wait for their gradients
                for parameter in model.loss_parameters():
                    parameter.requires_grad_(False)
            self.network = parallel.average_gradients(self.network)
        self.optimizer = build_optimizer(model, config.optimizer, dtype)
        if learned := list(self.objective.parameters()):  # every process gets their whole gradient
            self.optimizer.add_param_group({"params": learned})
        peak = config.optimizer.lr  # a group with a rate of its own keeps its ratio to this
        self._rate_factors = [
            float(group["lr"]) / peak if peak else 1.0 for group in self.optimizer.param_groups
        ]
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)

    def losses(self, frames: Tensor, frame_numbers: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return self._score(self._embed(frames, frame_numbers), labels)

    def step(self, batch: Batch, lr: float | None) -> dict[str, Tensor]:
        """Update the weights, and return the batch's losses. If `lr` is None, the rate stays as it is."""
        losses = {name: loss.detach() for name, loss in self.gradients(batch).items()}
        self.update(lr)
        return losses

    def chunk_count(self, clips: int) -> int:
        """Return the number of micro-batches. All processes take as many, since their norms run together."""
        most, fewest = -(-clips // distributed.size()), clips // distributed.size()
        return min(fewest, -(-most // (self.config.micro_batch or most)))

    def gradients(self, batch: Batch) -> dict[str, Tensor]:
        """Leave the batch's gradients in the parameters, and return its losses."""
        if (chunks := self.chunk_count(len(batch.labels))) > 1:
            return self._in_chunks(batch, chunks)
        losses = self.losses(*batch)
        with stage("backward"):
            self.scaler.scale(losses["loss"]).backward()
        return losses

    def set_rate(self, lr: float) -> None:
        for group, factor in zip(self.optimizer.param_groups, self._rate_factors, strict=True):
            if isinstance(group["lr"], Tensor):  # a CUDA graph reads it from there
                group["lr"].fill_(lr * factor)
            else:
                group["lr"] = lr * factor

    def update(self, lr: float | None) -> None:
        if lr is not None:
            self.set_rate(lr)
        with stage("update"):
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()

    def discard_gradients(self) -> None:
        """Forget a step that broke off."""
        self.optimizer.zero_grad()
        if self.scaler.is_enabled():
            self.scaler._per_optimizer_states.clear()

    def seed(self, *numbers: int) -> None:
        """Seed the model's random draws, such as dropout's, from the run's seed, the step and the process."""
        seed = hash((self.config.seed, distributed.rank(), *numbers))
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

    def settle(self, batch: Batch) -> None:
        """A step that changes nothing, after which DDP fixes the order in which it adds up gradients.

        With three processes or more that order shows in the rounding, and a resumed run would differ.
        """
        with restoring(self.model), restoring(self.objective):
            self.gradients(batch)
        self.optimizer.zero_grad()

    def _embed(self, frames: Tensor, frame_numbers: Tensor) -> Tensor:
        with autocast(self.device, self.dtype):
            return self.network(frames, frame_numbers)

    def _score(self, own: Tensor, labels: Tensor) -> dict[str, Tensor]:
        with stage("losses"):
            return self.objective(self.model, parallel.whole_batch(own, len(labels)), labels)

    def _in_chunks(self, batch: Batch, count: int) -> dict[str, Tensor]:
        """Embed without gradients, take the losses over the whole batch, and replay each chunk."""
        step_seed = torch.initial_seed()

        def embed(index: int) -> Tensor:
            """Embed every count-th clip. Neighbours are one person, so this mixes people in a chunk."""
            self.seed(step_seed, index)  # the replay must drop what the first pass dropped
            return self._embed(batch.frames[index::count], batch.frame_numbers[index::count])

        with torch.no_grad(), restoring(self.model):
            parts = [embed(index) for index in range(count)]
        own = parts[0].new_empty(len(batch.frames), *parts[0].shape[1:])
        for index, part in enumerate(parts):
            own[index::count] = part

        losses = self._score(own.requires_grad_(), batch.labels)
        weights = [
            x for x in (*self.model.loss_parameters(), *self.objective.parameters()) if x.requires_grad
        ]
        d_own, *d_weights = torch.autograd.grad(
            self.scaler.scale(losses["loss"]), [own, *weights], allow_unused=True
        )
        with getattr(self.network, "no_sync", nullcontext)():
            for index in range(1, count):
                embed(index).backward(d_own[index::count])
        # DDP averages during the last backward, and waits for every parameter's gradient.
        reached = [(x, d_x) for x, d_x in zip(weights, d_weights, strict=True) if d_x is not None]
        torch.autograd.backward(*zip((embed(0), d_own[::count]), *reached, strict=True))  # type: ignore[arg-type]
        return losses
