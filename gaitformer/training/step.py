"""One training step, with the paper's optimiser recipe (section 4.2)."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gait_kernels import uses_triton
from gaitformer import distributed
from gaitformer.config.schema import Config, OptimizerConfig
from gaitformer.devices import autocast
from gaitformer.models.base import GaitModel
from gaitformer.training import parallel
from gaitformer.training.losses import training_losses


class Batch(NamedTuple):
    """This process's clips, and the labels of every process's."""

    frames: Tensor  # [N, T, 64, 44] in 0..1
    frame_numbers: Tensor
    labels: Tensor


def learning_rate(step: int, steps: int, config: OptimizerConfig) -> float:
    """For step 1..steps: a linear warm-up to `lr`, then half a cosine down to `final_lr`."""
    warmup = max(1, round(config.warmup * steps))
    if step <= warmup:
        return config.lr * step / warmup
    remaining = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    return config.final_lr + (config.lr - config.final_lr) * remaining


def build_optimizer(model: nn.Module, config: OptimizerConfig) -> torch.optim.AdamW:
    """AdamW that decays matrices and convolutions, but no bias, norm or token."""
    decayed, others = [], []
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and not name.endswith("_token"):
            decayed.append(parameter)
        else:
            others.append(parameter)
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=config.lr, weight_decay=config.weight_decay, fused=True)


class Stepper:
    """Owns the optimiser and the loss scale. `dtype` is what the network computes in; losses are fp32."""

    def __init__(self, model: GaitModel, config: Config, dtype: torch.dtype, compiled: bool = False) -> None:
        self.model, self.config, self.dtype = model, config, dtype
        self.device = model.device
        alone = distributed.size() == 1
        if not alone:
            parallel.synchronize_norms(model)
        self.network: Any = model
        if compiled:  # outside the kernels, synchronising a norm breaks the graph
            whole = alone or (model.fused and uses_triton(self.device))
            self.network = torch.compile(model, fullgraph=whole, dynamic=False)
        if not alone:
            self.network = parallel.average_gradients(self.network)
        self.optimizer = build_optimizer(model, config.optimizer)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)

    def losses(self, frames: Tensor, frame_numbers: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return self._score(self._embed(frames, frame_numbers), labels)

    def gradients(self, batch: Batch) -> dict[str, Tensor]:
        """Leave the batch's gradients in the parameters, and return its losses."""
        # Every process needs the same number of chunks, since their norms run together.
        most, fewest = -(-len(batch.labels) // distributed.size()), len(batch.labels) // distributed.size()
        chunks = min(fewest, -(-most // (self.config.micro_batch or most)))
        if chunks > 1:
            return self._in_chunks(batch, chunks)
        losses = self.losses(*batch)
        self.scaler.scale(losses["loss"]).backward()
        return losses

    def update(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def settle(self, batch: Batch) -> None:
        """A step that changes nothing, after which DDP fixes the order in which it adds up gradients.

        With three processes or more that order shows in the rounding, and a resumed run would differ.
        """
        with _restoring(self.model):
            self.gradients(batch)
        self.optimizer.zero_grad()

    def _embed(self, frames: Tensor, frame_numbers: Tensor) -> Tensor:
        with autocast(self.device, self.dtype):
            return self.network(frames, frame_numbers)

    def _score(self, own: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return training_losses(self.model, parallel.whole_batch(own, len(labels)), labels, self.config)

    def _in_chunks(self, batch: Batch, count: int) -> dict[str, Tensor]:
        """Embed without gradients, take the losses over the whole batch, and replay each chunk."""
        # A chunk takes every count-th clip. Neighbours are one person, whom its statistics would betray.
        chunks = [(batch.frames[index::count], batch.frame_numbers[index::count]) for index in range(count)]
        with torch.no_grad(), _restoring(self.model):
            parts = [self._embed(*chunk) for chunk in chunks]
        own = parts[0].new_empty(len(batch.frames), *parts[0].shape[1:])
        for index, part in enumerate(parts):
            own[index::count] = part

        losses = self._score(own.requires_grad_(), batch.labels)
        head = self.model.head.loss_parameters()
        d_own, *d_head = torch.autograd.grad(self.scaler.scale(losses["loss"]), [own, *head])
        with getattr(self.network, "no_sync", nullcontext)():
            for index in range(1, count):
                self._embed(*chunks[index]).backward(d_own[index::count])
        # DDP averages during the last backward, and waits for every parameter's gradient.
        torch.autograd.backward([self._embed(*chunks[0]), *head], [d_own[::count], *d_head])
        return losses


@contextmanager
def _restoring(module: nn.Module) -> Iterator[None]:
    """Undo what happens to the running statistics meanwhile."""
    before = [buffer.clone() for buffer in module.buffers()]
    yield
    for buffer, value in zip(module.buffers(), before, strict=True):
        buffer.copy_(value)
