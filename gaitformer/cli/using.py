"""The options and the messages that the commands that take walks and videos share."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gaitformer
from gaitformer.cli import options
from gaitformer.config.split import subject_numbers
from gaitformer.errors import SomeSkipped, check_exists
from gaitformer.runs.folder import check_run
from gaitformer.runtime.console import console, counted, print_error, printable, some

if TYPE_CHECKING:
    from gaitformer.inference.recognizer import Recognizer


LOAD_OPTIONS = ("run", "fused", "device", "all_frames", "batch_size", "precision")


def add_arguments(parser: ArgumentParser, within: str) -> None:
    options.add_reading(parser, within, least=0)
    parser.add_argument("--merge-people", action="store_true", help="a name in several paths is one person")
    options.add_path(parser)
    options.add_embedding(parser)
    add_segmenter(parser)


def add_segmenter(parser: Any, walks: bool = True) -> None:
    parser.takes_dotted = ("segmenter.",)
    parser.add_argument(
        "--segmenter",
        default="background",
        metavar="NAME",
        help="finds the people in videos: background (the default), model, or a plugin's. "
        "Its settings are --segmenter.NAME VALUE: resolution; sensitivity; for model, source and label",
    )
    if walks:
        parser.add_argument(
            "--walks",
            action="append",
            type=_walks,
            metavar="[VIDEO=]1,3",
            help="take only these walks of a video, as one with several people needs; may be repeated",
        )


def _walks(text: str) -> tuple[str, set[int]]:
    video, _, numbers = text.rpartition("=")
    if not re.fullmatch(r"\d{1,5}(-\d{1,5})?(,\d{1,5}(-\d{1,5})?)*", numbers):
        raise ArgumentTypeError(f"expected numbers such as 1,3-5, or VIDEO=1,3-5; got {text!r}")
    return video, set(subject_numbers(options.ranges(numbers)))


def video_keywords(args: Namespace, *without: str) -> dict[str, Any]:
    """As `options.keywords`, with the segmenter's settings and the chosen walks gathered into dicts."""
    keywords = options.keywords(args, *without)
    settings = {
        x.partition(".")[2].replace("-", "_"): keywords.pop(x)
        for x in list(keywords)
        if x.startswith("segmenter.")
    }
    keywords["segmenter"] = settings | {"name": args.segmenter}
    if chosen := keywords.get("walks"):
        keywords["walks"] = {
            video: {n for x, own in chosen if x == video for n in own} for video, _ in chosen
        }
    return keywords


def load_recognizer(args: Namespace, paths: list[Path]) -> "Recognizer":
    check_run(args.run)
    if not any(path.exists() for path in paths):  # beside others, a missing path is only skipped
        check_exists(*paths)
    model = gaitformer.load(**{name: getattr(args, name) for name in LOAD_OPTIONS})
    model.warn = lambda text: print_error(printable(text))
    about = f"Weights: {model.weights}. Sampling: {model.sampling}. {model.run.method.describe()}"
    console.print(f"{model.path}\n{about.strip()}")
    return model


def name_people(people: list[str]) -> str:
    names = f" ({some(people)})" if people else ""
    return counted(len(people), "person") + names


def fail_if_skipped(skipped: list[str]) -> None:
    if skipped:
        raise SomeSkipped(f"skipped {len(skipped):,}, as named above; the results hold all the others")
