"""Turns SIGTERM and Ctrl-C into a request to stop after the step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gaitformer import distributed


@contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Gives a function that all processes call together: the signal that any of them got, or 0."""
    received = [0]

    def note(number: int, _: object) -> None:
        # A second Ctrl-C does not wait. Under a launcher, one key press can arrive twice.
        if number == received[0] == signal.SIGINT and distributed.size() == 1:
            raise KeyboardInterrupt
        received[0] = number

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield lambda: distributed.largest(received[0])
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
