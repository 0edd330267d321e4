"""What `eval` and `score` share: whom to test, and where results go."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaitformer.cli.options import add_other_people, add_partition, check_exists, ranges
from gaitformer.console import console
from gaitformer.errors import InputError
from gaitformer.outputs import EMBEDDINGS, SCORES_CSV, SCORES_JSON, SUBMISSION, check_outputs

if TYPE_CHECKING:
    import torch

    from gaitformer.data.partitions import Partition
    from gaitformer.data.sequence import Label
    from gaitformer.evaluation.embeddings_file import Embeddings


def add_arguments(parser: ArgumentParser) -> None:
    add_partition(parser)
    parser.add_argument(
        "--subjects", type=ranges, metavar="RANGES", help="test on these numbers, such as 075-100"
    )
    add_other_people(parser, "the model")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="and here, as a table")
    parser.add_argument(
        "--submission", type=Path, metavar="FILE.zip", help="GREW: write the zip for its server"
    )


def check_paths(args: Namespace, source: Path, embeddings: Path | None = None) -> None:
    check_exists(source, args.partition)
    outputs = {
        SCORES_JSON: args.json,
        SCORES_CSV: args.csv,
        SUBMISSION: args.submission,
        EMBEDDINGS: embeddings,
    }
    check_outputs(outputs, [source, args.partition])


def check_scorable(args: Namespace, protocol: str, labels: "list[Label]", partition: "Partition") -> None:
    from gaitformer.evaluation import grew, protocols

    protocols.check_scorable(protocol, labels, partition)
    if args.submission:
        if protocol != "grew":
            raise InputError(f"--submission is for GREW, and this is {protocol}")
        grew.check_submittable(labels)


def publish(
    args: Namespace,
    protocol: str,
    embeddings: "Embeddings",
    partition: "Partition",
    device: "torch.device",
    method: dict[str, Any],
) -> None:
    """Score, write the files, and only then print."""
    from gaitformer.data.labels import people
    from gaitformer.data.partitions import subjects_of
    from gaitformer.evaluation.grew import write_submission
    from gaitformer.evaluation.protocols import score

    values, labels, sampling = embeddings.values, embeddings.labels, embeddings.sampling
    report = score(protocol, values, labels, partition, device)
    lines = [f"Protocol: {protocol}. Sampling: {sampling}. Split: {partition.origin}.", report.text]
    counts = {"subjects": len(subjects_of(labels) & partition.test), "sequences": len(labels)}
    method = {"protocol": protocol, "sampling": sampling, "test_subjects": partition.origin} | method | counts
    method["weights"] = embeddings.weights or None
    unchecked = embeddings.trained_on is None and not args.other_people
    method["training_subjects"] = (
        "not recorded" if unchecked else "other people" if args.other_people else "left out"
    )
    if args.json:
        names = {"unchecked_subjects": people(labels)} if unchecked else {}
        report.write_json(method | names, args.json, SCORES_JSON)
    if args.csv:
        report.write_csv(method, args.csv, SCORES_CSV)
    if args.submission:
        lines.append(write_submission(args.submission, values, labels, device))
    if unchecked and protocol == "custom":
        lines.append(
            "The file does not record whom the model was trained on; leave them out with --partition."
        )
    console.print("\n".join(lines))
