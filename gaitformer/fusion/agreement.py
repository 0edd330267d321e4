"""The checks that a fast way to compute something gives the plain way's result."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

import gait_kernels
from gait_kernels import Conv, Fork
from gait_kernels.arcface.reference import arcface_loss
from gait_kernels.backbone.batch_norm.reference import BatchNorm
from gait_kernels.backbone.horizontal_pool.reference import pool_bands
from gait_kernels.backbone.maps import to_maps, to_pixels
from gait_kernels.backbone.norm_activation.reference import norm_activate_both
from gait_kernels.backbone.norm_add.reference import norm_add_activate, norm_add_fork
from gait_kernels.backbone.stem.reference import stem_activate
from gait_kernels.backbone.time_pool.reference import norm_add_peak
from gait_kernels.backend import WITHOUT_WGMMA, compute_capability
from gaitformer.errors import Disagreement
from gaitformer.fusion.checking import find_rule, refusal
from gaitformer.fusion.operation import Norm, Operation
from gaitformer.fusion.report import operations_run
from gaitformer.models.model import GaitModel
from gaitformer.models.temporal.tpa import TPA
from gaitformer.runtime.devices import autocast

# The paths round at different places, so on a small tensor either may be the luckier one.
_ERROR_RATIO = 4
ERROR_FLOORS = {torch.float32: 1e-4, torch.float16: 2**-9, torch.bfloat16: 2**-6}
MAX_ERRORS = {"fp32": 1e-3, "fp16": 2**-7, "bf16": 2**-4, "int8": 2**-5}  # of the embeddings in fp32

_REFERENCES = SimpleNamespace(
    stem_activate=stem_activate,
    norm_activate_both=norm_activate_both,
    norm_add_activate=norm_add_activate,
    norm_add_fork=norm_add_fork,
    norm_add_peak=norm_add_peak,
    pool_bands=pool_bands,
)

Results = dict[str, Tensor]


def relative_error(got: Tensor, expected: Tensor) -> float:
    return (got.double() - expected).norm().item() / max(expected.double().norm().item(), 1e-30)


def check_close(what: str, got: Tensor, expected: Tensor, limit: float, advice: str = "") -> float:
    """The error of `got` relative to the norm of `expected`. Raises if that is over `limit`, or is NaN."""
    if not (error := relative_error(got, expected)) <= limit:
        problem = (
            f"off by {error:.2g}, where {limit:.2g} is allowed" if got.isfinite().all() else "not finite"
        )
        raise Disagreement(f"{what} is {problem}{advice and '. '}{advice}")
    return error


def compare(got: Results, baseline: Results, exact: Results, floor: float) -> float:
    """The largest relative error of `got` against `exact`. Raises if any is too large.

    `baseline` is the reference's result in the same precision as `got`, and sets how large that is.
    """
    limits = {name: _ERROR_RATIO * relative_error(baseline[name], x) + floor for name, x in exact.items()}
    return max(check_close(name, got[name], exact[name], limit) for name, limit in limits.items())


def tied_maps(frames: int, channels: int, height: int, width: int, device: torch.device) -> Tensor:
    """Channels-last maps of the values -2, -1.75, ..., 2, which are exact in every precision.

    They tie as silhouettes do. Rounding can neither make nor break a tie, nor, after `off_the_grid`, move a
    value across LeakyReLU's kink. Either would change a gradient by far more than rounding does.
    """
    generator = torch.Generator(device).manual_seed(0)
    steps = torch.randint(
        -8, 9, (frames, height, width, channels), generator=generator, device=device, dtype=torch.int8
    )
    return to_maps(steps / 4)


@torch.no_grad()
def off_the_grid(maps: Tensor, zero_at: float = 1 / 8) -> BatchNorm:
    """Return a norm under which no value of `tied_maps` is 0, unless `zero_at` is one of those values."""
    norm = BatchNorm(maps.shape[1], device=maps.device)
    variance, mean = torch.var_mean(maps[:64].double().transpose(0, 1).flatten(1), dim=1, correction=0)
    scale = torch.tensor([-1, 1, 3], device=maps.device).repeat(len(mean))[: len(mean)]
    norm.weight.copy_(scale * (variance + norm.eps).sqrt())
    norm.bias.copy_(scale * (mean - zero_at))
    return norm


def check_paths_agree(
    model: GaitModel, frames: Tensor, frame_numbers: Tensor, dtype: torch.dtype, arcface: bool = False
) -> float:
    """Compare each fused operation of a training step with its reference, on this device and in `dtype`.

    Each is checked on its own, since the rounding of the others would hide an error. `model` is unchanged.
    With `arcface`, that loss is checked too.
    """
    with autocast(frames.device, dtype):
        operations = [x for x in operations_run(model, frames, frame_numbers) if not x.folded]
    names = {module: name for name, module in model.named_modules()}
    try:
        errors = [_check_operation(names[x.norm.module] if x.norm else "the pooling", x) for x in operations]
        if arcface and (classifier := getattr(model.head, "classifier", None)) is not None:
            errors.append(_check_arcface(classifier, dtype))
        return max([0.0, *errors, *_check_tpa(model, frames, frame_numbers, dtype)])
    except Disagreement as error:
        advice = "Train without --fused"
        if compute_capability(frames.device) == 90 and not os.environ.get(WITHOUT_WGMMA):
            advice = f"Triton may have miscompiled wgmma: set {WITHOUT_WGMMA}=1, or train without --fused"
        raise Disagreement(f"the fused path disagrees with the reference: {error}. {advice}") from None


def _tied_like(operation: Operation, zero_at: float, shift: int = 0, still: bool = False) -> Operation:
    """The same operation on two items of `tied_maps`, with weights that keep every value on their grid.

    Before a maximum over time, the shortcut is `still`: the same in both items. Otherwise sums of different
    values would tie, and rounding would decide between them.
    """
    (_, channels, *size), device = operation.maps.shape, operation.maps.device
    rows = tied_maps(2, channels, math.prod(size[:-1]), size[-1], device).roll(shift, dims=3)
    rows = rows[[0, 0]] if still else rows
    maps, stem = to_maps(to_pixels(rows).contiguous().view(2, *size, channels)), operation.stem
    if stem:
        weight = tied_maps(1, 1, 1, stem.weight.numel(), device).sign().view(stem.weight.shape) / 4
        maps, stem = (maps > 1).float(), stem._replace(weight=weight, bias=None)
    norm = operation.norm and Norm(off_the_grid(stem.apply(maps) if stem else maps, zero_at))
    shortcut = operation.shortcut and _tied_like(operation.shortcut, 0, 1, still=bool(operation.peak))
    return replace(operation, maps=maps, stem=stem, norm=norm, shortcut=shortcut)


def _check_operation(name: str, operation: Operation) -> float:
    if operation.description == "batch norm":  # PyTorch runs that
        return 0.0
    bands, peak, own_dtype = operation.bands, operation.peak, operation.maps.dtype
    tied = replace(_tied_like(operation, 1 / 8), bands=bands and (2, bands[1]), peak=peak and 2)

    def probe(dtype: torch.dtype, operations: Any) -> Results:
        wide, leaves = torch.promote_types(dtype, torch.float32), defaultdict[str, list[Tensor]](list)

        def leaf(role: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
            leaves[role].append(tensor.detach().to(own_dtype).to(dtype, copy=True).requires_grad_())
            return leaves[role][-1]

        def fresh_conv(role: str, conv: Any) -> Any:
            if not isinstance(conv, Conv):
                return conv
            return conv._replace(weight=leaf(role, conv.weight, wide), bias=None)

        def fresh(role: str, part: Operation) -> Operation:
            copy = replace(part, next_conv=fresh_conv("next convolution", part.next_conv))
            copy.maps = part.maps.to(dtype) if part.stem else leaf(role, part.maps, dtype)
            copy.stem = fresh_conv("weights", part.stem)  # with the norm's, which may cancel its gradient
            copy.shortcut = part.shortcut and fresh("shortcut", part.shortcut)
            if part.norm:
                copy.norm = Norm(deepcopy(part.norm.module).to(wide))
                leaves["weights"] += [copy.norm.weight, copy.norm.bias]
            return copy

        copy = fresh("input", tied)
        outputs = copy.run(operations=operations)
        output = torch.cat(outputs) if isinstance(copy.next_conv, Fork) else outputs[1]
        results = _output_and_gradients(name, output, leaves)
        if norm := copy.norm:
            results[f"{name}'s running statistics"] = torch.cat([norm.running_mean, norm.running_var])
        return results

    got, baseline = probe(own_dtype, gait_kernels), probe(own_dtype, _REFERENCES)
    return compare(got, baseline, probe(torch.float64, _REFERENCES), ERROR_FLOORS.get(own_dtype, 1e-9))


def _check_arcface(classifier: Tensor, dtype: torch.dtype) -> float:
    """Compare the fused ArcFace with the plain one, on one body part's classes."""
    classes, device = classifier[:1].detach(), classifier.device
    labels = torch.arange(8, device=device) * 37 % classes.shape[1]
    features = classes[0, labels, None] + classes[0, labels - 1, None].flip(2)

    def probe(loss: Callable[..., Tensor], dtype: torch.dtype) -> Results:
        inputs, weights = (x.to(dtype, copy=True).requires_grad_() for x in (features, classes))
        return _output_and_gradients(
            "ArcFace", loss(inputs, weights, labels, 2.0, 0.3, 0.1), {"input": [inputs], "weights": [weights]}
        )

    got = probe(partial(gait_kernels.arcface_loss, half=dtype.itemsize == 2), classes.dtype)
    return compare(
        got, probe(arcface_loss, classes.dtype), probe(arcface_loss, torch.float64), ERROR_FLOORS[dtype]
    )


def _check_tpa(
    model: GaitModel, frames: Tensor, frame_numbers: Tensor, dtype: torch.dtype
) -> Iterable[float]:
    """Compare the fused TPA with the plain one, on the features of a few clips."""
    if not isinstance(model.temporal, TPA) or not find_rule(model.temporal)[0] or refusal(model.temporal):
        return
    copy = deepcopy(model, {id(model.head): nn.Identity()})
    with torch.no_grad(), torch.random.fork_rng(devices=[frames.device] if frames.is_cuda else []):
        features, numbers, _ = copy.encode(frames, frame_numbers)
    module: Any = copy.temporal.eval().requires_grad_()

    def probe(function: Callable[..., Tensor], features: Tensor, dtype: torch.dtype) -> Results:
        features = features.clone().requires_grad_()
        with autocast(features.device, dtype):
            output = function(features, numbers)
        return _output_and_gradients("TPA", output, {"input": [features], "weights": [*module.parameters()]})

    features, plain = features.to(dtype).float(), partial(type(module).forward, module)
    got, baseline = probe(module, features, dtype), probe(plain, features, dtype)
    module.double()
    yield compare(got, baseline, probe(plain, features.double(), torch.float64), ERROR_FLOORS[dtype])


def _output_and_gradients(name: str, output: Tensor, leaves: dict[str, list[Tensor]]) -> Results:
    """The output, and for each named group of `leaves` their gradients as one vector."""
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    gradients = iter(torch.autograd.grad(output, [x for group in leaves.values() for x in group], direction))
    results = {f"{name}'s output": output.detach()}
    for role, group in leaves.items():
        results[f"the gradient of {name}'s {role}"] = torch.cat([next(gradients).flatten() for _ in group])
    return results
