"""TPA and embedding at up to ten times the usual batch, and at up to ten times the usual length."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from bench.cases import CASES, build_work
from bench.measure import results_of
from bench.timing import interleaved_ms, peak_bytes
from bench.work import EAGER, Setup
from gaitformer.errors import TrainingError
from gaitformer.training.agreement import ERROR_FLOORS, compare

_FACTORS = [(1, 1), (3, 1), (1, 3), (10, 1), (1, 10)]  # of the batch, and of T


def jobs(setup: Setup, repeats: int) -> dict[str, Callable[[], Any]]:
    found: dict[str, Callable[[], Any]] = {}
    for batch, length in _FACTORS:
        clips = batch * setup.model_clips
        sized = replace(setup, clips=clips, model_clips=clips, steps=length * setup.steps)
        for case in ("tpa", "embedding"):
            found[f"{case}, {clips} clips of {sized.steps}"] = partial(_point, case, sized, repeats)
    return found


def _point(case: str, setup: Setup, repeats: int) -> list[dict[str, Any]]:
    return [
        {"case": case, "clips": setup.clips, "steps": setup.steps, "paths": _measure(case, setup, repeats)}
    ]


def _measure(case: str, setup: Setup, repeats: int) -> dict[str, dict[str, float]]:
    """A path that runs out of memory is left out. The two are compared with each other, to save memory."""
    works, results = {}, {}
    for name in EAGER:
        try:
            work = build_work(CASES[case], setup, name)
            results[name] = results_of(work)
            works[name] = work
        except torch.OutOfMemoryError:
            continue
    if "reference" not in results:
        return {}  # with nothing to check it against, the fused path is not timed either
    try:
        for got in results.values():
            compare(got, results["reference"], results["reference"], 4 * ERROR_FLOORS[setup.dtype])
    except TrainingError as error:
        raise TrainingError(f"fused disagrees with the reference, so it is not timed: {error}") from None
    del results, got
    peaks = {name: peak_bytes(work.run, setup.device) / 2**20 for name, work in works.items()}  # and warms up
    samples = interleaved_ms({name: work.run for name, work in works.items()}, setup.device, repeats)
    return {name: {"median_ms": statistics.median(samples[name]), "peak_mib": peaks[name]} for name in works}
