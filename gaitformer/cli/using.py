"""What `embed` and `identify` share."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from gaitformer.cli.options import check_exists
from gaitformer.console import console, print_error, printable, some
from gaitformer.errors import SomeSkipped

if TYPE_CHECKING:
    from gaitformer.inference.recognizer import Recognizer


def load_recognizer(args: Namespace) -> "Recognizer":
    from gaitformer.inference.recognizer import load

    model = load(
        args.run,
        args.fused,
        device=args.device,
        all_frames=args.all_frames,
        batch_size=args.batch_size,
        precision=args.precision,
    )
    model.warn = lambda text: print_error(printable(text))
    console.print(f"{model.path}\nWeights: {model.weights}. Sampling: {model.sampling}.")
    return model


def check_any_exists(paths: list[Path]) -> None:
    """Among others, a missing path is named and skipped."""
    if not any(path.exists() for path in paths):
        check_exists(*paths)


def name_people(people: list[str]) -> str:
    return f"{len(people):,} {'person' if len(people) == 1 else 'people'}" + f" ({some(people)})" * bool(
        people
    )


def fail_if_skipped(skipped: list[str]) -> None:
    if skipped:
        raise SomeSkipped(f"skipped {len(skipped):,}, as named above; the results hold all the others")
