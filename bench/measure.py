"""Checks that a case's contenders agree with the reference, and then measures their time, memory and MACs.

Each contender has its own worker. On a GPU they compile side by side, without running, and then take turns on
the card. So no two hold their activations at once, and none is timed or autotuned while another runs.
"""

import gc
import math
import platform
import re
import sys
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.benchmark import timer  # a clock that first waits for the GPU

from bench.cases import CASES, CONTENDERS, EAGER, LEARNING_RATE, Case, Setup, Work, stepper_and_batch
from bench.report import Record, Row
from bench.workers import Failed, Supervisor, Worker
from gait_kernels import describe_backend, uses_triton
from gaitformer.errors import Disagreement
from gaitformer.fusion.agreement import ERROR_FLOORS, Results, compare
from gaitformer.models.complexity import count_macs
from gaitformer.runtime import graphs
from gaitformer.runtime.devices import DTYPES, full_precision

Jobs = dict[str, Callable[[], list[Row]]]  # by title. They may be sent to another process
_COMPILING_PATIENCE = 5  # times that for any other step


@dataclass(frozen=True, kw_only=True)
class Plan(Supervisor):
    """One run of the benchmark: its sizes, how often it samples, and where its results go."""

    setup: Setup
    repeats: int
    record: Record
    together: int = 1  # cases whose contenders compile side by side


def seconds(run: Callable[[], object], calls: int = 1) -> float:
    """The mean time of a call, the GPU's part included."""
    return timeit.timeit(run, timer=timer, number=calls) / calls


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The most tensor memory that one call holds at once, beyond what was held before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        # A CUDA graph allocates nothing as it replays: it works in a pool that it keeps to itself.
        pools = [x for x in torch.cuda.memory_snapshot() if tuple(x["segment_pool_id"]) != (0, 0)]
        kept = sum(x["total_size"] - x["allocated_size"] for x in pools)
        return torch.cuda.max_memory_allocated(device) - before + kept
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate((x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())), initial=0))


def _release_memory() -> None:
    """Hand the GPU memory that this process no longer uses back to the driver, for the other workers."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def describe_machine(setup: Setup) -> dict[str, Any]:
    device, info = setup.device, Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    processor = f"{name[1] if name else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "triton": import_module("triton").__version__ if uses_triton(device) else None,
        "fused_path": describe_backend(device),
        "precision": precision_name(setup.dtype),
        "size": setup.preset or setup.size.name,
    }


def precision_name(dtype: torch.dtype) -> str:
    return next(name for name in DTYPES if DTYPES[name] == dtype)


def measure_ceilings(setup: Setup) -> dict[str, float]:
    """The best of five: a copy far larger than any cache, counted as read + written, and a large matmul."""
    on_gpu = setup.device.type == "cuda"
    source, target = (torch.ones(2**28 if on_gpu else 2**26, device=setup.device) for _ in range(2))
    # A CPU without 16-bit units would take minutes over a large product.
    side = 8192 if on_gpu else 2048 if setup.dtype == torch.float32 else 256
    matrix, size = setup.random(side, side), 2 * source.nbytes
    runs = [partial(target.copy_, source), partial(torch.mm, matrix, matrix)]
    copy, product = (min(seconds(run, 50 if on_gpu else 1) for _ in range(5)) for run in runs)
    del source, target, matrix, runs
    _release_memory()
    return {"copy_gb_per_second": size / copy / 1e9, "gmac_per_second": side**3 / product / 1e9}


def results_of(work: Work) -> Results:
    with full_precision():
        return work.results()


def expected_results(case: Case, setup: Setup, reference: Work | None = None) -> tuple[Results, Results]:
    """The reference's results: in the precision that is timed, and in the next wider one."""
    own = results_of(reference or case.build(setup, "reference"))
    wider = replace(setup, dtype=torch.float64 if setup.dtype == torch.float32 else torch.float32)
    return own, own if case.huge else results_of(case.build(wider, "reference"))


def check(got: Results, expected: Sequence[Results], case: Case, setup: Setup, tolerance: float = 0) -> float:
    """Return the relative error of `got`, or raise if it is too large."""
    floor = max(ERROR_FLOORS[setup.dtype] * (4 if case.huge else 1), case.tolerance, tolerance)
    try:
        return compare(got, expected[0], expected[1], floor)
    except Disagreement as error:
        raise Disagreement(f"it disagrees with the reference, so it is not timed: {error}") from None


def check_fused(case: Case, setup: Setup) -> None:
    check(results_of(case.build(setup, "fused")), expected_results(case, setup), case, setup)


def check_each(cases: Sequence[Case], setup: Setup) -> Iterator[None]:
    """A worker's one step, which fails if the fused path is wrong in any of `cases`."""
    for case in cases:
        check_fused(case, setup)
    yield


class _Compiled(Exception):
    pass


def _compile_without_running(work: Work) -> None:
    """Compile the backward too, which would otherwise compile while the forward's activations are held."""
    from torch._functorch import config
    from torch._inductor.output_code import CompiledFxGraph

    stop = patch.object(CompiledFxGraph, "__call__", side_effect=_Compiled)
    with config.patch(force_non_lazy_backward_lowering=True), stop, suppress(_Compiled):
        results_of(work)


def contend(case: Case, setup: Setup, name: str, expected: Path, repeats: int) -> Iterator[Any]:
    """One contender's steps: get ready; be checked, and give its figures; then give one time for each step.

    After `repeats` times, one step gives those of the work as a CUDA graph, if the case has any.
    The reference writes the file `expected`, which the others are checked against.
    """
    contender, on_gpu = CONTENDERS[name], setup.device.type == "cuda"
    torch.backends.cudnn.benchmark = True
    if name == "fused" and uses_triton(setup.device):  # two clips compile the same kernels, in little memory
        results_of(replace(case, changes=case.changes | {"clips": 2}).build(setup, name))
    work = case.build(setup, name)
    if contender.transform:
        _compile_without_running(work)
    _release_memory()
    yield

    # A transform hides the matrix products from the counter. So will a CUDA graph, once it is recorded.
    macs = None if contender.transform or case.huge else count_macs(work.results)
    if name == "reference":
        torch.save(expected_results(case, setup, work), expected)
    got = torch.load(expected)[0] if name == "reference" else results_of(work)
    error = check(got, torch.load(expected), case, setup, contender.tolerance)
    del got
    for _ in range(2 if on_gpu else 0):  # cuDNN chooses its algorithms
        work.run()
    peak = peak_bytes(work.run, setup.device)
    _release_memory()
    yield {"macs": macs, "peak": peak, "error": error}

    sample = _Sampler(setup.device)
    while True:
        for _ in range(repeats):
            if on_gpu:
                work.run()  # takes its memory back from the driver
            ms = sample(work.run)
            _release_memory()
            yield ms
        times = _replay_times(work, setup.device, repeats) if case.graphed and on_gpu else []
        _release_memory()
        yield times


def _replay_times(work: Work, device: torch.device, repeats: int) -> list[float]:
    """The whole of the work as one CUDA graph, so that the host's speed does not count."""
    replay, sample = graphs.record(work.run, device)[1], _Sampler(device)
    replay()
    return [sample(replay) for _ in range(repeats)]


class _Sampler:
    """Times so many calls that they outlast the clock's noise, and gives their mean in milliseconds."""

    def __init__(self, device: torch.device) -> None:
        self._calls, self._least = 1, 0.15 if device.type == "cuda" else 0.05

    def __call__(self, run: Callable[[], object]) -> float:
        while (mean := seconds(run, self._calls)) * self._calls < self._least:
            self._calls = math.ceil(1.3 * self._least / mean)
        return 1000 * mean


class _Trial:
    """One case. Each contender is `building`, then checked, then timed, unless it fails on the way."""

    def __init__(self, case: Case, plan: Plan, table: str, workers: ExitStack) -> None:
        self.case, self.plan, self.table, self.needs_timing = case, plan, table, False
        self.building: dict[str, Worker] = {}
        self._checked: dict[str, tuple[Worker, dict[str, Any]]] = {}
        print(f"Measuring {table}: {case.title}", file=sys.stderr)
        expected = Path(workers.enter_context(TemporaryDirectory(dir=plan.scratch)), "expected.pt")
        for name in case.contenders:
            worker = plan.start(partial(contend, case, plan.setup, name, expected, plan.repeats))
            self.building[name] = workers.enter_context(closing(worker))
            worker.begin()

    def check_eager(self) -> None:
        self.check("reference", self.plan.patience)
        if self._checked:
            self.check("fused", self.plan.patience)
        while self.building and not self._checked:
            name, worker = self.building.popitem()
            worker.close()
            self.plan.record.fail(f"{self.case.title}, {name}", "there is no reference to check it against")

    def check(self, name: str, patience: float = 0) -> None:
        """`patience` is for what is left of its building."""
        worker = self.building.pop(name)
        with self._surviving(name):
            worker.finish(patience)
            self._checked[name] = worker, worker.step(self.plan.patience)
            self.needs_timing = True

    def time(self) -> None:
        """The order of the turns rotates, so that a slow spell of the machine falls on all alike."""
        names = [name for name in self.case.contenders if name in self._checked]
        samples: dict[str, list[float]] = {name: [] for name in names}
        for turn in range(self.plan.repeats):
            for name in filter(self._checked.__contains__, np.roll(names, -turn).tolist()):
                with self._surviving(name):
                    samples[name].append(self._checked[name][0].step(self.plan.patience))
        rows = [self._row(x, samples) for x in names if x in self._checked]
        for row in rows:
            with self._surviving(row["Path"]):
                if replays := self._checked[row["Path"]][0].step(self.plan.patience):
                    row |= {"ms as a graph": median(replays), "_graph_samples_ms": replays}
        self.plan.record.add(self.table, rows)
        self.needs_timing = False

    def _row(self, name: str, samples: dict[str, list[float]]) -> Row:
        setup, figures = self.case.sized(self.plan.setup), self._checked[name][1]
        low, ms, high = np.percentile(samples[name], [25, 50, 75]).tolist()
        gmac = figures["macs"] / 1e9 if figures["macs"] else None
        return {
            "Case": self.case.title,
            "Clips": setup.clips,
            "Frames": setup.frames,
            "Path": name,
            "ms": ms,
            "ms as a graph": None,
            "Spread %": 100 * (high - low) / ms,
            "Speed-up": median(samples["reference"]) / ms if "reference" in self._checked else None,
            "Clips/s": 1000 * setup.clips / ms,
            "Peak MiB": figures["peak"] / 2**20,
            "GMAC/clip": gmac and gmac / setup.clips,
            "% of matmul": gmac and 1e5 * gmac / ms / self.plan.record.ceilings["gmac_per_second"],
            "_samples_ms": samples[name],
            "_relative_error": figures["error"],
        }

    @contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Failed as failure:
            self._checked.pop(name, None)
            self.plan.record.fail(f"{self.case.title}, {name}", str(failure))


def measure_cases(cases: Sequence[Case], plan: Plan, table: str = "cases", soon: float = math.inf) -> None:
    """Measure `cases` into the record's `table`, `plan.together` at a time.

    A group is timed once all its contenders have compiled. From the time `soon` on, those that are ready are
    timed without the rest, and again when more are ready.
    """
    for first in range(0, len(cases), plan.together):
        _measure_together(cases[first : first + plan.together], plan, table, soon)


def _measure_together(cases: Sequence[Case], plan: Plan, table: str, soon: float) -> None:
    if not plan.isolated:
        torch.compiler.reset()  # or the cases together would pass its limit on recompiles
    give_up = min(plan.deadline, time.monotonic() + _COMPILING_PATIENCE * plan.patience)
    with ExitStack() as workers:
        trials = [_Trial(case, plan, table, workers) for case in cases]
        for trial in trials:
            trial.check_eager()
        while any(trial.building or trial.needs_timing for trial in trials):
            building = [worker for trial in trials for worker in trial.building.values()]
            late = [worker for worker in building if not worker.ready() and time.monotonic() < give_up]
            news = len(late) < len(building) or any(trial.needs_timing for trial in trials)
            if late and not (news and time.monotonic() > soon):
                time.sleep(0.2)
                continue
            with ExitStack() as pauses:
                for worker in late:
                    pauses.enter_context(worker.paused())
                for trial in trials:
                    for name in [name for name, worker in trial.building.items() if worker not in late]:
                        trial.check(name)
                    if trial.needs_timing:
                        trial.time()


def _each(jobs: list[Callable[[], list[Row]]]) -> Iterator[list[Row]]:
    torch.backends.cudnn.benchmark = True
    for job in jobs:
        yield job()
        _release_memory()


def run_jobs(table: str, jobs: Jobs, plan: Plan) -> None:
    """Add each job's rows to the record's `table`. After a job fails, the rest go on in a new worker."""
    print(f"Measuring {table}", file=sys.stderr)
    left = dict(jobs)
    while left:
        with closing(plan.start(partial(_each, list(left.values())))) as worker:
            for title in list(left):
                del left[title]
                try:
                    plan.record.add(table, worker.step(2 * plan.patience))
                except Failed as failure:
                    plan.record.fail(f"{table}, {title}", str(failure))
                    break


def _stage_times(stepper: Any, batch: Any) -> dict[str, float]:
    """One step's milliseconds by stage. A module's hook would change what is fused, so none is used."""
    marks, aggregate = [("", timer())], stepper.model.aggregate

    def mark(stage: str, _gradient: Any = None) -> None:
        marks.append((stage, timer()))

    def marked(features: Any) -> torch.Tensor:
        mark("Backbone, forward")
        tokens = aggregate(features)
        mark("TPA, forward")
        tokens.register_hook(partial(mark, "Head and losses, both ways"))
        features.values.register_hook(partial(mark, "TPA, backward"))
        return tokens

    with patch.object(stepper.model, "aggregate", marked):
        stepper.gradients(batch)
    mark("Backbone, backward")
    stepper.update(LEARNING_RATE)
    mark("Optimiser")
    return {stage: 1000 * (end - start) for (_, start), (stage, end) in pairwise(marks)}


def break_down(setup: Setup, repeats: int) -> list[Row]:
    """A training step's stages on the two eager paths. The host waits for the device after each stage."""
    case = CASES["training_step"]
    check_fused(case, setup)
    steps = {name: stepper_and_batch(case.sized(setup), CONTENDERS[name]) for name in EAGER}
    turns = [{name: _stage_times(*steps[name]) for name in EAGER} for _ in range(1 + repeats)][1:]
    rows: list[Row] = []
    for stage in turns[0]["fused"]:
        plain, fused = (median(turn[name][stage] for turn in turns) for name in EAGER)
        rows.append({"Stage": stage, "Reference ms": plain, "Fused ms": fused, "Speed-up": plain / fused})
    return rows


def profile_convolutions(setup: Setup) -> list[Row]:
    """The part of the reference's step that no fusion between convolutions can shorten."""
    run = CASES["training_step"].build(setup, "reference").run
    run()
    with torch.profiler.profile(acc_events=True) as profile:
        seconds(run)
    names, on_gpu = ("aten::convolution", "aten::convolution_backward"), setup.device.type == "cuda"
    events = [event for event in profile.key_averages() if event.key in names]
    ms = sum(event.device_time_total if on_gpu else event.cpu_time_total for event in events) / 1000
    return [{"Stage": "Of all that, convolutions", "Reference ms": ms or None}]


def micro_batches(setup: Setup, repeats: int) -> list[Row]:
    """A fused training step of one batch, taken in smaller and smaller chunks."""
    case, clips, rows = CASES["training_step"], max(setup.model_clips, 8), []
    check_fused(replace(case, changes={"clips": 4, "micro_batch": 2}), setup)
    for chunk in (clips, clips // 2, clips // 4, clips // 8):
        run = replace(case, changes={"clips": clips, "micro_batch": chunk}).build(setup, "fused").run
        run()
        peak, ms = peak_bytes(run, setup.device), 1000 * median(seconds(run) for _ in range(repeats))
        rows.append({"micro_batch": chunk, "Clips": clips, "Peak MiB": peak / 2**20, "Step ms": ms})
    return rows
