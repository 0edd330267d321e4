"""Test, time and tune the kernels on a GPU, from a bare checkout and within a time limit.

Each part first checks the stem against the reference. The headline is TPA and a training step, against eager
PyTorch and torch.compile. Results are written as they come. A test or a contender that fails or hangs is
recorded, and the rest goes on.

parts, each sized for one call:
  first       (the default) the headline, the kernel tests, the commands, each kernel, a step's stages
  tune        try other launch settings, and write the best to DIR/tuned.json; then the headline with them
  tests       all the tests
  models      TPA, the step and embedding against every rival; scaling; micro-batching
  residual    GaitBase and DeepGaitV2: a step and embedding, against eager PyTorch and torch.compile
  operations  each single operation against every rival
  train       train the presets casiab and casiab-plus on --data, each for half the time, and score them

examples:
  python bench/gpu.py --out runs/gpu
  python bench/gpu.py train --data data/casia-b --out runs/gpu-train
"""

import json
import os
import re
import signal
import subprocess
import sys
import time
import tomllib
import traceback
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

if __name__ == "__main__":  # measure this checkout, whether or not it is installed, in its workers too
    sys.path[:1] = [str(Path(__file__).resolve().parent.parent / folder) for folder in ("", "kernels")]
    os.environ["PYTHONPATH"] = os.pathsep.join([*sys.path[:2], *filter(None, [os.environ.get("PYTHONPATH")])])

import torch

from bench import workers
from bench.cases import (
    CASES,
    COMPILED,
    MODEL_CASES,
    OPERATION_CASES,
    PAPER,
    RESIDUAL_CASES,
    TINY,
    Case,
    make_setup,
)
from bench.measure import Plan, check_each, describe_machine, measure_cases, measure_ceilings, run_jobs
from bench.report import Record, format_tables, plot, write_tuned
from bench.run import RUN_TRITON, measure_section
from bench.workers import ROOT, Failed, OutOfTime
from gait_kernels import settings
from gait_kernels.backend import WITHOUT_WGMMA, compute_capability, interpreting
from gaitformer.runtime.cores import cores
from gaitformer.runtime.devices import pick_precision
from gaitformer.runtime.outputs import write_atomically

HEADLINE = [CASES["tpa"], replace(CASES["training_step"], contenders=("reference", *COMPILED, "fused"))]
STEM_CASES = [replace(CASES[name], most_clips=16) for name in ("stem", "stem_on_pairs")]
_HEADLINE_SECONDS = 150  # from then on, a rival that is still compiling no longer holds up the others
_ENDING_SECONDS = 15  # kept back for starting Python, and for the plot
_SCORING_SECONDS = 60
_PATIENCE = 150  # seconds; well over the time that Triton takes to compile the model's kernels
_LARGE_TESTS = "tests/kernels/test_large_tensors.py"  # each takes half of an H100's memory
_REAL_DATA_TESTS = "tests/training/test_fused_training.py::test_a_preset_on_casia_b"


class LeftOut(Exception):
    """This machine cannot run the stage. The message says what it lacks."""


@dataclass(frozen=True, kw_only=True)
class Visit(Plan):
    """One call of this command. A stage gets a copy whose deadline is the stage's own."""

    args: Namespace
    started: float  # a value of `time.monotonic`

    def with_environment(self, **variables: str) -> "Visit":
        return replace(self, environment=self.environment | variables)


def compete(cases: dict[str, Case], visit: Visit) -> None:
    measure_cases(list(cases.values()), visit, soon=(time.monotonic() + visit.deadline) / 2)


def agreement(visit: Visit) -> None:
    """If the stem is wrong on Hopper and right without wgmma, all later stages run without that."""
    if not (problem := _check_stems(visit)):
        return
    visit.record.fail("the stem", problem)
    if compute_capability(visit.setup.device) == 90 and not _check_stems(
        visit.with_environment(**{WITHOUT_WGMMA: "1"})
    ):
        visit.environment[WITHOUT_WGMMA] = "1"
        visit.record.machine["fused_path"] += f", with {WITHOUT_WGMMA}=1"


def _check_stems(visit: Visit) -> str | None:
    """Return what is wrong with the stem, if anything."""
    with closing(visit.start(partial(check_each, STEM_CASES, visit.setup))) as worker:
        try:
            worker.step(visit.patience)
        except Failed as failure:
            return str(failure)
    return None


def headline(visit: Visit) -> None:
    measure_cases(HEADLINE, visit, soon=visit.started + _HEADLINE_SECONDS)


def tuned_headline(visit: Visit) -> None:
    if not (tuned := visit.args.out / settings.SHIPPED.name).exists():
        raise LeftOut("the sweep has written no settings")
    headline(replace(visit, started=time.monotonic()).with_environment(**{settings.VARIABLE: str(tuned)}))


def section(name: str, visit: Visit) -> None:
    if name == "commands":
        _require_packages()
    in_interpreter = visit.args.rehearse and name in RUN_TRITON
    measure_section(name, visit.with_environment(TRITON_INTERPRET="1") if in_interpreter else visit)


def run_tests(title: str, arguments: list[str], visit: Visit, processes: int | None = None) -> None:
    tests, broken = workers.collect_tests(visit, arguments)
    counts = {"Passed": 0, "Skipped": 0, "Failed": 0, "Not run": len(tests) + len(broken)}

    def note(outcomes: workers.Outcomes) -> None:
        for test, outcome in outcomes.items():
            kind = outcome.title() if outcome in ("passed", "skipped") else "Failed"
            counts.update({kind: counts[kind] + 1, "Not run": counts["Not run"] - 1})
            if kind == "Failed":
                visit.record.fail(test, outcome)
        visit.record.add("tests", [{"Tests": title, **counts}])

    note(broken)
    for outcomes in workers.run_tests(visit, tests, processes or min(cores(), 12)):
        note(outcomes)
    if counts["Not run"] or time.monotonic() > visit.deadline:
        raise OutOfTime
    if not tests:
        raise Failed("pytest found no test; the log says why")


def bare_tests() -> list[str]:
    """The kernels' and the graph's tests that need no package but pytest, and little of the card's memory."""
    files = [ROOT / "tests/training/test_replay.py", *sorted((ROOT / "tests/kernels").glob("test_*.py"))]
    bare = [str(path.relative_to(ROOT)) for path in files if "hypothesis" not in path.read_text("utf-8")]
    return [path for path in bare if path not in (_LARGE_TESTS, "tests/kernels/test_compiler.py")]


def other_tests(visit: Visit) -> None:
    _require_packages("hypothesis")
    run_tests("All others", ["tests", "--ignore", _LARGE_TESTS], visit)


def real_frames(visit: Visit) -> None:
    _require_packages()
    if visit.args.data is None:
        raise LeftOut("it needs --data")
    from bench.commands import open_store

    store = open_store(visit.setup, visit.scratch, visit.args.data)
    visit = visit.with_environment(GAITFORMER_CASIA_B=str(store))
    run_tests("Fused training on real frames", [_REAL_DATA_TESTS], visit, processes=1)


def training(preset: str, visit: Visit) -> None:
    """A --run that exists is continued, to --steps or to the number of steps that it began with."""
    _require_packages()
    if any(row["Failed"] == f"{_REAL_DATA_TESTS}[{preset}]" for row in visit.record["failures"]):
        raise LeftOut("fused training has failed its test on real frames")
    from bench.commands import open_store, training_options
    from gaitformer.training.checkpoint import read_header

    args, scores = visit.args, visit.scratch / "scores.json"
    run = Path(f"{args.run or visit.scratch / 'trained'}{preset.removeprefix('casiab')}")
    store = open_store(visit.setup, visit.scratch, args.data)
    steps = args.steps or (
        saved.config.steps if (saved := read_header(run)) else _steps_that_fit(preset, visit)
    )
    shared = ["--data", store, "--fused", "--device", visit.setup.device]
    options = [*training_options(visit.setup, preset), "--out", run, "--resume", "--steps", steps, *shared]
    if visit.run_module("gaitformer", "train", *options, spare=_SCORING_SECONDS):
        raise Failed("`gaitformer train` failed; the log says why")
    if visit.run_module("gaitformer", "eval", run, "--json", scores, *shared) != 0:
        raise Failed("`gaitformer eval` failed or ran out of time; the log says which")
    result = json.loads(scores.read_bytes())
    tested = f"subjects {result['test_subjects']}" if args.data else "synthetic walkers"
    row = {"Preset": preset, "Tested on": tested, "Steps": result["step"], "Planned": steps}
    visit.record.add("training", [row | {f"Rank-1 {name}": x for name, x in result["rank1"].items()}])


def _steps_that_fit(name: str, visit: Visit) -> int:
    """The learning rate's schedule needs the number of steps beforehand, so a short run measures the rate."""
    from bench.commands import training_rate
    from gaitformer.config.files import load_config

    short = partial(training_rate, visit.setup, visit.scratch, visit.args.data, name)
    measured = len(visit.record["rate"])
    run_jobs("rate", {f"a short run of {name}": short}, visit)
    if len(visit.record["rate"]) == measured:
        raise Failed("the short run has failed")
    preset, seconds = load_config(name), visit.deadline - time.monotonic() - _SCORING_SECONDS
    clips = 0.85 * visit.record["rate"][-1]["Clips/s"] * seconds  # the rest is for starting and saving
    steps = int(clips / preset.batch.subjects / preset.batch.sequences)
    return max(1, min(steps, 20 if visit.args.rehearse else preset.steps))


def _installed() -> set[str]:
    return {(package.name or "").lower().replace("_", "-") for package in distributions()}


def _install_wheels(target: Path) -> None:
    """A machine without a network takes the packages that it lacks from wheels/, into `target` alone."""
    present, wheels = _installed(), (ROOT / "wheels").glob("*.whl")
    if new := [x for x in wheels if x.name.split("-")[0].lower().replace("_", "-") not in present]:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", target, *new], check=False)  # a stage names what is still missing
        sys.path.append(str(target))
        os.environ["PYTHONPATH"] = os.pathsep.join([os.environ.get("PYTHONPATH", "."), str(target)])


def _require_packages(*others: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    wanted = {*others, *(re.split(r"[^\w-]", line)[0] for line in project["dependencies"])} - {"nvtx"}
    # OpenCV comes under four names.
    if missing := sorted(x for x in wanted - _installed() if not ("opencv" in x and find_spec("cv2"))):
        raise LeftOut(f"it needs {' '.join(missing)}, installed or in wheels/ (see `make wheels`)")


Stage = tuple[Callable[[Visit], None], float]  # and the largest share that it may take of the time left
OPENING: dict[str, Stage] = {"agreement": (agreement, 0.3)}  # of every part
PARTS: dict[str, dict[str, Stage]] = {
    "first": {
        "headline": (headline, 0.7),
        "kernel tests": (lambda visit: run_tests("Kernels", bare_tests(), visit), 0.45),
        "commands": (partial(section, "commands"), 0.7),
        "kernels": (partial(section, "kernels"), 0.8),
        "breakdown": (partial(section, "breakdown"), 1),
    },
    "tune": {"sweep": (partial(section, "sweep"), 0.6), "headline, tuned": (tuned_headline, 1)},
    "tests": {
        "large tests": (partial(run_tests, "Large tensors", [_LARGE_TESTS], processes=1), 0.3),
        "other tests": (other_tests, 1),
    },
    "models": {
        "models": (partial(compete, MODEL_CASES), 0.85),
        "scaling": (partial(section, "scaling"), 0.7),
        "micro_batch": (partial(section, "micro_batch"), 1),
    },
    "residual": {"residual": (partial(compete, RESIDUAL_CASES), 1)},
    "operations": {"operations": (partial(compete, OPERATION_CASES), 1)},
    "train": {
        "real frames": (real_frames, 0.25),
        "casiab": (partial(training, "casiab"), 0.5),
        "casiab-plus": (partial(training, "casiab-plus"), 1),
    },
}


def run_stage(name: str, stage: Stage, visit: Visit) -> str:
    """Return the stage's status. Whatever it started has ended by then."""
    (run, share), now, failures = stage, time.monotonic(), visit.record["failures"]
    try:
        run(replace(visit, deadline=now + share * (visit.deadline - now)))
    except LeftOut as reason:
        return f"left out: {reason}"
    except OutOfTime:
        return "out of time"
    except Exception as error:
        traceback.print_exc()
        visit.record.fail(name, f"{type(error).__name__}: {error}")
    return "passed" if visit.record["failures"] == failures else "failed in part"


def _absolute(path: str) -> Path:
    """The programs that this command starts run in the checkout's root."""
    return Path(path).resolve()


def parse_arguments(argv: list[str] | None) -> Namespace:
    parser = ArgumentParser("bench/gpu.py", description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("part", nargs="?", choices=PARTS, default="first")
    add("--out", type=_absolute, required=True, metavar="DIR", help="a new or empty folder")
    add("--minutes", type=float, metavar="M", help="the time limit (default: 9; to rehearse, 60)")
    add("--rehearse", action="store_true", help="run on the CPU, in bf16 at toy sizes")
    add("--data", type=_absolute, metavar="PATH", help="train: CASIA-B, as a store or a source")
    add("--run", type=_absolute, metavar="RUN", help="train: keep or continue the runs RUN and RUN-plus")
    add("--steps", type=int, metavar="N", help="train: by default, as many as fit the time")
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


def save(out: Path, record: Record) -> None:
    record.write(out / "gpu.json")
    write_atomically(out / "report.md", format_tables(record).encode() + b"\n")
    if record["sweep"]:
        write_tuned(record, out / settings.SHIPPED.name)


def main(argv: list[str] | None = None) -> int:
    started, args = time.monotonic(), parse_arguments(argv)
    size, device = (TINY, torch.device("cpu")) if args.rehearse else (PAPER, torch.device("cuda"))
    setup = make_setup(size, device, "bf16" if args.rehearse else pick_precision("auto", device))
    record = Record(describe_machine(setup), measure_ceilings(setup), save=partial(save, args.out))
    stages = OPENING | PARTS[args.part]
    record.add("stages", [{"Stage": name, "Status": "not run"} for name in stages])
    environment = {"PYTHONUNBUFFERED": "1", "KINETO_LOG_LEVEL": "99"}
    environment["TORCHINDUCTOR_COMPILE_THREADS"] = str(max(1, min(8, cores() // 2)))
    with TemporaryDirectory() as scratch:
        _install_wheels(Path(scratch, "site"))
        visit = Visit(
            args=args,
            started=started,
            setup=setup,
            repeats=1 if args.rehearse else 5,
            record=record,
            together=4 if cores() >= 8 or args.rehearse else 1,
            scratch=Path(scratch),
            isolated=True,
            patience=_PATIENCE,
            deadline=started + 60 * args.minutes - _ENDING_SECONDS,
            log=args.out / "log.txt",
            environment=environment | ({"CUDA_VISIBLE_DEVICES": ""} if args.rehearse else {}),
        )
        for name, stage in stages.items():
            record.add("stages", [{"Stage": name, "Status": "stopped"}])
            status, second = run_stage(name, stage, visit), round(time.monotonic() - started)
            record.add("stages", [{"Stage": name, "Status": status, "Ended at second": second}])
            print(f"{name}, by second {second}: {status}", flush=True)
        if record["cases"] and find_spec("matplotlib"):
            plot(record, args.out / "plot.png")
    print(f"\n{format_tables(record)}\n\nThe results and the log are in {args.out}")
    statuses = [row["Status"] for row in record["stages"]]
    return 0 if "passed" in statuses and all(x.startswith(("passed", "left out")) for x in statuses) else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the workers are stopped too
    sys.exit(main())
