"""Counts the CPU cores that this process may use, and spreads work over them in threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


def cores() -> int:
    """Return the number of usable cores, which under a scheduler is fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_workers() -> int:
    """One thread per core, up to 8. Only decoding and resizing release the GIL, so more gain little."""
    return min(8, cores())


def in_order(
    work: Callable[[int], Result], indices: Iterable[int], workers: int | None = None
) -> Generator[Result, None, None]:
    """Yield `work(index)` for each index in order, computed in threads that stay only a little ahead."""
    import cv2  # it takes a while to import, and counting the cores does not need it

    workers = workers or default_workers()
    pool, opencv_threads = ThreadPoolExecutor(workers), cv2.getNumThreads()
    cv2.setNumThreads(1)  # its own threads would only spin against these
    ahead: deque[Future[Result]] = deque()
    try:
        for index in indices:
            ahead.append(pool.submit(work, index))
            if len(ahead) > 2 * workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        cv2.setNumThreads(opencv_threads)
