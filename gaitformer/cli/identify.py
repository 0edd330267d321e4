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
    add_merge_people,
    add_path,
    add_run,
    add_subject_level,
    check_exists,
    positive,
)
from gaitformer.cli.using import check_any_exists, fail_if_skipped, load_recognizer, name_people
from gaitformer.console import console
from gaitformer.errors import InputError
from gaitformer.outputs import ANSWERS, check_outputs
from gaitformer.run_folder import check_run


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("probes", nargs="+", type=Path, metavar="PROBE")
    parser.add_argument(
        "--gallery",
        type=Path,
        action="append",
        required=True,
        metavar="PATH",
        help="a folder for each person, or a .npz of `embed`; repeat it to search several",
    )
    add_subject_level(parser, "each gallery", least=0)
    add_merge_people(parser)
    parser.add_argument("--calibration", type=Path, metavar="FILE", help="the JSON of `eval` for this run")
    parser.add_argument(
        "--far",
        type=float,
        metavar="PERCENT",
        help="one of its false-accept rates (default: by the gallery's size)",
    )
    parser.add_argument("--top", type=positive, default=5, metavar="N", help="people to list (default: 5)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the answers here")
    add_path(parser)
    add_embedding(parser)


def run(args: Namespace) -> None:
    if args.far is not None and not args.calibration:
        raise InputError("a false-accept rate needs a calibration")
    check_run(args.run)
    check_any_exists(args.probes)
    check_exists(*args.gallery, args.calibration)
    check_outputs({ANSWERS: args.json}, [*args.probes, *args.gallery, args.calibration])

    from gaitformer.evaluation.report import write_results

    model = load_recognizer(args)
    found = model.identify(
        args.probes,
        [[path] for path in args.gallery],
        top=args.top,
        calibration=args.calibration,
        far=args.far,
        subject_level=args.subject_level,
        merge_people=args.merge_people,
    )
    if args.json:
        write_results(args.json, ANSWERS, model.origin._asdict() | found.to_json())
    console.print(f"Gallery: {name_people(found.people)}.\n\n{found}")
    fail_if_skipped(found.skipped)
