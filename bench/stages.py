"""The stages of bench/gpu.py. Each adds to the record what it measures, and each piece of it that fails."""

import os
import re
import subprocess
import sys
import time
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from bench.cases import CASES
from bench.measure import measure_cases
from bench.plan import Plan
from bench.record import Recorder
from bench.sections import RUN_TRITON, run_section
from bench.shards import ROOT, Outcomes, Shards
from bench.training import open_store, train_and_score
from bench.work import Contender
from bench.workers import OutOfTime
from gait_kernels import settings
from gaitformer.cores import cores

WHEELS = ROOT / "wheels"
TUNED_FILE = settings.SHIPPED.name
HEADLINE: dict[str, Sequence[Contender]] = {
    "tpa": CASES["tpa"].contenders,
    "training_step": ("reference", "compiled", "fused"),
}
# From this second on, a rival that is still compiling no longer holds up the figures of the others.
_HEADLINE_SECONDS = 120
_LARGE_TESTS = "tests/kernels/test_large_tensors.py"  # each takes half of an H100's memory
_REAL_DATA_TEST = "tests/training/test_fused_training.py::test_on_casia_b"


class LeftOut(Exception):
    """This machine cannot run the stage. The message says what it lacks."""


@dataclass(frozen=True)
class Visit:
    """One call of bench/gpu.py. Its plan's deadline is that of the present stage."""

    plan: Plan
    record: Recorder
    started: float
    out: Path
    data: Path | None = None
    run: Path | None = None
    steps: int | None = None

    @property
    def rehearsing(self) -> bool:
        return self.plan.setup.device.type != "cuda"

    def with_environment(self, **variables: str) -> "Visit":
        return replace(self, plan=replace(self.plan, environment=self.plan.environment | variables))


def _measure(visit: Visit, wanted: Mapping[str, Sequence[Contender]], soon: float) -> None:
    """Cases go together so that their rivals compile side by side, which a small machine has no room for."""
    names, together = list(wanted), 4 if cores() >= 8 or visit.rehearsing else 1
    for first in range(0, len(names), together):
        group = {name: wanted[name] for name in names[first : first + together]}
        measure_cases(group, visit.plan, visit.record, soon)


def headline(visit: Visit) -> None:
    _measure(visit, HEADLINE, visit.started + _HEADLINE_SECONDS)


def tuned_headline(visit: Visit) -> None:
    if not (tuned := visit.out / TUNED_FILE).exists():
        raise LeftOut("the sweep has written no settings")
    headline(replace(visit, started=time.monotonic()).with_environment(**{settings.VARIABLE: str(tuned)}))


def cases(names: Sequence[str], visit: Visit) -> None:
    halfway = (time.monotonic() + visit.plan.deadline) / 2
    _measure(visit, {name: CASES[name].contenders for name in names}, halfway)


def section(name: str, visit: Visit) -> None:
    if name == "commands":
        _require_packages(visit)
    if visit.rehearsing and name in RUN_TRITON:
        visit = visit.with_environment(TRITON_INTERPRET="1")
    run_section(name, visit.plan, visit.record)


def run_tests(visit: Visit, title: str, arguments: Sequence[str], processes: int | None = None) -> None:
    plan, record = visit.plan, visit.record
    assert plan.log is not None
    shards = Shards(plan.scratch, plan.log, 2 * plan.patience, plan.deadline, plan.environment)
    tests, broken = shards.collect(arguments)
    counts = {"passed": 0, "skipped": 0, "failed": 0, "not run": len(tests) + len(broken)}

    def note(outcomes: Outcomes) -> None:
        for test, outcome in outcomes.items():
            kind = outcome if outcome in ("passed", "skipped") else "failed"
            counts.update({kind: counts[kind] + 1, "not run": counts["not run"] - 1})
            if kind == "failed":
                record.fail(test, outcome)
        record.add("tests", {title: counts})

    note(broken)
    for outcomes in shards.run(tests, processes or min(cores(), 12)):
        note(outcomes)
    if counts["not run"] or time.monotonic() > plan.deadline:
        raise OutOfTime
    if not tests:
        record.fail(title, "pytest found no test; the log says why")


def bare_tests() -> list[str]:
    """The kernel tests that need no package but pytest, and little of the card's memory."""
    files = sorted((ROOT / "tests/kernels").glob("test_*.py"))
    bare = [str(path.relative_to(ROOT)) for path in files if "hypothesis" not in path.read_text("utf-8")]
    apart = (_LARGE_TESTS, "tests/kernels/test_compiler.py")
    return [path for path in bare if path not in apart]


def kernel_tests(visit: Visit) -> None:
    run_tests(visit, "Kernels", bare_tests())


def large_tests(visit: Visit) -> None:
    run_tests(visit, "Large tensors", [_LARGE_TESTS], processes=1)


def all_tests(visit: Visit) -> None:
    _require_packages(visit, "hypothesis")
    run_tests(visit, "All others", ["tests", "--ignore", _LARGE_TESTS])


def real_data_test(visit: Visit) -> None:
    _require_packages(visit)
    if visit.data is None:
        raise LeftOut("it needs --data")
    visit = visit.with_environment(GAITFORMER_CASIA_B=str(open_store(visit.plan, visit.data)))
    run_tests(visit, "Fused training on real frames", [_REAL_DATA_TEST], processes=1)


def training(visit: Visit) -> None:
    _require_packages(visit)
    if _REAL_DATA_TEST in visit.record.content.get("failures", {}):
        raise LeftOut("fused training has failed its test on real frames")
    train_and_score(visit.plan, visit.record, visit.data, visit.run, visit.steps)


def _require_packages(visit: Visit, *others: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    wanted = {*others, *(re.split(r"[^\w-]", line)[0] for line in project["dependencies"])} - {"nvtx"}
    _install_wheels(visit.plan.scratch / "site")
    # OpenCV comes under four names.
    missing = sorted(x for x in wanted - _installed() if not ("opencv" in x and find_spec("cv2")))
    if missing:
        raise LeftOut(f"it needs {' '.join(missing)}, installed or in wheels/ (see `make wheels`)")


def _installed() -> set[str]:
    return {(package.name or "").lower().replace("_", "-") for package in distributions()}


@cache
def _install_wheels(target: Path) -> None:
    """A machine without a network takes the packages that it lacks from wheels/, into `target` alone."""
    present = _installed()
    if new := [
        x for x in WHEELS.glob("*.whl") if x.name.split("-")[0].lower().replace("_", "-") not in present
    ]:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
        subprocess.check_call([*pip, "--target", target, *new])
        sys.path.append(str(target))
        os.environ["PYTHONPATH"] += f"{os.pathsep}{target}"
