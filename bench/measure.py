"""Checks that a case's contenders agree, then measures their time, memory and MACs.

Each contender has its own worker. They compile side by side, without running, and then take turns on the
device. So no two hold their activations at once, and none is timed or autotuned beside another.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from bench.cases import CASES, Case, build_work
from bench.plan import Plan
from bench.record import Recorder
from bench.timing import in_turns, peak_bytes, release_memory, seconds_per_call
from bench.work import EAGER, Contender, Setup, Work, is_fused
from bench.workers import Failed, Worker
from gait_kernels import uses_triton
from gaitformer.devices import full_precision
from gaitformer.errors import TrainingError
from gaitformer.models.complexity import count_macs
from gaitformer.training.agreement import ERROR_FLOORS, Results, compare

_COMPILING_PATIENCE = 5  # times a plain call's


def _wider(setup: Setup) -> Setup:
    return replace(setup, dtype=torch.float64 if setup.dtype == torch.float32 else torch.float32)


def results_of(work: Work) -> Results:
    with full_precision():
        return work.results()


def _error(case: Case, setup: Setup, got: Results, baseline: Results, exact: Results) -> float:
    try:
        return compare(got, baseline, exact, max(ERROR_FLOORS[setup.dtype], case.min_error_floor))
    except TrainingError as error:
        raise TrainingError(f"it disagrees with the reference, so it is not timed: {error}") from None


def check_fused(case: Case, setup: Setup) -> None:
    """Raise unless the fused path agrees with the reference."""
    paths: list[tuple[Setup, Contender]] = [
        (setup, "fused"),
        (setup, "reference"),
        (_wider(setup), "reference"),
    ]
    _error(case, setup, *(results_of(build_work(case, *path)) for path in paths))


class _Compiled(Exception):
    pass


def _compile_without_running(work: Callable[[], object]) -> None:
    """Both directions: the backward would otherwise compile while the forward's activations are held."""
    from torch._functorch import config
    from torch._inductor.output_code import CompiledFxGraph

    stop = patch.object(CompiledFxGraph, "__call__", side_effect=_Compiled)
    with config.patch(force_non_lazy_backward_lowering=True), stop, suppress(_Compiled):
        work()


@dataclass
class Runner:
    """One contender of one case, in its worker. Each method leaves the device's free memory to the others."""

    case: str
    setup: Setup
    contender: Contender
    work: Work = field(init=False)

    def build(self) -> None:
        if self.contender == "fused" and uses_triton(self.setup.device):  # two clips compile the same kernels
            results_of(build_work(CASES[self.case], replace(self.setup, clips=2, model_clips=2), "fused"))
        torch.backends.cudnn.benchmark = True
        self.work = build_work(CASES[self.case], self.setup, self.contender)
        if self.contender not in EAGER:
            _compile_without_running(self.work.results)
        release_memory()

    def save_results(self, path: Path) -> None:
        torch.save(results_of(self.work), path)

    def check(self, baseline: Path, exact: Path) -> dict[str, Any]:
        """Compare with those two files of results. The reference writes the first."""
        # Compiling changes no matrix product, and hides them from the counter. So will a CUDA graph.
        macs = count_macs(self.work.results) if self.contender in EAGER else None
        got = results_of(self.work)
        if self.contender == "reference":
            torch.save(got, baseline)
        error = _error(CASES[self.case], self.setup, got, *map(torch.load, (baseline, exact)))
        del got
        self.work.run()  # allocates the optimiser's state, and lets cuDNN choose its algorithms
        self.work.run()
        peak = peak_bytes(self.work.run, self.setup.device)
        release_memory()
        return {"macs": macs, "relative_error": error, "peak_mib": peak / 2**20}

    def sample_ms(self) -> float:
        on_gpu = self.setup.device.type == "cuda"
        if on_gpu:
            self.work.run()  # takes its memory back from the driver
        seconds = seconds_per_call(self.work.run, self.setup.device, 0.15 if on_gpu else 0.05)
        release_memory()
        return 1000 * seconds


class _Trial:
    """One case. A contender is `building`, then checked and timed, unless it fails."""

    def __init__(
        self, name: str, contenders: Sequence[Contender], plan: Plan, record: Recorder, stack: ExitStack
    ) -> None:
        self.name, self.case, self.plan, self.record = name, CASES[name], plan, record
        self._files = [plan.scratch / f"{name}-{kind}.pt" for kind in ("baseline", "exact")]
        self._checked: dict[Contender, tuple[Worker, dict[str, Any]]] = {}
        self.needs_timing = False

        def start(setup: Setup, contender: Contender) -> Worker:
            worker = stack.enter_context(closing(plan.start(Runner(name, setup, contender))))
            worker.begin("build")
            return worker

        self._exact = start(_wider(plan.setup), "reference")
        self.building = {contender: start(plan.setup, contender) for contender in contenders}

    def check_eager(self) -> None:
        with self._surviving("reference"), closing(self._exact):
            self._exact.finish(self.plan.patience)
            self._exact.call(self.plan.patience, "save_results", self._files[1])
            self.check("reference", self.plan.patience)
        if "reference" in self._checked:
            self.check("fused", self.plan.patience)
            return
        while self.building:
            contender, worker = self.building.popitem()
            worker.close()
            if contender != "reference":
                self.record.fail(
                    f"{self.case.title}, {contender}", "there is no reference to check it against"
                )

    def check(self, contender: Contender, patience: float = 0) -> None:
        """`patience` is for what is left of its building."""
        worker = self.building.pop(contender)
        with self._surviving(contender):
            worker.finish(patience)
            self._checked[contender] = worker, worker.call(self.plan.patience, "check", *self._files)
            self.needs_timing = True

    def time(self) -> None:
        samples: dict[Contender, list[float]] = {contender: [] for contender in self._checked}
        for contender in in_turns(list(samples), self.plan.repeats):
            if contender in self._checked:
                with self._surviving(contender):
                    samples[contender].append(
                        self._checked[contender][0].call(self.plan.patience, "sample_ms")
                    )
        order = [contender for contender in self.case.contenders if contender in self._checked]
        paths = {contender: self._summary(contender, samples) for contender in order}
        measured = {"title": self.case.title, "clips": self.case.clips(self.plan.setup), "paths": paths}
        self.record.add("cases", {self.name: measured})
        self.needs_timing = False

    def _summary(self, contender: Contender, samples: dict[Contender, list[float]]) -> dict[str, Any]:
        low, median, high = np.percentile(samples[contender], [25, 50, 75]).tolist()
        clips, facts = self.case.clips(self.plan.setup), self._checked[contender][1]
        eager = self._checked.get("fused" if is_fused(contender) else "reference")
        return {
            "median_ms": median,
            "quartiles_ms": (low, high),
            "samples_ms": samples[contender],
            "speedup": float(np.median(samples["reference"])) / median
            if "reference" in self._checked
            else None,
            "clips_per_second": 1000 * clips / median,
            "peak_mib": facts["peak_mib"],  # beyond what was held before the call
            "gmac_per_clip": eager and eager[1]["macs"] / clips / 1e9,
            "relative_error": facts["relative_error"],  # against the reference in the next wider precision
        }

    @contextmanager
    def _surviving(self, contender: Contender) -> Iterator[None]:
        try:
            yield
        except Failed as failure:
            self._checked.pop(contender, None)
            self.record.fail(f"{self.case.title}, {contender}", str(failure))


def measure_cases(
    cases: Mapping[str, Sequence[Contender]], plan: Plan, record: Recorder, soon: float = math.inf
) -> None:
    """Measure `cases` together, once all their contenders have compiled.

    From the time `soon` on, those that are ready are timed without the rest, and again when more are.
    """
    if not plan.isolated:
        torch.compiler.reset()  # or the cases together would pass its limit on recompiles
    give_up = time.monotonic() + _COMPILING_PATIENCE * plan.patience
    with ExitStack() as workers:
        trials = [_Trial(name, contenders, plan, record, workers) for name, contenders in cases.items()]
        for trial in trials:
            trial.check_eager()
        while any(trial.building or trial.needs_timing for trial in trials):
            building = [worker for trial in trials for worker in trial.building.values()]
            overdue = time.monotonic() > min(give_up, plan.deadline)
            late = [worker for worker in building if not (overdue or worker.ready())]
            news = len(late) < len(building) or any(trial.needs_timing for trial in trials)
            if late and not (news and time.monotonic() > soon):
                time.sleep(0.2)
                continue
            with ExitStack() as pauses:
                for worker in late:
                    pauses.enter_context(worker.paused())
                for trial in trials:
                    for contender in [name for name, worker in trial.building.items() if worker not in late]:
                        trial.check(contender)
                    if trial.needs_timing:
                        trial.time()
