"""Runs each piece of the benchmark, and each group of tests, where its failure harms no other.

On a GPU that takes a separate process: one bad memory access spoils every later call in a process, and a
kernel that hangs cannot be interrupted. This module does not import torch, because it also starts pytest, and
the tests must set TRITON_INTERPRET before triton is imported.
"""

import faulthandler
import json
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from unittest.mock import patch

from gaitformer.errors import GaitFormerError

ROOT = Path(__file__).resolve().parent.parent
Steps = Callable[[], Iterator[Any]]  # a generator function: each `yield` ends a step and gives its result
Outcomes = dict[str, str]  # for each test: "passed", "skipped", or why it failed
_COLLECTED, _STARTED = "collected", "it crashed or hung; the log says where"


class Failed(Exception):
    """One piece has raised, crashed or hung. The message says which."""


class OutOfTime(Exception):
    """The deadline has come, through no fault of the piece that was running."""


@dataclass(frozen=True, kw_only=True)
class Supervisor:
    """Starts workers and programs, and holds them to the time limits."""

    scratch: Path  # a folder for the files that they hand to each other
    isolated: bool = False  # whether each worker is a process. Only a process can be held to a limit
    patience: float = 600  # seconds, after which a step is taken to hang
    deadline: float = math.inf  # a value of `time.monotonic`
    log: Path | None = None  # where the processes print
    environment: dict[str, str] = field(default_factory=dict)

    def start(self, steps: Steps) -> "Worker":
        return ProcessWorker(steps, self) if self.isolated else Worker(steps)

    def run_module(self, *arguments: object, spare: float = 0) -> int | None:
        """Run `python -m ARGUMENTS`, and return its exit status.

        `spare` seconds before the deadline it gets SIGTERM, on which training saves, and the status is None.
        """
        command = [sys.executable, "-m", *map(str, arguments)]
        with (self.log or Path(os.devnull)).open("ab") as log:
            process = subprocess.Popen(
                command, cwd=ROOT, env=os.environ | self.environment, stdout=log, stderr=log
            )
        try:
            return process.wait(max(0, self.deadline - spare - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(spare / 4)
            return None
        finally:
            process.kill()


def _advance(steps: Iterator[Any]) -> Any:
    """Take one step. Return its result, or a `Failed` that another process can receive."""
    try:
        return next(steps)
    except GaitFormerError as error:
        return Failed(str(error))
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        return Failed(f"{type(error).__name__}: {first_line[:200]}")


class Worker:
    """Takes the steps of a generator, one on each request, in this process."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps()

    def step(self, patience: float) -> Any:
        self.begin()
        return self.finish(patience)

    def begin(self) -> None:
        self._result = _advance(self._steps)

    def ready(self) -> bool:
        return True

    def finish(self, patience: float) -> Any:
        """Wait up to `patience` seconds for the step's result. If it failed, close the worker and raise."""
        if isinstance(result := self._receive(patience), Failed):
            self.close()
            raise result
        return result

    @contextmanager
    def paused(self) -> Iterator[None]:
        yield

    def close(self) -> None:
        self._steps = iter(())

    def _receive(self, patience: float) -> Any:
        return self._result


class ProcessWorker(Worker):
    """Takes the steps in a new process."""

    def __init__(self, steps: Steps, supervisor: Supervisor) -> None:
        if time.monotonic() >= supervisor.deadline:
            raise OutOfTime
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._deadline, (self._pipe, theirs) = supervisor.deadline, context.Pipe()
        self._process: Any = context.Process(target=_serve, args=(steps, theirs, supervisor.log))
        with patch.dict(os.environ, supervisor.environment):
            self._process.start()
        theirs.close()

    def begin(self) -> None:
        with suppress(ConnectionError):  # `finish` reports that it has died
            self._pipe.send("next")

    def ready(self) -> bool:
        return self._pipe.poll()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._signal(signal.SIGCONT)

    def close(self) -> None:
        if not self._pipe.closed:
            self._signal(signal.SIGKILL)
            self._process.kill()
            self._process.join(10)
            self._pipe.close()

    def _signal(self, number: int) -> None:
        """Signal the worker's process group, which includes torch.compile's compilers."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _receive(self, patience: float) -> Any:
        left = self._deadline - time.monotonic()
        if left <= 0 or not self._pipe.poll(min(patience, left)):
            if left <= patience:
                raise OutOfTime
            return Failed("it hung, and was stopped")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(10)
            return Failed(f"its process died, with exit status {self._process.exitcode}")


def _serve(steps: Steps, pipe: Connection, log: Path | None) -> None:
    os.setpgid(0, 0)
    if log:
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    generator = steps()
    with suppress(EOFError):
        while pipe.recv():
            pipe.send(_advance(generator))


def collect_tests(supervisor: Supervisor, arguments: list[str]) -> tuple[list[str], Outcomes]:
    """The tests that pytest's `arguments` select, and the files that it cannot import."""
    found = _pytest(supervisor, ["--collect-only", "-qq", *arguments], [])
    tests = [test for test, outcome in found.items() if outcome == _COLLECTED]
    return tests, {file: outcome for file, outcome in found.items() if outcome != _COLLECTED}


def run_tests(supervisor: Supervisor, tests: list[str], processes: int) -> Iterator[Outcomes]:
    """Run `tests` in groups, and yield each group's outcomes. A test that there is no time for has none."""
    count = 1 if processes == 1 else 2 * processes
    groups = [tests[n * len(tests) // count : (n + 1) * len(tests) // count] for n in range(count)]
    with ThreadPoolExecutor(processes) as pool:
        for group in as_completed([pool.submit(_run_group, supervisor, group) for group in groups]):
            yield group.result()


def _run_group(supervisor: Supervisor, tests: list[str]) -> Outcomes:
    """After a test fails, crashes or hangs, the rest go on in a new process."""
    outcomes: Outcomes = {}
    while (left := [x for x in tests if x not in outcomes]) and time.monotonic() < supervisor.deadline:
        files = dict.fromkeys(test.partition("::")[0] for test in left)
        new = _pytest(supervisor, ["-x", *files], left)
        if time.monotonic() >= supervisor.deadline:
            return outcomes | {test: outcome for test, outcome in new.items() if outcome != _STARTED}
        outcomes |= {x: new[x] for x in left if x in new} or dict.fromkeys(left, "pytest did not start it")
    return outcomes


def _pytest(supervisor: Supervisor, arguments: list[str], wanted: list[str]) -> Outcomes:
    folder = Path(mkdtemp(dir=supervisor.scratch))
    (folder / "wanted").write_text(json.dumps(wanted))
    (folder / "outcomes").touch()
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
    supervisor.run_module("bench.workers", folder, 2 * supervisor.patience, *options, *arguments)
    return dict(map(json.loads, (folder / "outcomes").read_text().splitlines()))


class _PytestPlugin:
    """Runs the wanted tests, and writes a line for each event, so that a crash loses no outcome."""

    def __init__(self, folder: Path, patience: float) -> None:
        self._folder, self._patience = folder, patience
        self._log = os.dup(2)  # pytest is about to capture it
        faulthandler.enable(self._log)

    def _note(self, test: str, outcome: str) -> None:
        with (self._folder / "outcomes").open("a") as file:
            file.write(json.dumps([test, outcome]) + "\n")

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self._note(report.nodeid, _cause(report))

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        if wanted := set(json.loads((self._folder / "wanted").read_text())):
            items[:] = [item for item in items if item.nodeid in wanted]
        else:
            for item in items:
                self._note(item.nodeid, _COLLECTED)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._note(nodeid, _STARTED)
        self._outcome = "passed"
        faulthandler.dump_traceback_later(self._patience, exit=True, file=self._log)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if not report.passed and self._outcome in ("passed", "skipped"):
            self._outcome = _cause(report) if report.failed else "skipped"

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._note(nodeid, self._outcome)


def _cause(report: Any) -> str:
    errors = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
    return errors[0][:200] if errors else "failed"


if __name__ == "__main__":
    import pytest

    os.environ.update(OMP_NUM_THREADS="1", PYTEST_ADDOPTS="")
    sys.exit(pytest.main(sys.argv[3:], [_PytestPlugin(Path(sys.argv[1]), float(sys.argv[2]))]))
