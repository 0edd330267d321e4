"""Names the stages of a training step for profilers, and records a trace of a few steps."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from gait_kernels.launch import nvtx_range

SKIPPED_STEPS, TRACED_STEPS = 3, 5
_labelling = False


def stage(name: str) -> AbstractContextManager[Any]:
    """While a run is profiled, a named range in PyTorch's trace and in NVTX. Otherwise it costs nothing."""
    if torch.compiler.is_compiling() or not _labelling:
        return nullcontext()
    ranges = ExitStack()
    ranges.enter_context(torch.profiler.record_function(name))
    ranges.enter_context(nvtx_range(name, "gaitformer"))
    return ranges


@contextmanager
def tracing(path: Path, steps: int) -> Iterator[Callable[[], None]]:
    """Write a Chrome trace of a few of the next `steps` steps. Gives the function to call after each."""
    global _labelling
    skipped = min(SKIPPED_STEPS, steps - 1)  # the first steps compile kernels and allocate
    schedule = torch.profiler.schedule(wait=0, warmup=skipped, active=TRACED_STEPS, repeat=1)
    _labelling = True
    try:
        with torch.profiler.profile(
            schedule=schedule,
            on_trace_ready=lambda done: done.export_chrome_trace(str(path)),
            acc_events=True,
        ) as profiler:
            yield profiler.step
    finally:
        _labelling = False
