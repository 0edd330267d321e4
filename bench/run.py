"""Time the fused path against eager PyTorch and torch.compile, after checking that they agree.

examples:
  python bench/run.py --json results.json
  python bench/run.py --quick
  python bench/run.py --cases training_step --preset casiab-plus --clips 32 --no-compile
"""

import os
import sys
import warnings
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

if __name__ == "__main__":  # measure this checkout, whether or not it is installed
    sys.path[:1] = [str(Path(__file__).resolve().parent.parent / folder) for folder in ("", "kernels")]
    os.environ.setdefault("KINETO_LOG_LEVEL", "99")  # or the profiler announces each use

import torch

from bench import cases, launches, measure
from bench.cases import CASES, KERNEL_CASES, RESIDUAL_CASES, TRAINING_CASES, Case
from bench.measure import Jobs, Plan, describe_machine, measure_cases, measure_ceilings, run_jobs
from bench.report import RECORD, Record, format_tables
from gait_kernels.backend import describe_backend, interpreting, uses_triton
from gaitformer.errors import GaitFormerError, InputError
from gaitformer.runtime.devices import DTYPES, pick_device, pick_precision, reusing_memory
from gaitformer.runtime.outputs import check_outputs


def _for_each(chosen: list[Case], job: Callable[..., Any], *arguments: Any) -> Jobs:
    return {case.title: partial(job, case, *arguments) for case in chosen}


# The jobs of each table, other than the cases and scaling. bench.commands needs packages that a bare machine
# lacks, so it is imported late.
JOBS: dict[str, Callable[[Plan], Jobs]] = {
    "commands": lambda plan: import_module("bench.commands").command_jobs(plan.setup, plan.scratch),
    "peers": lambda plan: import_module("bench.peers").peer_jobs(plan),
    "processes": lambda plan: import_module("bench.processes").process_jobs(plan.setup, plan.scratch),
    "breakdown": lambda plan: {
        "stages": partial(measure.break_down, plan.setup, plan.repeats),
        "convolutions": partial(measure.profile_convolutions, plan.setup),  # a card may refuse the profiler
    },
    "micro_batch": lambda plan: {"a step": partial(measure.micro_batches, plan.setup, min(plan.repeats, 3))},
    "counts": lambda plan: _for_each(TRAINING_CASES, launches.count_step, plan.setup),
    "launches": lambda plan: _for_each(KERNEL_CASES, launches.count_launches, plan.setup),
    "host": lambda plan: {"a step": partial(launches.time_host, plan.repeats)},
    "kernels": lambda plan: _for_each(
        KERNEL_CASES, launches.time_kernels, plan.setup, plan.record.ceilings["copy_gb_per_second"]
    ),
    "data": lambda plan: import_module("bench.commands").data_jobs(plan.setup, plan.scratch),
    "sweep": lambda plan: _for_each(KERNEL_CASES, launches.sweep, plan.setup),
}
SECTIONS = ["cases", "scaling", *JOBS]
RUN_TRITON = ("kernels", "sweep")


def measure_section(name: str, plan: Plan) -> None:
    """Any section but the cases."""
    if name == "scaling":
        measure_cases(cases.scaling_cases(plan.setup), replace(plan, repeats=min(plan.repeats, 3)), name)
    else:
        run_jobs(name, JOBS[name](plan), plan)


def parse_arguments(argv: list[str] | None) -> Namespace:
    parser = ArgumentParser("bench/run.py", description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--json", type=Path, metavar="FILE", help="also write the results here, as they come")
    add("--quick", action="store_true", help="only GaitFormer's cases, with 3 samples and no torch.compile")
    add("--sections", nargs="+", choices=SECTIONS, help="default: all that can run here, except sweep")
    add("--cases", nargs="+", choices=CASES, help="only these cases, and by default no other section")
    add("--preset", metavar="NAME", help="a preset or YAML file: the model to train and embed with")
    add("--clips", type=int, metavar="N", help="clips in a batch, at least 2")
    add("--repeats", type=int, metavar="N", help="timed samples of each contender (default: 5)")
    add("--precision", choices=["auto", *DTYPES], default="auto", help="auto is as in training")
    add("--no-compile", action="store_true", help="time only the eager reference and the fused path")
    add("--device", default="auto", choices=["auto", "cpu", "cuda"], help="auto is a GPU if there is one")
    add("--tiny", action="store_true", help="use a toy model throughout, to try the benchmark itself")
    args = parser.parse_args(argv)
    if (args.clips is not None and args.clips < 2) or (args.repeats is not None and args.repeats < 1):
        parser.error("--clips must be at least 2, for batch norm, and --repeats at least 1")
    return args


def choose_sections(args: Namespace, device: torch.device) -> list[str]:
    reason = f"the fused path is {describe_backend(device)}"
    missing = {} if uses_triton(device) else dict.fromkeys(RUN_TRITON, reason)
    if sys.platform != "linux":
        missing |= dict.fromkeys(("data", "processes"), "it reads its memory from /proc")
    if device.type != "cpu":
        missing |= dict.fromkeys(("peers", "processes"), "it is for a CPU")
    elif not all(map(find_spec, ("onnxscript", "onnxruntime", "openvino", "nncf"))):
        missing["peers"] = 'it needs pip install ".[peers]"'
    if find_spec("triton") is None:
        missing |= dict.fromkeys(("counts", "launches", "host"), "triton is not installed")
    default = ["cases"] if args.quick or args.cases else [name for name in SECTIONS if name != "sweep"]
    sections = args.sections or default
    if interpreting() and not set(sections) <= set(RUN_TRITON):
        raise InputError("TRITON_INTERPRET is set, and the interpreter's time is not a speed: unset it")
    for name in filter(missing.__contains__, sections):
        if args.sections:
            raise InputError(f"the section {name} cannot run: {missing[name]}")
        print(f"The section {name} is left out: {missing[name]}.")
    return [name for name in sections if name not in missing]


def run(args: Namespace) -> Record:
    device = pick_device(args.device)
    sections = choose_sections(args, device)
    precision = pick_precision(args.precision, device)
    setup = cases.make_setup(cases.TINY if args.tiny else cases.PAPER, device, precision, args.clips)
    if args.preset:
        setup = replace(setup, preset=args.preset)
        setup = replace(setup, frames=setup.config.batch.frames)
    check_outputs({RECORD: args.json})
    save = partial(Record.write, path=args.json) if args.json else None
    record = Record(describe_machine(setup), measure_ceilings(setup), save=save)
    usual = [name for name in CASES if not ((args.quick or args.preset) and name in RESIDUAL_CASES)]
    chosen = [CASES[name] for name in args.cases or usual]
    if device.type == "cpu" and not (args.tiny or args.preset or args.cases):
        chosen.insert(1, cases.SMALL_STEP)
    if args.quick or args.no_compile:
        chosen = [replace(case, contenders=cases.EAGER) for case in chosen]
    isolated = device.type == "cuda" and sys.platform == "linux"
    repeats = args.repeats or (3 if args.quick else 5)
    with TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.filterwarnings("error", ".* runs unfused")  # or the plain model would be timed as fused
        plan = Plan(setup=setup, repeats=repeats, record=record, scratch=Path(scratch), isolated=isolated)
        for section in sections:
            if section == "cases":
                with reusing_memory(device):  # as `train` does
                    measure_cases(chosen, plan)
            else:
                measure_section(section, plan)
    return record


def main(argv: list[str] | None = None) -> int:
    try:
        record = run(parse_arguments(argv))
    except (GaitFormerError, OSError) as error:
        print(f"bench/run.py: error: {error}", file=sys.stderr)
        return 1
    print(format_tables(record))
    return 1 if record["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
