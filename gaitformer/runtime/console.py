"""Terminal output and progress bars. Text is printed as it is, never as markup or as control codes."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import product
from typing import Any, ClassVar, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from gaitformer.errors import GaitFormerError, Stopped, is_out_of_memory

Item = TypeVar("Item")


class _PlainConsole(Console):
    listeners: ClassVar[list[Callable[..., None]]] = []  # each gets a copy of the text that is printed

    def print(self, *objects: Any, **options: Any) -> None:
        for listener, text in product(self.listeners, [x for x in objects if isinstance(x, str)]):
            listener(text)
        super().print(*(printable_lines(x) if isinstance(x, str) else x for x in objects), **options)


console = _PlainConsole(markup=False, highlight=False, emoji=False, soft_wrap=True)


def track(items: Sequence[Item], description: str) -> Iterator[Item]:
    """Iterate under a progress bar with an ETA."""
    with counting(description, len(items)) as advance:
        for item in items:
            yield item
            advance(1)


@contextmanager
def counting(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show a progress bar, whose total need not be known. Yield the function that advances it by a count."""
    count = (MofNCompleteColumn(), TimeRemainingColumn()) if total else (TextColumn("{task.completed:,}"),)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), *count
    hidden = console.quiet or not console.is_terminal  # it leaves nothing in a log file
    with Progress(*columns, console=console, transient=True, disable=hidden) as progress:
        yield partial(progress.advance, progress.add_task(printable(description), total=total))


def printable(text: str) -> str:
    """Escape the line breaks and control codes in a name that came from a file."""
    return text if text.isprintable() else "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def print_error(text: str) -> None:
    """Print to standard error."""
    print(printable_lines(text), file=sys.stderr)


def exit_status(work: Callable[[], object]) -> int:
    """Run a command's work. Turn an error that the user can act on into one line and an exit status."""
    try:
        work()
    except Stopped as stop:
        print_error(f"gaitformer: {stop}")
        return stop.status
    except (GaitFormerError, OSError) as error:
        print_error(f"gaitformer: error: {error}")
        return getattr(error, "status", 1)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        print_error("gaitformer: error: out of memory; take fewer sequences or frames at a time")
        return 1
    except KeyboardInterrupt:
        print_error("gaitformer: interrupted")
        return 130
    return 0


def some(names: Sequence[str]) -> str:
    """Join names for a message, leaving out the middle of a long list."""
    return printable(", ".join(names if len(names) < 4 else [*names[:2], "...", names[-1]]))


def counted(number: int, noun: str) -> str:
    """Return "1 walk", "1,200 walks", "1 person" or "2 people"."""
    return f"{number:,} {noun if number == 1 else 'people' if noun == 'person' else f'{noun}s'}"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
