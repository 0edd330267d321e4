"""One training step, with the paper's optimiser recipe (section 4.2)."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gaitformer.configs.schema import Config, OptimizerConfig
from gaitformer.devices import autocast
from gaitformer.models.gaitformer import GaitFormer
from gaitformer.training.losses import training_losses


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

    def __init__(self, model: GaitFormer, config: Config, dtype: torch.dtype, compiled: bool = False) -> None:
        self.model, self.config, self.dtype = model, config, dtype
        self.device = model.head.projection.device
        self.network: Callable[..., Tensor] = (
            torch.compile(model, fullgraph=True, dynamic=False) if compiled else model
        )
        self.optimizer = build_optimizer(model, config.optimizer)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)

    def losses(self, frames: Tensor, frame_numbers: Tensor, labels: Tensor) -> dict[str, Tensor]:
        with autocast(self.device, self.dtype):
            embeddings = self.network(frames, frame_numbers)
        return training_losses(self.model, embeddings, labels, self.config.loss)

    def update(self, loss: Tensor, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
