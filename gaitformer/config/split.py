"""The settings that say who is trained on, and who is tested."""

import re
from dataclasses import dataclass
from typing import ClassVar

from gaitformer import registry
from gaitformer.config.limits import require
from gaitformer.errors import InputError


def subject_numbers(ranges: str) -> set[int]:
    """Read ranges of subject numbers: '001-003,7' gives {1, 2, 3, 7}."""
    numbers: set[int] = set()
    for part in ranges.split(","):
        match = re.fullmatch(r"\s*(\d{1,6})\s*(?:-\s*(\d{1,6})\s*)?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise InputError(f"subjects must be numbers or rising ranges such as 001-062,070, got {ranges!r}")
        numbers.update(span)
    return numbers


@dataclass(frozen=True)
class SplitConfig:
    """Who is trained on, and who is tested. By default the store's split applies, or the data set's.

    Args:
        dataset: The data set's name, which decides the layout and the protocol. auto recognises it.
        train: Subject numbers to train on, such as 001-062.
        test: Subject numbers to evaluate on.
        partition: A JSON or CSV file that lists the training and the test subjects.
        test_share: For own data, the share of subjects to test on (default 0.3).
        seed: For own data, the seed that chooses those subjects (default 0).
    """

    DEFAULT_TEST_SHARE: ClassVar[float] = 0.3

    dataset: str = "auto"
    train: str = ""
    test: str = ""
    partition: str = ""
    test_share: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if self.dataset != "auto":
            registry.lookup("dataset", self.dataset)
        train, test = (subject_numbers(side) if side else set() for side in (self.train, self.test))
        if shared := train & test:
            raise InputError(
                f"subject {min(shared):03d} is among both the training subjects ({self.train}) "
                f"and the test subjects ({self.test})"
            )
        if self.test_share is not None:
            require(self, "split.", "test_share", 0, 1)
        if (self.test_share, self.seed) != (None, None) and (self.partition or self.train or self.test):
            raise InputError("a seeded share of test subjects cannot go with a partition file or with ranges")
