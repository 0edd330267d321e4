"""Checks that the contenders agree, then measures their time, memory and MACs."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch

from bench.cases import Case, Contender, Setup, Work, build_work
from gaitformer.errors import TrainingError
from gaitformer.models.complexity import count_macs
from gaitformer.training.agreement import ERROR_FLOORS, compare

_SAMPLE_SECONDS = 0.05  # shorter work is repeated to fill a sample


@dataclass(frozen=True)
class Measurement:
    median_ms: float
    quartiles_ms: tuple[float, float]
    samples_ms: list[float]
    speedup: float  # the reference's median over this one's
    clips_per_second: float
    peak_mib: float  # beyond what was held before the call
    gmac_per_clip: float
    relative_error: float  # against the reference in the next wider precision


def measure_case(
    case: Case, setup: Setup, contenders: list[Contender], repeats: int
) -> dict[str, Measurement]:
    works = {name: build_work(case, setup, name) for name in contenders}
    errors = check_agreement(case, setup, works)
    samples = _time_interleaved(works, setup.device, repeats)
    # Compiling changes no matrix product, and hides them from the counter.
    macs = {str(name): count_macs(work.run) for name, work in works.items() if name != "compiled"}
    clips = setup.model_clips if case.whole_model else setup.clips
    measurements = {}
    for name, work in works.items():
        low, median, high = np.percentile(samples[name], [25, 50, 75]).tolist()
        measurements[str(name)] = Measurement(
            median_ms=median,
            quartiles_ms=(low, high),
            samples_ms=samples[name],
            speedup=float(np.median(samples["reference"])) / median,
            clips_per_second=1000 * clips / median,
            peak_mib=peak_bytes(work.run, setup.device) / 2**20,
            gmac_per_clip=macs.get(name, macs["reference"]) / clips / 1e9,
            relative_error=errors[name],
        )
    return measurements


def check_agreement(case: Case, setup: Setup, works: dict[Contender, Work]) -> dict[Contender, float]:
    errors = {}
    floor = max(ERROR_FLOORS[setup.dtype], case.min_error_floor)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        baseline = works["reference"].results()
        wider = torch.float64 if setup.dtype == torch.float32 else torch.float32
        exact = build_work(case, replace(setup, dtype=wider), "reference").results()
        for name, work in works.items():
            got = baseline if name == "reference" else work.results()
            try:
                errors[name] = compare(got, baseline, exact, floor)
            except TrainingError as error:
                raise TrainingError(f"{case.title}: {name} is wrong, so it is not timed: {error}") from None
    return errors


def _time_interleaved(
    works: dict[Contender, Work], device: torch.device, repeats: int
) -> dict[Contender, list[float]]:
    """Contenders take turns, in rotating order, so that a slow spell of the machine falls on all alike."""
    for work in works.values():
        work.run()  # allocates the optimiser's state, and lets cuDNN choose its algorithms
    samples: dict[Contender, list[float]] = {name: [] for name in works}
    order = list(works)
    for _ in range(repeats):
        for name in order:
            samples[name].append(1000 * _seconds_per_call(works[name].run, device))
        order.append(order.pop(0))
    return samples


def _seconds_per_call(run: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    calls = 1
    while True:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            run()
        synchronize(device)
        if (elapsed := time.perf_counter() - start) >= _SAMPLE_SECONDS:
            return elapsed / calls
        calls *= 2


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
