"""Rank a gallery's people for each probe and, with a calibration, tell a match from no match.

A PROBE is whatever `embed` takes, or an embeddings file. A sequence that cannot be read is named and
skipped, and the exit status is then 3.

example:
  gaitformer identify runs/small walks/unknown-1 --gallery people
  gaitformer identify runs/small walks --gallery gallery.npz --calibration results.json --json answers.json
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gaitformer.cli.options import (
    add_embedding,
    add_json,
    add_merge_people,
    add_path,
    add_run,
    add_subject_level,
    check_exists,
    options,
    positive,
)
from gaitformer.cli.using import LOAD_OPTIONS, fail_if_skipped, load_recognizer, name_people
from gaitformer.console import console
from gaitformer.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("probes", nargs="+", type=Path, metavar="PROBE")
    parser.add_argument(
        "--gallery",
        type=Path,
        action="append",
        required=True,
        metavar="PATH",
        help="a folder of people, a store or a file that `embed` wrote; may be repeated",
    )
    add_subject_level(parser, "each gallery", least=0)
    add_merge_people(parser)
    parser.add_argument("--calibration", type=Path, metavar="FILE", help="the JSON of `eval` for this run")
    parser.add_argument(
        "--far",
        type=float,
        metavar="PERCENT",
        help="one of the calibration's false-accept rates (default: the gallery's size decides)",
    )
    parser.add_argument("--top", type=positive, default=5, metavar="N", help="people to list (default: 5)")
    add_json(parser)
    add_path(parser)
    add_embedding(parser)


def run(args: Namespace) -> None:
    if args.far is not None and not args.calibration:
        raise InputError("--far needs a calibration: give --calibration")
    check_exists(*args.gallery, args.calibration)
    model, galleries = load_recognizer(args, args.probes), [[path] for path in args.gallery]
    found = model.identify(gallery=galleries, **options(args, "gallery", *LOAD_OPTIONS))
    console.print(f"Gallery: {name_people(found.people)}.\n\n{found}")
    fail_if_skipped(found.skipped)
