"""Records GPU work as a CUDA graph, which the host can then launch again with one call.

A replay runs the same kernels on the same memory. No Python runs, so the work must not depend on the host.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gait_kernels.backend import interpreting
from gaitformer.errors import CannotCapture

Result = TypeVar("Result")


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and not interpreting()


def capture(work: Callable[[], Result], device: torch.device) -> tuple[Result, Callable[[], None]]:
    """Return the result of `work`, whose tensors each replay fills again, and the function that replays.

    `work` is called three times: to see that it needs nothing from the host, to warm up, and to be recorded.

    Raises:
        CannotCapture: with the reason, if `work` cannot be recorded.
    """
    with _HostWatch(device) as watch:
        work()
    if watch.found:
        raise CannotCapture(watch.found)
    try:
        return record(work, device)
    except (RuntimeError, AttributeError) as error:  # recording relies on private names of PyTorch
        raise CannotCapture(f"recording it failed ({str(error).partition(chr(10))[0]})") from error


def record(work: Callable[[], Result], device: torch.device) -> tuple[Result, Callable[[], None]]:
    """Record `work` on the GPU. `capture` wraps this with its checks."""
    with torch.cuda.device(device):
        usual, stream, graph = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(usual)
        try:
            with torch.cuda.stream(stream):
                work()  # kernels compile, and libraries set up for this stream
                with _own_workspace(), _recording(graph, stream):
                    result = work()
        finally:
            usual.wait_stream(stream)
    return result, graph.replay


@contextmanager
def _recording(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> Iterator[None]:
    """Record into `graph`. If that fails, give back its memory, and leave PyTorch as it was."""
    pool = torch.cuda.graph_pool_handle()
    try:
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            yield
    except RuntimeError:
        try:
            graph.pool()  # this raises unless the capture has ended well, as after an error in Python
        except RuntimeError:
            _recover(stream.device_index, pool)
        raise


def _recover(device: int, pool: Any) -> None:
    """Undo a capture that CUDA has invalidated."""
    if torch.__version__ < "2.14":  # later releases free the pool with the graph (pytorch/pytorch#190348)
        with suppress(RuntimeError):  # some have already ended it (pytorch/pytorch#180395)
            torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)
    # PyTorch's random generator refuses to work until a capture has ended well.
    empty = torch.cuda.CUDAGraph()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        empty.capture_begin(capture_error_mode="thread_local")
        empty.capture_end()


@contextmanager
def _own_workspace() -> Iterator[None]:
    """Make cuBLAS take its workspace from the graph's own memory, as `torch.compile` does for its graphs.

    Otherwise graphs that were captured on one stream share a workspace, and dropping any of them frees it.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


class _HostWatch(TorchDispatchMode):
    """Notes the first operation through which the host and `device` exchange values."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.kind, self.found = device.type, ""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, Tensor)]
        places, name = {x.device.type for x in tensors} - {"meta"}, func.overloadpacket.__name__
        if self.kind in places and _waits_for_values(func, args, kwargs or {}):
            self.found = self.found or f"it reads a tensor's values on the host ({func})"
        elif self.kind in places and (name == "lift_fresh" or (len(places) > 1 and "copy" in name)):
            self.found = self.found or "it copies a tensor between the host and the device"
        elif places - {self.kind} and torch.Tag.nondeterministic_seeded in func.tags:
            self.found = self.found or "it draws random numbers on the host"
        return result


def _waits_for_values(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the operation returns a Python number, or a tensor whose shape depends on values."""
    if func.overloadpacket.__name__ == "index":
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    sized_by_values = torch.Tag.dynamic_output_shape in func.tags and kwargs.get("output_size") is None
    return sized_by_values or torch.Tag.data_dependent_output in func.tags
