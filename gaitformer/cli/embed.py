"""Embed walks, folders of them or whole data sets into one .npz file.

A PATH is one walk (a folder of frames, or one file), a video, or a folder, archive or store of many. A walk
that cannot be read is named and skipped, and the exit status is then 3.

example:
  gaitformer embed runs/small people --out gallery.npz --fused
"""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

from gaitformer.cli import options, using
from gaitformer.runtime.console import console, printable


def add_arguments(parser: ArgumentParser) -> None:
    options.add_run(parser)
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    about = "also embed each walk's mirror image, for `identify` (default: those of videos)"
    parser.add_argument("--mirror", action=BooleanOptionalAction, help=about)
    using.add_arguments(parser, "each PATH")


def run(args: Namespace) -> None:
    model = using.load_recognizer(args, args.paths)

    from gaitformer.inference.identify import too_short
    from gaitformer.masks.sequence import people

    embeddings, skipped = model.embed_labelled(
        args.paths, **using.video_keywords(args, "paths", *using.LOAD_OPTIONS)
    )
    labels, shape = embeddings.labels, list(embeddings.values.shape)
    unlabelled = sum(not label.subject for label in labels)
    probes = f" and {unlabelled:,} unlabelled probes" if unlabelled else ""
    console.print(f"Wrote {args.out}: embeddings {shape}, of {using.name_people(people(labels))}{probes}.")
    if seen := embeddings.trained_on:
        console.print(f"The run was trained on {using.name_people(seen)}; `score` leaves them out.")
    flags = too_short(embeddings, model.config.model.period)
    if short := [label.path for label, flag in zip(labels, flags, strict=True) if flag]:
        example = printable(short[0])
        console.print(f"Too short to show a step, but embedded: {len(short):,}, such as {example}")
    using.fail_if_skipped(skipped)
