"""The optimisers and the stepped schedule of OpenGait's recipes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from gaitformer.config.limits import require
from gaitformer.errors import InputError
from gaitformer.registry import register


class _SGD(torch.optim.SGD):
    """SGD whose momentum starts at zero. PyTorch's fused one leaves it unset if the first step overflows."""

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if group["momentum"] and weight.grad is not None and not self.state[weight]:
                    self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return super().step(closure)


@register("optimizer", "sgd")
def sgd(
    params: list[nn.Parameter],
    lr: float,
    momentum: float = 0.9,
    weight_decay: float = 5e-4,
    nesterov: bool = False,
) -> torch.optim.SGD:
    """Stochastic gradient descent with momentum.

    Args:
        momentum: Momentum of SGD.
        weight_decay: Weight decay of every parameter, norms included.
        nesterov: Use Nesterov's momentum.
    """
    require(locals(), "optimizer.", "weight_decay", 0)
    require(locals(), "optimizer.", "momentum", 0, 1)
    return _SGD(
        params, lr, momentum, weight_decay=weight_decay, nesterov=nesterov and momentum > 0, fused=True
    )


@register("optimizer", "adam")
def adam(params: list[nn.Parameter], lr: float, weight_decay: float = 0.0) -> torch.optim.Adam:
    """Adam.

    Args:
        weight_decay: Weight decay of every parameter, added to its gradient.
    """
    require(locals(), "optimizer.", "weight_decay", 0)
    return torch.optim.Adam(params, lr, weight_decay=weight_decay, fused=True)


@register("schedule", "stepped")
def stepped(
    step: int, lr: float, milestones: Sequence[int] = (20_000, 40_000, 50_000), gamma: float = 0.1
) -> float:
    """The peak rate from the start, which falls after each milestone.

    Args:
        milestones: The steps after which the rate falls.
        gamma: What the rate is multiplied by after each.
    """
    require(locals(), "optimizer.", "gamma", 0, 1)
    if min(milestones, default=1) < 1:
        raise InputError(f"optimizer.milestones must each be at least 1, got {list(milestones)}")
    return lr * gamma ** sum(step > milestone for milestone in milestones)
