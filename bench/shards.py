"""Runs tests in several pytest processes, with no plugin but its own.

A test that fails, crashes or hangs is recorded, and the tests after it go on in a new process: on a GPU, one
bad memory access would fail them all.
"""

import faulthandler
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
_OPTIONS = ["-q", "--tb=short", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
_STARTED = "it crashed or hung; the log says where"
Outcomes = dict[str, str]  # by test: "passed", "skipped", or why it failed


@dataclass(frozen=True)
class Shards:
    scratch: Path
    log: Path
    patience: float  # seconds for one test
    deadline: float  # a value of `time.monotonic`
    environment: dict[str, str]

    def collect(self, arguments: Sequence[str]) -> tuple[list[str], Outcomes]:
        """The tests, and the files that cannot be collected."""
        found = self._pytest("collected", ["--collect-only", "-qq", *arguments], None)
        return [test for test, why in found.items() if not why], {
            test: why for test, why in found.items() if why
        }

    def run(self, tests: list[str], processes: int) -> Iterator[Outcomes]:
        """Each shard's outcomes, as it ends. A test that the deadline leaves no time for has none."""
        count = 1 if processes == 1 else 2 * processes
        shards = [tests[n * len(tests) // count : (n + 1) * len(tests) // count] for n in range(count)]
        with ThreadPoolExecutor(processes) as pool:
            for shard in as_completed([pool.submit(self._run_shard, *pair) for pair in enumerate(shards)]):
                yield shard.result()

    def _run_shard(self, number: int, tests: list[str]) -> Outcomes:
        outcomes: Outcomes = {}
        while (left := [test for test in tests if test not in outcomes]) and time.monotonic() < self.deadline:
            files = list(dict.fromkeys(test.partition("::")[0] for test in left))
            new = self._pytest(f"shard-{number}", ["-x", *files], left)
            if time.monotonic() >= self.deadline:
                return outcomes | {test: why for test, why in new.items() if why != _STARTED}
            outcomes |= {test: new[test] for test in left if test in new} or dict.fromkeys(
                left, "pytest did not start it"
            )
        return outcomes

    def _pytest(self, name: str, arguments: list[str], wanted: list[str] | None) -> Outcomes:
        (notes := self.scratch / f"{name}.jsonl").write_text("")
        command = [sys.executable, "-m", "bench.shards", notes, str(self.patience), *_OPTIONS, *arguments]
        environment = os.environ | self.environment | {"OMP_NUM_THREADS": "1", "PYTEST_ADDOPTS": ""}
        with self.log.open("ab") as log, suppress(subprocess.TimeoutExpired):
            options: dict[str, Any] = {"cwd": ROOT, "env": environment, "stdout": log, "stderr": log}
            timeout = max(0, self.deadline - time.monotonic())
            subprocess.run(
                list(map(str, command)), input=json.dumps(wanted).encode(), timeout=timeout, **options
            )
        return dict(map(json.loads, notes.read_text().splitlines()))


class _Plugin:
    """Writes a line for each event, so that what a process did is known however it ends."""

    def __init__(self, notes: Path, patience: float, wanted: list[str] | None) -> None:
        self._notes, self._patience, self._wanted = notes, patience, wanted
        self._log = os.dup(2)  # pytest is about to capture it
        self._outcome = ""
        faulthandler.enable(self._log)

    def _note(self, test: str, outcome: str) -> None:
        with self._notes.open("a") as file:
            file.write(json.dumps([test, outcome]) + "\n")

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self._note(report.nodeid, _cause(report))

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        if self._wanted is not None:
            wanted = set(self._wanted)
            items[:] = [item for item in items if item.nodeid in wanted]

    def pytest_collection_finish(self, session: Any) -> None:
        for item in session.items if self._wanted is None else ():
            self._note(item.nodeid, "")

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

    plugin = _Plugin(Path(sys.argv[1]), float(sys.argv[2]), json.load(sys.stdin))
    sys.exit(pytest.main(sys.argv[3:], [plugin]))
