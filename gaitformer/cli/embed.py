"""Embed walks, folders of them or whole datasets into one .npz file.

A PATH is a walk's folder of frames or its one file, or a folder, archive or store of many. A sequence that
cannot be read is named and skipped, and the exit status is then 3.

example:
  gaitformer embed runs/small people --out gallery.npz --fused
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gaitformer.cli.options import add_embedding, add_merge_people, add_path, add_run, add_subject_level
from gaitformer.cli.using import check_any_exists, fail_if_skipped, load_recognizer, name_people
from gaitformer.console import console, printable
from gaitformer.errors import InputError
from gaitformer.outputs import EMBEDDINGS, check_outputs
from gaitformer.run_folder import check_run


def add_arguments(parser: ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.npz")
    add_subject_level(parser, "each PATH", least=0)
    add_merge_people(parser)
    add_path(parser)
    add_embedding(parser)


def run(args: Namespace) -> None:
    if args.out.suffix.lower() != ".npz":
        raise InputError(f"--out must end in .npz, got {args.out}")
    check_run(args.run)
    check_any_exists(args.paths)
    check_outputs({EMBEDDINGS: args.out}, args.paths)

    from gaitformer.data.labels import people
    from gaitformer.evaluation.embeddings_file import write_embeddings
    from gaitformer.inference.identify import too_short

    model = load_recognizer(args)
    embeddings, skipped = model.embed_labelled(
        args.paths, subject_level=args.subject_level, merge_people=args.merge_people
    )
    write_embeddings(args.out, embeddings)
    labels = embeddings.labels
    unlabelled = sum(not label.subject for label in labels)
    console.print(
        f"Wrote {args.out}: embeddings {list(embeddings.values.shape)}, of {name_people(people(labels))}"
        + f" and {unlabelled:,} unlabelled probes" * bool(unlabelled)
        + "."
    )
    if embeddings.trained_on:
        console.print(
            f"The run was trained on {name_people(embeddings.trained_on)}; `score` leaves them out."
        )
    flags = too_short(embeddings, model.config.model.period)
    if short := [label.path for label, flag in zip(labels, flags, strict=True) if flag]:
        console.print(
            f"Too short to show a step, but embedded: {len(short):,}, such as {printable(short[0])}"
        )
    fail_if_skipped(skipped)
