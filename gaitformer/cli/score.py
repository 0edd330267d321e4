"""Score an embeddings file from any model by a data set's protocol.

FILE.npz has `embeddings` [N, parts, dim] or [N, dim], and string arrays `subjects`, `conditions` and `views`.

example:
  gaitformer score embeddings.npz --protocol casia-b --json results.json
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import gaitformer
from gaitformer.cli import options
from gaitformer.errors import check_exists
from gaitformer.runtime.console import console


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE.npz")
    parser.add_argument("--protocol", required=True, metavar="DATASET", help="such as casia-b, or custom")
    options.add_scoring(parser)
    options.add_device(parser)


def run(args: Namespace) -> None:
    check_exists(args.file, args.partition)
    console.print(str(gaitformer.score(**options.keywords(args))))
