"""Optimisers, and schedules of the learning rate. The defaults are the paper's (section 4.2)."""

import math
from typing import Any

import torch
from torch import nn

from gaitformer.config.limits import require
from gaitformer.registry import register


@register("optimizer", "adamw")
def adamw(model: nn.Module, lr: float, weight_decay: float = 0.5) -> torch.optim.AdamW:
    """AdamW.

    Args:
        weight_decay: Weight decay of matrices and convolutions. Biases, norms and tokens have none.
    """
    require(locals(), "optimizer.", "weight_decay", 0)
    decayed, others = [], []
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and not name.endswith("_token"):
            decayed.append(parameter)
        else:
            others.append(parameter)
    groups: list[dict[str, Any]] = [{"params": decayed}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=lr, weight_decay=weight_decay, fused=True)


@register("schedule", "cosine")
def cosine(step: int, steps: int, lr: float, final_lr: float = 1e-6, warmup: float = 0.02) -> float:
    """A linear warm-up to the peak rate, then half a cosine down.

    Args:
        final_lr: Learning rate at the last step.
        warmup: Share of the steps spent warming up.
    """
    require(locals(), "optimizer.", "final_lr", 0, lr)
    require(locals(), "optimizer.", "warmup", 0, 1)
    rising = max(1, round(warmup * steps))
    if step <= rising:
        return lr * step / rising
    remaining = (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2
    return final_lr + (lr - final_lr) * remaining
