"""Clocks and memory gauges, and the ceilings that the device itself sets."""

import gc
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import TypeVar

import torch

from bench.work import Setup
from gait_kernels.backend import interpreting

Name = TypeVar("Name")


def seconds_per_call(run: Callable[[], object], device: torch.device, at_least: float = 0.05) -> float:
    """Short work is repeated to fill `at_least` seconds. In the interpreter it runs once, and gives NaN."""
    synchronize = torch.get_device_module(device).synchronize
    calls = 1
    while True:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            run()
        synchronize(device)
        if interpreting():
            return math.nan
        if (elapsed := time.perf_counter() - start) >= at_least:
            return elapsed / calls
        calls *= 2


def in_turns(names: Sequence[Name], repeats: int) -> Iterator[Name]:
    """In rotating order, so that a slow spell of the machine falls on all alike."""
    for turn in range(repeats):
        yield from (names[(turn + index) % len(names)] for index in range(len(names)))


def interleaved_ms(
    runs: Mapping[Name, Callable[[], object]], device: torch.device, repeats: int
) -> dict[Name, list[float]]:
    samples: dict[Name, list[float]] = {name: [] for name in runs}
    for name in in_turns(list(runs), repeats):
        samples[name].append(1000 * seconds_per_call(runs[name], device))
    return samples


def release_memory() -> None:
    """Hand the GPU memory that this process no longer uses back to the driver, for other processes."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def measure_ceilings(setup: Setup) -> dict[str, float]:
    """The best of five: a copy far larger than any cache, counted as read + written, and a large matmul."""
    on_gpu = setup.device.type == "cuda"
    source = torch.ones(2**28 if on_gpu else 2**26, device=setup.device)
    target = source.clone()
    # A CPU without 16-bit units would take minutes over a large product.
    side = 8192 if on_gpu else 2048 if setup.dtype == torch.float32 else 256
    matrix = setup.random(side, side)
    copy, product = (
        min(seconds_per_call(run, setup.device) for _ in range(5))
        for run in (lambda: target.copy_(source), lambda: matrix @ matrix)
    )
    return {"copy_gb_per_second": 2 * source.nbytes / copy / 1e9, "gmac_per_second": side**3 / product / 1e9}


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The most tensor memory that one call holds at once, beyond what was held before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(
        accumulate((event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())), initial=0)
    )
