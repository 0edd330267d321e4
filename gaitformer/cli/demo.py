"""Train a small fused model on synthetic walkers, score it, and name a walker in a rendered video.

It needs no download, and takes about 2 minutes on 2 cores.

example:
  gaitformer demo --out runs/walkers
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import gaitformer
from gaitformer.cli import options
from gaitformer.cli.options import positive
from gaitformer.runs.folder import check_unused
from gaitformer.runtime.console import console


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for the run and its walkers (default: a new runs/demo-N)"
    )
    parser.add_argument("--steps", type=positive, metavar="N", help="training steps (default: the preset's)")
    options.add_device(parser)


def run(args: Namespace) -> None:
    if args.out:
        check_unused(args.out)
    console.print(f"\n{gaitformer.demo(**options.keywords(args))}")
