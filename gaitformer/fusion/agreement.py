"""The checks that a fast way to compute something gives the plain way's result."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gait_kernels.batch_norm.reference import BatchNorm
from gait_kernels.maps import to_maps
from gaitformer.devices import autocast
from gaitformer.errors import Disagreement
from gaitformer.fusion import tpa
from gaitformer.fusion.chain import Chain, Norm
from gaitformer.fusion.report import chains_run
from gaitformer.models.model import GaitModel
from gaitformer.models.temporal.tpa import TPA

# The paths round at different places, so on a small tensor either may be the luckier one.
_ERROR_RATIO = 4
ERROR_FLOORS = {torch.float32: 1e-4, torch.float16: 2**-9, torch.bfloat16: 2**-6}
MAX_ERRORS = {"fp32": 1e-3, "fp16": 2**-7, "bf16": 2**-4}  # relative to the embeddings in fp32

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
def off_the_grid(maps: Tensor) -> BatchNorm:
    """A norm for `tied_maps` whose output is 0 at an input of 1/8, between two of their values."""
    norm = BatchNorm(maps.shape[1], device=maps.device)
    variance, mean = torch.var_mean(maps[:64].double(), dim=(0, 2, 3), correction=0)
    norm.weight.copy_(torch.linspace(0.5, 1.5, maps.shape[1]))[::3].neg_()
    norm.bias.copy_(norm.weight * (mean - 1 / 8) / (variance + norm.eps).sqrt())
    return norm


def check_paths_agree(model: GaitModel, frames: Tensor, frame_numbers: Tensor, dtype: torch.dtype) -> float:
    """Compare each fused operation of a training step with its reference, on this device and in `dtype`.

    Each is checked on its own, since the rounding of the others would hide an error. `model` is unchanged.
    """
    with autocast(frames.device, dtype):
        chains = [chain for chain in chains_run(model, frames, frame_numbers) if not chain.conv]
    names = {module: name for name, module in model.named_modules()}
    try:
        errors = [_check_chain(names[x.norm.module] if x.norm else "the pooling", x) for x in chains]
        return max([0.0, *errors, *_check_tpa(model, frames, frame_numbers, dtype)])
    except Disagreement as error:
        raise Disagreement(
            f"the fused path disagrees with the reference: {error}. Train without --fused"
        ) from None


def _check_chain(name: str, chain: Chain) -> float:
    if chain.slope is None and not chain.bands:  # a norm alone runs its reference
        return 0.0
    _, channels, height, width = chain.source.shape
    maps = tied_maps(2, channels, height, width, chain.source.device)
    norm = off_the_grid(maps)

    def probe(dtype: torch.dtype, fused: bool = False) -> Results:
        wide = torch.promote_types(dtype, torch.float32)
        source, own = maps.to(dtype, copy=True).requires_grad_(), deepcopy(norm).to(wide)
        conv = (
            None if chain.next_conv is None else chain.next_conv.detach().to(chain.dtype).to(wide, copy=True)
        )
        weights = [*own.parameters()] * bool(chain.norm) + ([] if conv is None else [conv.requires_grad_()])
        bands = chain.bands and (2, chain.bands[1])
        copy = replace(chain, source=source, norm=chain.norm and Norm(own), next_conv=conv, bands=bands)
        results = _output_and_gradients(name, copy.run() if fused else copy.apply(source), source, weights)
        return results | {f"{name}'s running statistics": torch.cat([*own.buffers()][:2])}

    dtype = chain.dtype
    return compare(probe(dtype, True), probe(dtype), probe(torch.float64), ERROR_FLOORS.get(dtype, 1e-9))


def _check_tpa(
    model: GaitModel, frames: Tensor, frame_numbers: Tensor, dtype: torch.dtype
) -> Iterable[float]:
    """On the features of a few clips."""
    if not isinstance(model.temporal, TPA) or tpa.obstacle(model.temporal):
        return
    copy = deepcopy(model, {id(model.head): nn.Identity()})
    with torch.no_grad(), torch.random.fork_rng(devices=[frames.device] * frames.is_cuda):
        features, numbers, _ = copy.encode(frames, frame_numbers)
    module: Any = copy.temporal.eval().requires_grad_()

    def probe(function: Callable[..., Tensor], features: Tensor, dtype: torch.dtype) -> Results:
        features = features.clone().requires_grad_()
        with autocast(features.device, dtype):
            output = function(features, numbers)
        return _output_and_gradients("TPA", output, features, list(module.parameters()))

    features, plain = features.to(dtype).float(), partial(tpa.FORWARD, module)
    got, baseline = probe(module, features, dtype), probe(plain, features, dtype)
    module.double()
    yield compare(got, baseline, probe(plain, features.double(), torch.float64), ERROR_FLOORS[dtype])


def _output_and_gradients(name: str, output: Tensor, inputs: Tensor, weights: list[Tensor]) -> Results:
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    d_inputs, *d_weights = torch.autograd.grad(output, [inputs, *weights], direction)
    results = {f"{name}'s output": output.detach(), f"the gradient of {name}'s input": d_inputs}
    if d_weights:
        results[f"the gradient of {name}'s weights"] = torch.cat([x.flatten() for x in d_weights])
    return results
