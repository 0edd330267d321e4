"""Turns SIGTERM, a hang-up and Ctrl-C into a request to stop after the step."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gaitformer.runtime import distributed


@contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Yield a function that returns the signal that any process has got, or 0. All call it together."""
    received = [0]

    def note(number: int, _: object) -> None:
        # A second Ctrl-C does not wait. Under a launcher, one key press can arrive twice.
        if number == received[0] == signal.SIGINT and distributed.size() == 1:
            raise KeyboardInterrupt
        received[0] = number

    numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield lambda: distributed.largest(received[0])
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
