"""Embed walks, folders of them or whole data sets into one .npz file.

A PATH is one walk (a folder of frames, or one file), or a folder, archive or store of many. A walk that
cannot be read is named and skipped, and the exit status is then 3.

example:
  gaitformer embed runs/small people --out gallery.npz --fused
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gaitformer.cli.options import (
    add_embedding,
    add_merge_people,
    add_path,
    add_run,
    add_subject_level,
    options,
)
from gaitformer.cli.using import LOAD_OPTIONS, fail_if_skipped, load_recognizer, name_people
from gaitformer.console import console, printable


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    add_subject_level(parser, "each PATH", least=0)
    add_merge_people(parser)
    add_path(parser)
    add_embedding(parser)


def run(args: Namespace) -> None:
    model = load_recognizer(args, args.paths)

    from gaitformer.data.sequence import people
    from gaitformer.inference.identify import too_short

    embeddings, skipped = model.embed_labelled(args.paths, **options(args, "paths", *LOAD_OPTIONS))
    labels = embeddings.labels
    unlabelled = sum(not label.subject for label in labels)
    console.print(
        f"Wrote {args.out}: embeddings {list(embeddings.values.shape)}, of {name_people(people(labels))}"
        + f" and {unlabelled:,} unlabelled probes" * bool(unlabelled)
        + "."
    )
    if embeddings.trained_on:
        console.print(f"The run was trained on {name_people(embeddings.trained_on)}; `score` omits them.")
    flags = too_short(embeddings, model.config.model.period)
    if short := [label.path for label, flag in zip(labels, flags, strict=True) if flag]:
        example = printable(short[0])
        console.print(f"Too short to show a step, but embedded: {len(short):,}, such as {example}")
    fail_if_skipped(skipped)
