"""The options and the messages that `embed` and `identify` share."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import gaitformer
from gaitformer.cli import options
from gaitformer.console import console, print_error, printable, some
from gaitformer.errors import SomeSkipped, check_exists
from gaitformer.run_folder import check_run

if TYPE_CHECKING:
    from gaitformer.inference.recognizer import Recognizer


LOAD_OPTIONS = ("run", "fused", "device", "all_frames", "batch_size", "precision")


def add_arguments(parser: ArgumentParser, within: str) -> None:
    options.add_subject_level(parser, within, least=0)
    parser.add_argument("--merge-people", action="store_true", help="a name in several paths is one person")
    options.add_path(parser)
    options.add_embedding(parser)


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
