"""Checks, on the device and in the precision that training will use, that the fused path is right."""

import torch
from torch import Tensor

from gaitformer.devices import autocast
from gaitformer.errors import TrainingError
from gaitformer.models.gaitformer import GaitFormer
from gaitformer.models.tpa import TPA

# The paths round at different places, so on a small tensor either may be the luckier one.
_ERROR_RATIO = 4
ERROR_FLOORS = {torch.float32: 1e-4, torch.float16: 2**-9, torch.bfloat16: 2**-6}


def compare(
    got: dict[str, Tensor], baseline: dict[str, Tensor], exact: dict[str, Tensor], floor: float
) -> float:
    """Return the largest relative error of `got` against `exact`, or raise if any is too large.

    `baseline` is the reference's result in the same precision as `got`, and sets how large that is.
    """
    largest = 0.0
    for name, truth in exact.items():
        size = max(truth.double().norm().item(), 1e-30)
        error, own = ((result[name].double() - truth).norm().item() / size for result in (got, baseline))
        if not error <= _ERROR_RATIO * own + floor:
            raise TrainingError(
                f"{name} is off by {error:.2g} of its norm, where the reference is off by {own:.2g}"
            )
        largest = max(largest, error)
    return largest


def check_paths_agree(model: GaitFormer, frames: Tensor, frame_numbers: Tensor, dtype: torch.dtype) -> float:
    """Compare TPA's output and gradients with the reference's, on the features of a few clips.

    The paths differ only in TPA, and the backbone's rounding would hide an error there.
    `model` is left as it was.
    """
    reference = GaitFormer(model.config).to(frames.device)
    reference.load_state_dict(model.state_dict())
    with torch.no_grad():
        features = reference.encode(frames).to(dtype).float()
    got = _probe(model.tpa, features, frame_numbers, dtype)
    baseline = _probe(reference.tpa, features, frame_numbers, dtype)
    exact = _probe(reference.tpa.double(), features.double(), frame_numbers, torch.float64)
    try:
        return compare(got, baseline, exact, ERROR_FLOORS[dtype])
    except TrainingError as error:
        raise TrainingError(
            f"the fused path disagrees with the reference: {error}. Train without --fused"
        ) from None


def _probe(tpa: TPA, features: Tensor, frame_numbers: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    features = features.clone().requires_grad_()
    with autocast(features.device, dtype):
        output = tpa(features, frame_numbers)
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    d_features, *d_weights = torch.autograd.grad(output, [features, *tpa.parameters()], direction)
    return {
        "TPA's output": output.detach(),
        "the features' gradient": d_features,
        "the weights' gradient": torch.cat([gradient.flatten() for gradient in d_weights]),
    }
