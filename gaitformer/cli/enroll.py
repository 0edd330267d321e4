"""Add walks or people to a gallery file, list it, or remove a person from it.

A PATH is a video, or whatever `embed` takes. Walks that the gallery holds already are not embedded again.
Without PATH and --remove, the gallery's people are listed. A walk that cannot be read is named and skipped,
and the exit status is then 3.

example:
  gaitformer enroll runs/small alice.mp4 --gallery people.npz --subject Alice
  gaitformer enroll runs/small --gallery people.npz --remove Alice
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import gaitformer
from gaitformer.cli import options, using
from gaitformer.runtime.console import console


def add_arguments(parser: ArgumentParser) -> None:
    options.add_run(parser)
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH")
    parser.add_argument("--gallery", type=Path, required=True, metavar="FILE.npz")
    parser.add_argument("--subject", metavar="NAME", help="whose walks these are (default: by their paths)")
    parser.add_argument(
        "--remove", action="append", metavar="NAME", help="a person to take out; may be repeated"
    )
    using.add_arguments(parser, "each PATH")


def run(args: Namespace) -> None:
    model = using.load_recognizer(args, args.paths)
    result = gaitformer.enroll(model, **using.video_keywords(args, *using.LOAD_OPTIONS))
    console.print(str(result))
    using.fail_if_skipped(result.skipped)
