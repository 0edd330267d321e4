"""Counts a training step as a GPU would run it, on tensors that have shapes but no values. Nothing is timed.

A PyTorch operator counts as one launch that reads each input and writes each output once, but batch norm
reads its inputs twice, and a convolution's two gradients are two launches. That is the least that PyTorch can
do. Triton launches are counted one by one.
"""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bench.cases import build_work
from bench.launches import KernelRow, kernel_cases, launch_bytes, watch
from bench.networks import LEARNING_RATE, model_and_batch
from bench.work import Contender, Setup
from gait_kernels.backend import force_backend
from gait_kernels.launch import Launch, observe
from gaitformer.training.step import Stepper

_NO_LAUNCH = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "_local_scalar_dense")
_READ_NOTHING = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "fill_", "zero_")


@dataclass
class StepCount:
    launches: int = 0
    triton_launches: int = 0
    bytes: int = 0
    convolution_bytes: int = 0
    saved_bytes: int = 0  # for the backward, without the parameters
    peak_bytes: int = 0  # beyond the batch, the weights and the optimiser's state


def _size(*trees: Any) -> int:
    """A broadcast tensor counts as the memory that it has."""
    tensors = (x for x in tree_leaves(trees) if isinstance(x, Tensor))
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.count, self._held = StepCount(), 0

    def triton(self, launch: Launch) -> None:
        self.count.launches += 1
        self.count.triton_launches += 1
        self.count.bytes += launch_bytes(launch)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "gait_kernels":
            return _run_body(self, func, args)
        if func.namespace == "aten" and _is_composite(func):  # inside our operators, these arrive whole
            with self:
                return func.decompose(*args, **kwargs or {})
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        if func.namespace == "aten" and not func.is_view and not name.startswith(_NO_LAUNCH):
            launches, size = _cost(name, args, result)
            self.count.launches += launches
            self.count.bytes += size
            self.count.convolution_bytes += size * name.startswith("convolution")
        if not func.is_view:
            self._track(result, (args, kwargs))
        return result

    def _track(self, result: Any, inputs: Any) -> None:
        old = {id(x.untyped_storage()) for x in tree_leaves(inputs) if isinstance(x, Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, Tensor)):
            if id(storage) not in old:
                self._held += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.count.peak_bytes = max(self.count.peak_bytes, self._held)

    def _release(self, size: int) -> None:
        self._held -= size


def _is_composite(operator: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")


def _run_body(mode: TorchDispatchMode, operator: Any, args: Any) -> Any:
    """Run one of our operators for real, with `mode` watching. Its fake would launch nothing."""
    with mode:
        return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)


def _cost(name: str, args: Any, result: Any) -> tuple[int, int]:
    if name == "convolution_backward":
        gradients = sum(args[-1][:2])
        return gradients, gradients * _size(args[:3])
    if name == "native_batch_norm":
        return 1, _size(args, args[0], result)
    if name == "native_batch_norm_backward":
        return 1, _size(args, args[:2], result)
    if name == "_fused_adamw_":
        return 1, 7 * _size(args[0])
    if name in (
        "leaky_relu_backward",
        "max_pool2d_with_indices_backward",
    ):  # the pool's input is only a shape
        return 1, _size(args[0], args[1 if name.startswith("leaky") else -1], result)
    if name in ("gather", "index_select", "scatter_", "scatter_add_"):
        return 1, 2 * _size(result if name in ("gather", "index_select") else args[2])
    return 1, _size(() if name in _READ_NOTHING else args[name == "copy_" :], result)


@contextmanager
def _without_values() -> Iterator[None]:
    with FakeTensorMode(allow_non_fake_inputs=True), force_backend(triton=True):
        yield


def counted_setup(setup: Setup) -> Setup:
    """The recipe's whole batch, in bf16."""
    clips = setup.whole.batch.subjects * setup.whole.batch.sequences
    return replace(setup, device=torch.device("cpu"), dtype=torch.bfloat16, clips=clips, model_clips=clips)


def count_step(setup: Setup, contender: Contender) -> StepCount:
    with _without_values():
        model, batch = model_and_batch(setup, contender)
        for layer in (layer for stage in model.backbone.stages for layer in stage):
            layer[1] = nn.BatchNorm2d(layer[1].num_features)  # as on a GPU
        stepper = Stepper(model, setup.whole, setup.dtype)
        saved: dict[int, Any] = {}
        for _ in range(2):  # the first step makes the optimiser's state
            with _Counter() as counter, observe(counter.triton):
                with torch.autograd.graph.saved_tensors_hooks(lambda x: _note(saved, x), lambda x: x):
                    loss = stepper.losses(*batch)["loss"]
                weights = {id(x.untyped_storage()) for x in model.parameters()}
                counter.count.saved_bytes = sum(x.nbytes() for key, x in saved.items() if key not in weights)
                saved.clear()
                loss.backward()
                stepper.update(LEARNING_RATE)
    return counter.count


def _note(saved: dict[int, Any], tensor: Tensor) -> Tensor:
    saved[id(tensor.untyped_storage())] = tensor.untyped_storage()
    return tensor.detach()


def count_kernels(setup: Setup) -> list[KernelRow]:
    rows = []
    with _without_values():
        for case in kernel_cases(setup):
            work = build_work(case, setup, "fused")
            with _Counter():
                rows += watch(case, work.run, lambda _: math.nan)[0]
    return rows
