"""Optimisers, and schedules of the learning rate. The defaults are the paper's (section 4.2)."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw as adamw_step

from gaitformer.config.limits import require
from gaitformer.models.temporal.positions import AFPE
from gaitformer.registry import register

_MOMENTUM = 0.95  # of Muon, with Nesterov's look-ahead
_NEWTON_SCHULZ, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5  # the polynomial of Muon's authors
_MOST_INPUT_CHANNELS = 4  # a layer with so few reads frames, and not features


@register("optimizer", "adamw")
def adamw(model: nn.Module, lr: float, weight_decay: float = 0.5) -> torch.optim.AdamW:
    """AdamW.

    Args:
        weight_decay: Weight decay of matrices and convolutions. Biases, norms and tokens have none.
    """
    require(locals(), "optimizer.", "weight_decay", 0)
    return torch.optim.AdamW(_decay_groups(model), lr=lr, weight_decay=weight_decay, fused=True)


def _decay_groups(model: nn.Module, without: Collection[Tensor] = frozenset()) -> list[dict[str, Any]]:
    decayed, others = list[Tensor](), list[Tensor]()
    for name, parameter in model.named_parameters():
        if parameter not in without:
            (decayed if parameter.ndim > 1 and not name.endswith("_token") else others).append(parameter)
    return [{"params": decayed}, {"params": others, "weight_decay": 0.0}]


@register("optimizer", "muon")
class Muon(torch.optim.Optimizer):
    """Muon for the hidden matrices and convolutions, and AdamW for all other weights.

    Muon (Jordan et al., 2024) steps along the momentum with its singular values set to about 1, so that weak
    directions learn as fast as strong ones. `torch.optim.Muon` takes no convolutions, and always computes in
    bf16, which is slow on many processors. This one computes in bf16 only if the network does.

    Args:
        weight_decay: Weight decay of matrices and convolutions. Biases, norms and tokens have none.
        muon_factor: Muon's learning rate, as a multiple of optimizer.lr.
    """

    _step_supports_amp_scaling = True  # so in fp16, GradScaler reads nothing on the host

    def __init__(
        self,
        model: nn.Module,
        lr: float,
        dtype: torch.dtype = torch.float32,
        weight_decay: float = 0.3,
        muon_factor: float = 2.0,
    ) -> None:
        require(locals(), "optimizer.", "weight_decay muon_factor", 0)
        hidden = hidden_weights(model)
        groups = [
            *_decay_groups(model, set(hidden)),
            {"params": hidden, "lr": muon_factor * lr, "muon": True},
        ]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "muon": False, "fused": True})
        self.dtype = dtype if dtype == torch.bfloat16 else torch.promote_types(dtype, torch.float32)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update the weights. In fp16, GradScaler sets `grad_scale`, and `found_inf` to skip a step."""
        scaling = {name: getattr(self, name, None) for name in ("grad_scale", "found_inf")}
        for group in self.param_groups:
            if weights := [x for x in group["params"] if x.grad is not None]:
                update = self._muon if group["muon"] else self._adamw
                update(weights, group["lr"], group["weight_decay"], **scaling)

    def _muon(self, weights: list[Any], lr: Any, decay: float, grad_scale: Any, found_inf: Any) -> None:
        gradients, momenta = [x.grad for x in weights], self._states(weights, "momentum")
        kept: Any = _MOMENTUM
        if grad_scale is not None:
            torch._foreach_div_(gradients, grad_scale)
        if found_inf is not None:
            skipped = found_inf > 0
            gradients = [x.masked_fill(skipped, 0) for x in gradients]
            lr, kept = torch.where(skipped, 0, lr), torch.where(skipped, 1, _MOMENTUM)
        torch._foreach_mul_(momenta, kept)
        torch._foreach_add_(momenta, gradients)
        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = {}
        for pair in zip(weights, torch._foreach_add(gradients, momenta, alpha=_MOMENTUM), strict=True):
            by_shape.setdefault(pair[0].shape, []).append(pair)
        for shape, pairs in by_shape.items():  # matrices of one shape share their products
            own, directions = map(list, zip(*pairs, strict=True))
            updates = orthogonalise(torch.stack(directions).flatten(2), self.dtype)
            updates = updates * (lr * max(1, shape[0] / shape[1:].numel()) ** 0.5)
            torch._foreach_mul_(own, 1 - lr * decay)
            torch._foreach_sub_(own, updates.reshape(-1, *shape).unbind())

    def _adamw(self, weights: list[Any], lr: float | Tensor, decay: float, **scaling: Any) -> None:
        moments = self._states(weights, "exp_avg"), self._states(weights, "exp_avg_sq")
        steps = self._states(weights, "step", lambda x: torch.zeros((), device=x.device))
        usual: Any = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
        usual |= {"fused": True, "lr": lr, "weight_decay": decay, **scaling}
        adamw_step(weights, [x.grad for x in weights], *moments, [], steps, **usual)

    def _states(self, weights: list[Tensor], key: str, first: Any = torch.zeros_like) -> list[Tensor]:
        for weight in weights:
            if key not in self.state[weight]:
                self.state[weight][key] = first(weight)
        return [self.state[weight][key] for weight in weights]


def hidden_weights(model: nn.Module) -> list[Tensor]:
    """The weights of linear layers and convolutions, but for the head's and those that read raw input."""
    outer = [x for x in model.modules() if isinstance(x, AFPE) or x is getattr(model, "head", None)]
    kinds, left_out = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d, {*nn.ModuleList(outer).parameters()}
    layers = {x.weight for x in model.modules() if isinstance(x, kinds)} - left_out
    return [x for x in model.parameters() if x in layers and x.shape[1] > _MOST_INPUT_CHANNELS]


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Move the singular values of matrices [B, rows, columns] to 0.7..1.2, computing in `dtype`."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)).to(dtype)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return (x.mT if tall else x).to(matrices.dtype)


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
