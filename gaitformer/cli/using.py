"""What `embed` and `identify` share."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import gaitformer
from gaitformer.cli.options import check_exists
from gaitformer.console import console, print_error, printable, some
from gaitformer.errors import SomeSkipped
from gaitformer.run_folder import check_run

if TYPE_CHECKING:
    from gaitformer.inference.recognizer import Recognizer


LOAD_OPTIONS = ("run", "fused", "device", "all_frames", "batch_size", "precision")


def load_recognizer(args: Namespace, paths: list[Path]) -> "Recognizer":
    check_run(args.run)
    if not any(path.exists() for path in paths):  # beside others, a missing path is only skipped
        check_exists(*paths)
    model = gaitformer.load(**{name: getattr(args, name) for name in LOAD_OPTIONS})
    model.warn = lambda text: print_error(printable(text))
    console.print(f"{model.path}\nWeights: {model.weights}. Sampling: {model.sampling}.")
    return model


def name_people(people: list[str]) -> str:
    names = f" ({some(people)})" if people else ""
    return f"{len(people):,} {'person' if len(people) == 1 else 'people'}{names}"


def fail_if_skipped(skipped: list[str]) -> None:
    if skipped:
        raise SomeSkipped(f"skipped {len(skipped):,}, as named above; the results hold all the others")
