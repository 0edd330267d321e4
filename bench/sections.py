"""The benchmark's sections. Each yields its results so far, whenever it has more."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from bench import breakdown, counts, data, launches, micro_batch, scaling
from bench.cases import CASES
from bench.measure import measure_case
from bench.work import EAGER, Setup


@dataclass(frozen=True)
class Plan:
    setup: Setup
    cases: list[str]
    compiling: bool
    repeats: int
    tiny: bool


def _cases(plan: Plan) -> Iterator[Any]:
    results = {}
    for name in plan.cases:
        case = CASES[name]
        print(f"  {case.title}", file=sys.stderr)
        measured = measure_case(case, plan.setup, case.contenders if plan.compiling else EAGER, plan.repeats)
        paths = {path: asdict(result) for path, result in measured.items()}
        results[name] = {"title": case.title, "clips": case.clips(plan.setup), "paths": paths}
        yield results


def _breakdown(plan: Plan) -> Iterator[Any]:
    yield breakdown.break_down(plan.setup, min(plan.repeats, 5))


def _so_far(items: Iterator[Any]) -> Iterator[list[Any]]:
    found = []
    for item in items:
        found.append(item)
        yield found


def _counts(plan: Plan) -> Iterator[Any]:
    setup = counts.counted_setup(plan.setup)
    steps = {name: asdict(counts.count_step(setup, name)) for name in EAGER}
    yield {"clips": setup.clips, **steps, "kernels": list(map(asdict, counts.count_kernels(setup)))}


SECTIONS: dict[str, Callable[[Plan], Iterator[Any]]] = {
    "kernels": lambda plan: _so_far(map(asdict, launches.time_kernels(plan.setup))),
    "cases": _cases,
    "breakdown": _breakdown,
    "counts": _counts,
    "scaling": lambda plan: _so_far(scaling.scale(plan.setup, min(plan.repeats, 3))),
    "micro_batch": lambda plan: _so_far(micro_batch.by_chunk_size(plan.setup, min(plan.repeats, 3))),
    "data": lambda plan: _so_far(data.measure_data(plan.tiny)),
    "sweep": lambda plan: iter([launches.sweep(plan.setup)]),
}
RUN_TRITON = ("kernels", "sweep")
