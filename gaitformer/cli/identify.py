"""Rank a gallery's people for each probe and, with a calibration, tell a match from no match.

A PROBE is a video, whose walks are each answered, whatever else `embed` takes, or an embeddings file. A
sequence that cannot be read is named and skipped, and the exit status is then 3.

example:
  gaitformer identify runs/small hall.mp4 --gallery people.npz
  gaitformer identify runs/small walks/unknown-1 --gallery people
  gaitformer identify runs/small walks --gallery gallery.npz --calibration results.json --json answers.json
"""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

from gaitformer.cli import options, using
from gaitformer.cli.options import positive
from gaitformer.errors import InputError, check_exists
from gaitformer.runtime.console import console


def add_arguments(parser: ArgumentParser) -> None:
    options.add_run(parser)
    parser.add_argument("probes", nargs="+", type=Path, metavar="PROBE")
    parser.add_argument(
        "--gallery",
        type=Path,
        action="append",
        required=True,
        metavar="PATH",
        help="a folder of people, a store or a file of `enroll` or `embed`; may be repeated",
    )
    parser.add_argument("--calibration", type=Path, metavar="FILE", help="the JSON of `eval` for this run")
    parser.add_argument(
        "--far", type=float, metavar="PERCENT", help="a false-accept rate (default: by gallery size)"
    )
    parser.add_argument("--top", type=positive, default=5, metavar="N", help="people to list (default: 5)")
    parser.add_argument(
        "--mirror",
        action=BooleanOptionalAction,
        help="also try each probe walking the other way (default: those of videos)",
    )
    options.add_json(parser)
    using.add_arguments(parser, "each gallery")


def run(args: Namespace) -> None:
    if args.far is not None and not args.calibration:
        raise InputError("--far needs a calibration: give --calibration")
    check_exists(*args.gallery, args.calibration)
    model, galleries = using.load_recognizer(args, args.probes), [[path] for path in args.gallery]
    found = model.identify(gallery=galleries, **using.video_keywords(args, "gallery", *using.LOAD_OPTIONS))
    console.print(f"Gallery: {using.name_people(found.people)}.\n\n{found}")
    using.fail_if_skipped(found.skipped)
