"""Tests, times and tunes the kernels on a GPU, from a bare checkout and within a time limit.

The headline comes first: TPA and a training step, against eager PyTorch and torch.compile. Results are
written as they come. A test or a path that fails or hangs is recorded, and the rest goes on.

parts, each sized for one call:
  first       (the default) the headline, the kernel tests, the commands, each kernel, a step's stages
  tune        other launch settings, into DIR/tuned.json; then the headline with them
  tests       all the tests
  models      TPA, the step and embedding against every rival; scaling; micro-batching
  operations  each single operation against every rival
  train       the casiab preset on --data, for as long as there is time; then its rank-1

example:
  python bench/gpu.py --out runs/gpu
  python bench/gpu.py train --data data/casia-b --out runs/gpu-train
"""

import os
import signal
import sys
import time
import traceback
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

if __name__ == "__main__":  # measure this checkout, whether or not it is installed, in its workers too
    sys.path[:1] = [str(Path(__file__).resolve().parent.parent / folder) for folder in ("", "kernels")]
    os.environ["PYTHONPATH"] = os.pathsep.join([*sys.path[:2], *filter(None, [os.environ.get("PYTHONPATH")])])

import torch

from bench import stages
from bench.cases import MODEL_CASES, OPERATION_CASES
from bench.plan import Plan, Size, make_setup
from bench.record import Recorder, write_json
from bench.stages import LeftOut, Visit
from bench.tables import format_tables
from bench.tuning import TUNED, tuned_file
from bench.workers import OutOfTime
from gait_kernels.backend import interpreting
from gaitformer.cores import cores
from gaitformer.devices import pick_precision
from gaitformer.outputs import write_atomically

_ENDING_SECONDS = 15  # kept back for starting Python, and for the plot
_PATIENCE = 150  # seconds; well over the time that Triton takes to compile the model's kernels


class Stage(NamedTuple):
    name: str
    run: Callable[[Visit], None]
    share: float  # the most that it may take of the time that is left


def _section(name: str, share: float) -> Stage:
    return Stage(name, partial(stages.section, name), share)


PARTS = {
    "first": [
        Stage("headline", stages.headline, 0.7),
        Stage("kernel tests", stages.kernel_tests, 0.45),
        _section("commands", 0.7),
        _section("kernels", 0.8),
        _section("breakdown", 1),
    ],
    "tune": [_section("sweep", 0.6), Stage("headline, tuned", stages.tuned_headline, 1)],
    "tests": [Stage("large tests", stages.large_tests, 0.3), Stage("all tests", stages.all_tests, 1)],
    "models": [
        Stage("models", partial(stages.cases, list(MODEL_CASES)), 0.85),
        _section("scaling", 0.7),
        _section("micro_batch", 1),
    ],
    "operations": [Stage("operations", partial(stages.cases, list(OPERATION_CASES)), 1)],
    "train": [Stage("real frames", stages.real_data_test, 0.25), Stage("training", stages.training, 1)],
}


def parse_arguments(argv: list[str] | None) -> Namespace:
    parser = ArgumentParser("bench/gpu.py", description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=PARTS, default="first")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--minutes", type=float, metavar="M", help="the time limit (default: 9; to rehearse, 60)"
    )
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, at toy sizes")
    parser.add_argument("--data", type=Path, metavar="PATH", help="train: CASIA-B, as a store or a source")
    parser.add_argument("--run", type=Path, metavar="RUN", help="train: keep the run here, or continue it")
    parser.add_argument("--steps", type=int, metavar="N", help="train: default, as many as fit the time")
    args = parser.parse_args(argv)
    args.minutes = (60 if args.rehearse else 9) if args.minutes is None else args.minutes
    if not (1 <= args.minutes <= 10_000 and (args.steps is None or args.steps >= 1)):
        parser.error("--minutes must be from 1 to 10,000, and --steps at least 1")
    if args.out.exists() and (not args.out.is_dir() or any(args.out.iterdir())):
        parser.error(f"{args.out} is not an empty folder")
    if args.part != "train" and (args.data or args.run or args.steps):
        parser.error("--data, --run and --steps belong to the part `train`")
    if args.part == "train" and not (args.data.exists() if args.data else args.rehearse):
        parser.error(f"{args.data} does not exist" if args.data else "the part `train` needs --data")
    if interpreting():
        parser.error("TRITON_INTERPRET is set, and the interpreter's time is not a speed: unset it")
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no GPU; --rehearse runs on the CPU")
    return args


def save(out: Path, record: dict[str, Any]) -> None:
    write_json(out / "gpu.json", record)
    write_atomically(out / "report.md", format_tables(record).encode() + b"\n")
    if record.get("sweep"):
        write_json(out / stages.TUNED_FILE, tuned_file(record), TUNED)


def run_stage(stage: Stage, visit: Visit) -> str:
    """Returns its status. Whatever it started has ended by then."""
    start, failures = time.monotonic(), dict(visit.record.content.get("failures", {}))
    deadline = start + stage.share * (visit.plan.deadline - start)
    try:
        stage.run(replace(visit, plan=replace(visit.plan, deadline=deadline)))
    except LeftOut as reason:
        return f"left out: {reason}"
    except OutOfTime:
        return "out of time"
    except Exception as error:
        traceback.print_exc()
        visit.record.fail(stage.name, f"{type(error).__name__}: {error}")
    return "passed" if visit.record.content.get("failures", {}) == failures else "failed in part"


def main(argv: list[str] | None = None) -> int:
    started, args = time.monotonic(), parse_arguments(argv)
    device, out = torch.device("cpu" if args.rehearse else "cuda"), args.out.resolve()
    size: Size = "tiny" if args.rehearse else "oumvlp"
    precision = pick_precision("auto", device)
    environment = {"PYTHONUNBUFFERED": "1", "KINETO_LOG_LEVEL": "99"}
    environment["TORCHINDUCTOR_COMPILE_THREADS"] = str(max(1, min(8, cores() // 2)))
    if args.rehearse:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with TemporaryDirectory() as scratch:
        plan = Plan(
            make_setup(size, device, precision),
            size,
            repeats=1 if args.rehearse else 5,
            scratch=Path(scratch),
            isolated=True,
            patience=_PATIENCE,
            deadline=started + 60 * args.minutes - _ENDING_SECONDS,
            log=out / "log.txt",
            environment=environment,
        )
        record = Recorder(plan, precision, partial(save, out))
        data, run = (path and path.resolve() for path in (args.data, args.run))
        visit = Visit(plan, record, started, out, data, run, args.steps)
        record.add("stages", {stage.name: {"status": "not run"} for stage in PARTS[args.part]})
        for stage in PARTS[args.part]:
            record.add("stages", {stage.name: {"status": "stopped"}})
            status, seconds = run_stage(stage, visit), time.monotonic() - started
            record.add("stages", {stage.name: {"status": status, "ended_at_second": round(seconds)}})
            print(f"{stage.name}, by second {seconds:.0f}: {status}", flush=True)
    if "cases" in record.content and find_spec("matplotlib"):
        from bench.plot import plot

        plot(record.content, out / "plot.png")
    print(f"\n{format_tables(record.content)}\n\nThe results and the log are in {out}")
    statuses = [stage["status"] for stage in record.content["stages"].values()]
    return 0 if "passed" in statuses and all(x.startswith(("passed", "left out")) for x in statuses) else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the workers are stopped too
    sys.exit(main())
