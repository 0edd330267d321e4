"""Score a run on a data set's test subjects, by that data set's protocol.

example:
  gaitformer eval runs/small --data data/casia-b --fused --json results.json
  torchrun --nproc-per-node 4 -m gaitformer eval runs/grew --data data/grew --submission grew.zip
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import gaitformer
from gaitformer.cli import options
from gaitformer.errors import check_exists
from gaitformer.runs.folder import check_run
from gaitformer.runtime.console import console
from gaitformer.runtime.outputs import SCORES_CSV, SCORES_JSON, check_outputs


def add_arguments(parser: ArgumentParser) -> None:
    options.add_run(parser)
    options.add_data_and_path(parser)
    options.add_dataset(parser)
    options.add_scoring(parser)
    parser.add_argument("--embeddings", type=Path, metavar="FILE.npz", help="also write the embeddings")
    options.add_embedding(parser)
    parser.add_argument(
        "--no-distractors", dest="distractors", action="store_false", help="leave out GREW's distractors"
    )


def run(args: Namespace) -> None:
    check_run(args.run)
    check_exists(args.data, args.partition)
    check_outputs({SCORES_JSON: args.json, SCORES_CSV: args.csv}, [args.data, args.partition])
    if report := gaitformer.evaluate(
        **options.keywords(args)
    ):  # under torchrun, only the first process has it
        console.print(str(report))
