"""What is measured. Each case builds the same work, from the same inputs and weights, for any contender."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import gait_kernels
from gait_kernels.decomposition.reference import decompose
from gait_kernels.position_add.reference import add_position
from gaitformer.configs.files import load_config
from gaitformer.configs.schema import FRAME_HEIGHT, FRAME_WIDTH
from gaitformer.devices import autocast
from gaitformer.models.gaitformer import GaitFormer
from gaitformer.models.tpa import TPA
from gaitformer.training.step import Stepper

Contender = Literal["reference", "compiled", "fused"]
Results = dict[str, Tensor]

PAPER = load_config("oumvlp")
_STEPS = PAPER.batch.frames
_SEQUENCE_LENGTH = 90  # clips are sampled from sequences this long, so frame numbers skip


@dataclass(frozen=True)
class Setup:
    device: torch.device
    dtype: torch.dtype
    clips: int  # for the operations and TPA, which always have the paper's size
    model_clips: int  # for the whole model
    preset: str

    @property
    def weight_dtype(self) -> torch.dtype:
        """16 bits come from autocast, over fp32 weights."""
        return torch.promote_types(self.dtype, torch.float32)


@dataclass(frozen=True)
class Work:
    run: Callable[[], object]  # what is timed
    results: Callable[[], Results]  # what is compared; it changes no weight


@dataclass(frozen=True)
class Case:
    title: str
    build: Callable[[Setup, Contender], Work]
    whole_model: bool = False
    min_error_floor: float = 0.0  # for work that rounding moves more than its precision's floor allows


def _random(setup: Setup, *shape: int) -> Tensor:
    """Values that every precision holds exactly, so that all contenders start from the same ones."""
    return (torch.randint(-128, 129, shape, device=setup.device) / 64).to(setup.dtype)


def _features(setup: Setup, steps: int = _STEPS) -> Tensor:
    return _random(setup, setup.clips, PAPER.model.parts, steps, PAPER.model.channels).requires_grad_()


def _frame_numbers(setup: Setup, clips: int) -> Tensor:
    segment = _SEQUENCE_LENGTH // _STEPS
    return (segment * torch.arange(_STEPS) + torch.randint(segment, (clips, _STEPS))).to(setup.device)


def _choose(
    contender: Contender, reference: Callable[..., Any], fused: Callable[..., Any]
) -> Callable[..., Any]:
    if contender == "compiled":
        return torch.compile(reference, dynamic=False)
    return fused if contender == "fused" else reference


def _forward_backward(
    forward: Callable[[], Any], leaves: dict[str, list[Tensor]], grads: list[Tensor]
) -> Work:
    """Gradients are returned, not accumulated: storing one can cost a copy that the model never makes."""
    inputs = [leaf for group in leaves.values() for leaf in group]

    def run() -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        outputs = forward()
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return outputs, torch.autograd.grad(outputs, inputs, grads)

    def results() -> Results:
        outputs, gradients = run()
        remaining = iter(gradients)
        return {f"output {index}": output.detach() for index, output in enumerate(outputs)} | {
            f"the gradient of the {name}": _join(islice(remaining, len(group)))
            for name, group in leaves.items()
        }

    return Work(run, results)


def _join(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _position_add(setup: Setup, contender: Contender) -> Work:
    frames, table = (
        _features(setup),
        _random(setup, PAPER.model.period, PAPER.model.channels).requires_grad_(),
    )
    function = _choose(contender, add_position, gait_kernels.add_position)
    forward = partial(function, frames, table, _frame_numbers(setup, setup.clips))
    return _forward_backward(forward, {"frames": [frames], "table": [table]}, [_random(setup, *frames.shape)])


def _decomposition(setup: Setup, contender: Contender) -> Work:
    frames = _features(setup)
    function = _choose(contender, decompose, gait_kernels.decompose)
    forward = partial(function, frames, _frame_numbers(setup, setup.clips), PAPER.model.period)
    return _forward_backward(forward, {"frames": [frames]}, [_random(setup, *frames.shape) for _ in range(2)])


def _sdpa(frames: Tensor, queries: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(queries, frames, frames, scale=1.0)


def _cross_attention(setup: Setup, contender: Contender) -> Work:
    frames = _features(setup)
    queries = (_features(setup, PAPER.model.heads).detach() / 16).requires_grad_()
    forward = partial(_choose(contender, _sdpa, gait_kernels.cross_attend), frames, queries)
    return _forward_backward(
        forward, {"frames": [frames], "queries": [queries]}, [_random(setup, *queries.shape)]
    )


def _tpa(setup: Setup, contender: Contender) -> Work:
    tpa = TPA(PAPER.model.channels, fused=contender == "fused").to(setup.device, setup.weight_dtype)
    function = _choose(contender, tpa, tpa)
    features, numbers = _features(setup), _frame_numbers(setup, setup.clips)

    def forward() -> Tensor:
        with autocast(setup.device, setup.dtype):
            return function(features[:], numbers)  # a view: the MAC counter cannot follow a leaf

    leaves = {"features": [features], "weights": list[Tensor](tpa.parameters())}
    return _forward_backward(forward, leaves, [_features(setup, 1).detach().to(setup.weight_dtype)])


def _model_and_clips(setup: Setup, contender: Contender) -> tuple[GaitFormer, Tensor, Tensor]:
    model = GaitFormer(load_config(setup.preset).model, fused=contender == "fused").to(
        setup.device, setup.weight_dtype
    )
    if contender == "compiled":
        model.compile(dynamic=False)
    frames = torch.rand(setup.model_clips, _STEPS, FRAME_HEIGHT, FRAME_WIDTH, device=setup.device)
    return model, (frames < 0.3).to(setup.weight_dtype), _frame_numbers(setup, setup.model_clips)


def _training_step(setup: Setup, contender: Contender) -> Work:
    model, frames, numbers = _model_and_clips(setup, contender)
    per_subject = max(1, min(PAPER.batch.sequences, setup.model_clips // 2))
    labels = torch.arange(setup.model_clips, device=setup.device) // per_subject % model.config.classes
    stepper = Stepper(model, load_config(setup.preset), setup.dtype)

    def run() -> None:
        stepper.update(stepper.losses(frames, numbers, labels)["loss"], lr=1e-5)

    def results() -> Results:
        loss = stepper.losses(frames, numbers, labels)["loss"]
        gradients = _join(torch.autograd.grad(loss, list(model.parameters())))
        return {"the loss": loss.detach(), "the gradient of the weights": gradients}

    return Work(run, results)


def _embedding(setup: Setup, contender: Contender) -> Work:
    model, frames, numbers = _model_and_clips(setup, contender)
    model.eval()

    def run() -> Results:
        with torch.no_grad(), autocast(setup.device, setup.dtype):
            return {"the embeddings": model(frames, numbers)}

    return Work(run, run)


CASES = {
    "position_add": Case("Position add, forward + backward", _position_add),
    "decomposition": Case("Decomposition, forward + backward", _decomposition),
    "cross_attention": Case("Cross-attention, forward + backward", _cross_attention),
    "tpa": Case("TPA, forward + backward", _tpa),
    # Rounding can switch a maximum, a LeakyReLU or a triplet, which moves the backbone's gradient.
    "training_step": Case("Training step", _training_step, whole_model=True, min_error_floor=1e-3),
    "embedding": Case("Embedding", _embedding, whole_model=True),
}


def build_work(case: Case, setup: Setup, contender: Contender) -> Work:
    torch.manual_seed(0)
    return case.build(setup, contender)
