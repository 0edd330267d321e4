"""Runs a piece of the benchmark where its failure harms no other piece.

On a GPU that takes a process of its own: one bad memory access spoils every later call in a process, and a
kernel that hangs cannot be interrupted.
"""

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

from gaitformer.errors import GaitFormerError


class Failed(Exception):
    """One piece has raised, crashed or hung. The message says which."""


class OutOfTime(Exception):
    """The deadline has come. It is not the fault of the piece that was running."""


def _attempt(host: Any, method: str, arguments: tuple[Any, ...]) -> tuple[Any, str | None]:
    try:
        return getattr(host, method)(*arguments), None
    except GaitFormerError as error:
        return None, str(error)
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        return None, f"{type(error).__name__}: {first_line[:200]}"


class Worker:
    """Calls the methods of `host`, here. `begin` and `finish` are the two halves of `call`."""

    def __init__(self, host: Any) -> None:
        self._host = host

    def begin(self, method: str, *arguments: Any) -> None:
        self._answer = _attempt(self._host, method, arguments)

    def ready(self) -> bool:
        return True

    def finish(self, patience: float) -> Any:
        """The result, or `Failed`, after which the worker is closed. `patience` is in seconds."""
        result, failure = self._receive(patience)
        if failure is not None:
            self.close()
            raise Failed(failure)
        return result

    def call(self, patience: float, method: str, *arguments: Any) -> Any:
        self.begin(method, *arguments)
        return self.finish(patience)

    @contextmanager
    def paused(self) -> Iterator[None]:
        yield

    def close(self) -> None:
        self._host = None

    def _receive(self, patience: float) -> tuple[Any, str | None]:
        return self._answer


class ProcessWorker(Worker):
    """In a new process, which prints to `log`. `deadline` is a value of `time.monotonic`."""

    def __init__(self, host: Any, deadline: float, log: Path | None, environment: Mapping[str, str]) -> None:
        if time.monotonic() >= deadline:
            raise OutOfTime
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._deadline, (self._pipe, theirs) = deadline, context.Pipe()
        self._process = context.Process(target=_serve, args=(host, theirs, log))
        with patch.dict(os.environ, environment):
            self._process.start()
        theirs.close()

    def begin(self, method: str, *arguments: Any) -> None:
        with suppress(ConnectionError):  # `finish` reports that it has died
            self._pipe.send((method, arguments))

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
        """To its group, which includes torch.compile's compilers."""
        assert self._process.pid is not None
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _receive(self, patience: float) -> tuple[Any, str | None]:
        left = self._deadline - time.monotonic()
        if left <= 0 or not self._pipe.poll(min(patience, left)):
            if left < patience or left <= 0:
                raise OutOfTime
            return None, "it hung, and was stopped"
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(10)
            return None, f"its process died, with exit status {self._process.exitcode}"


def _serve(host: Any, pipe: Connection, log: Path | None) -> None:
    os.setpgid(0, 0)
    if log:
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    with suppress(EOFError):
        while True:
            pipe.send(_attempt(host, *pipe.recv()))
