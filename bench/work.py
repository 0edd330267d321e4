"""What every case is made of: its sizes, its contenders, and the work that one of them does."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from gait_kernels import without_triton
from gaitformer.config.schema import Config
from gaitformer.training.agreement import Results

# "compiled" is torch.compile of the reference, and "algebra" torch.compile of the fused path without Triton.
Contender = Literal["reference", "compiled", "algebra", "fused", "fused+compile"]
EAGER: tuple[Contender, ...] = ("reference", "fused")
Module = TypeVar("Module", bound=torch.nn.Module)

_FRAMES_PER_SAMPLE = 3  # clips are sampled from longer sequences, so frame numbers skip


@dataclass(frozen=True)
class Setup:
    device: torch.device
    dtype: torch.dtype
    clips: int  # for TPA and its operations
    model_clips: int  # for the whole model and the backbone's operations
    steps: int
    operations: Config  # gives single operations and TPA their size
    whole: Config  # gives the whole model its size

    @property
    def weight_dtype(self) -> torch.dtype:
        """16 bits come from autocast, over fp32 weights."""
        return torch.promote_types(self.dtype, torch.float32)

    def place(self, module: Module) -> Module:
        """Move a new module. One in place is left alone, since `to` fails on the counter's tensors."""
        in_place = (self.device.type, self.weight_dtype) == ("cpu", torch.float32)
        return module if in_place else module.to(self.device, self.weight_dtype)

    def random(self, *shape: int) -> Tensor:
        """Values that every precision holds exactly, so that all contenders start from the same ones."""
        return (torch.randint(-128, 129, shape, device=self.device, dtype=torch.int16) / 64).to(self.dtype)

    def features(self, steps: int | None = None) -> Tensor:
        model = self.operations.model
        return self.random(self.clips, model.parts, steps or self.steps, model.channels).requires_grad_()

    def frame_numbers(self, clips: int) -> Tensor:
        offsets = torch.randint(_FRAMES_PER_SAMPLE, (clips, self.steps))
        return (_FRAMES_PER_SAMPLE * torch.arange(self.steps) + offsets).to(self.device)


@dataclass(frozen=True)
class Work:
    run: Callable[[], object]  # what is timed
    results: Callable[[], Results]  # what is compared; it changes no weight


def is_fused(contender: Contender) -> bool:
    return contender not in ("reference", "compiled")


def as_contender(contender: Contender, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile `function` or not, with Triton or not. The caller has chosen between reference and fused."""
    if contender in EAGER:
        return function
    compiled = torch.compile(function, fullgraph=True, dynamic=False, **options)

    def in_pytorch(*arguments: Any, **keywords: Any) -> Any:
        with without_triton():
            return compiled(*arguments, **keywords)

    return in_pytorch if contender == "algebra" else compiled


def forward_backward(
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
            f"the gradient of the {name}": join(islice(remaining, len(group)))
            for name, group in leaves.items()
        }

    return Work(run, results)


def join(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
