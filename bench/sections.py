"""The benchmark's sections but for its cases. Each is a list of jobs, and a job that fails loses no other."""

import operator
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from bench import breakdown, commands, counts, launches, micro_batch, scaling, tuning
from bench.plan import Plan
from bench.record import Recorder
from bench.timing import release_memory
from bench.work import EAGER
from bench.workers import Failed

Jobs = dict[str, Callable[[], list[Any] | dict[str, Any]]]  # by title. They are sent to another process


def _counts(plan: Plan) -> dict[str, Any]:
    setup = counts.counted_setup(plan.setup)
    steps: dict[str, Any] = {name: asdict(counts.count_step(setup, name)) for name in EAGER}
    return {"clips": setup.clips, **steps, "kernels": list(map(asdict, counts.count_kernels(setup)))}


def _data(plan: Plan) -> list[Any]:
    from bench.data import measure_data  # it needs OpenCV, which the headline does not

    return list(measure_data(plan.size == "tiny"))


def _for_each_kernel_case(job: Callable[..., list[Any]], plan: Plan) -> Jobs:
    return {case.title: partial(job, case, plan.setup) for case in launches.kernel_cases(plan.setup)}


SECTIONS: dict[str, Callable[[Plan], Jobs]] = {
    "commands": commands.jobs,
    "kernels": partial(_for_each_kernel_case, launches.time_kernels),
    "breakdown": lambda plan: {"": partial(breakdown.break_down, plan.setup, min(plan.repeats, 5))},
    "counts": lambda plan: {"": partial(_counts, plan)},
    "scaling": lambda plan: scaling.jobs(plan.setup, min(plan.repeats, 3)),
    "micro_batch": lambda plan: {"": partial(micro_batch.by_chunk_size, plan.setup, min(plan.repeats, 3))},
    "data": lambda plan: {"": partial(_data, plan)},
    "sweep": partial(_for_each_kernel_case, tuning.sweep),
}
RUN_TRITON = ("kernels", "sweep")


def _do(job: Callable[[], Any]) -> Any:
    torch.backends.cudnn.benchmark = True
    results = job()
    release_memory()
    return results


def run_section(name: str, plan: Plan, record: Recorder) -> None:
    with ExitStack() as stack:
        worker = None
        for title, job in SECTIONS[name](plan).items():
            worker = worker or stack.enter_context(closing(plan.start(operator.call)))
            try:
                record.add(name, worker.call(2 * plan.patience, "__call__", _do, job))
            except Failed as failure:
                record.fail(f"{name}, {title}" if title else name, str(failure))
                worker = None
