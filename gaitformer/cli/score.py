"""Score an embeddings file from any model by a dataset's protocol.

FILE.npz has `embeddings` [N, parts, dim] or [N, dim], and string arrays `subjects`, `conditions` and `views`.

example:
  gaitformer score embeddings.npz --protocol casia-b --json results.json
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gaitformer.cli import results
from gaitformer.cli.options import add_device
from gaitformer.config.split import DATASETS
from gaitformer.console import console


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE.npz")
    parser.add_argument("--protocol", required=True, choices=DATASETS)
    results.add_arguments(parser)
    add_device(parser)


def run(args: Namespace) -> None:
    results.check_paths(args, args.file)

    from gaitformer.data.partitions import select, subjects_of
    from gaitformer.devices import pick_device
    from gaitformer.evaluation.embeddings_file import read_embeddings
    from gaitformer.evaluation.subjects import Choice, for_embeddings

    device, embeddings = pick_device(args.device), read_embeddings(args.file)
    partition = for_embeddings(
        args.protocol, embeddings, Choice(args.partition, args.subjects, args.other_people)
    )
    tested = embeddings.rows(select(embeddings.labels, partition, "test", args.file, args.protocol == "grew"))
    results.check_scorable(args, args.protocol, tested.labels, partition)

    left_out = len(embeddings.labels) - len(tested.labels)
    others = len(subjects_of(embeddings.labels) - subjects_of(tested.labels) - {""})
    unlabelled = sum(not label.subject for label in embeddings.labels)
    console.print(
        f"Scoring {len(tested.labels):,} sequences."
        + f" Left out {left_out - unlabelled:,}, of {others:,} subjects not under test." * bool(others)
        + f" Left out {unlabelled:,} unlabelled probes." * bool(unlabelled)
    )
    results.publish(args, args.protocol, tested, partition, device, {"sequences_left_out": left_out})
