"""Terminal output. Nothing printed here is read as markup, so paths and names stay as they are."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

Item = TypeVar("Item")

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def track(items: Sequence[Item], description: str) -> Iterator[Item]:
    """Iterate under a progress bar with an ETA. In a log file it leaves nothing."""
    columns = (
        TextColumn(description, markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        yield from progress.track(items)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
