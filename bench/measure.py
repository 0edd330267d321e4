"""Checks that a case's contenders agree, then measures their time, memory and MACs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from bench.cases import Case, build_work
from bench.timing import interleaved_ms, peak_bytes
from bench.work import EAGER, Contender, Setup, Work, is_fused
from gaitformer.errors import TrainingError
from gaitformer.models.complexity import count_macs
from gaitformer.training.agreement import ERROR_FLOORS, compare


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
    case: Case, setup: Setup, contenders: Sequence[Contender], repeats: int
) -> dict[str, Measurement]:
    torch.compiler.reset()  # or the cases together would pass its limit on recompiles
    works = {name: build_work(case, setup, name) for name in contenders}
    # Compiling changes no matrix product, and hides them from the counter. So does a CUDA graph, later on.
    macs = {is_fused(name): count_macs(works[name].results) for name in EAGER}
    errors = check_agreement(case, setup, works)
    for work in works.values():
        work.run()  # allocates the optimiser's state, and lets cuDNN choose its algorithms
    samples = interleaved_ms({name: work.run for name, work in works.items()}, setup.device, repeats)
    measurements = {}
    for name, work in works.items():
        low, median, high = np.percentile(samples[name], [25, 50, 75]).tolist()
        measurements[str(name)] = Measurement(
            median_ms=median,
            quartiles_ms=(low, high),
            samples_ms=samples[name],
            speedup=float(np.median(samples["reference"])) / median,
            clips_per_second=1000 * case.clips(setup) / median,
            peak_mib=peak_bytes(work.run, setup.device) / 2**20,
            gmac_per_clip=macs[is_fused(name)] / case.clips(setup) / 1e9,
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
