"""Train and score each variant of a grid with several seeds, and print the means and deviations.

GRID is a built-in grid, or a YAML file with lines such as `shallow: {model.blocks: 2}`. Finished runs are
kept: run the command again to continue, or to add seeds or variants.

example:
  gaitformer ablate components --config casiab-small --data data/casia-b --out runs/ablation --jobs 2 --fused
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import gaitformer
from gaitformer.cli import options
from gaitformer.cli.options import positive, whole
from gaitformer.errors import check_exists
from gaitformer.runtime.console import console
from gaitformer.training.ablation_grids import grid_names


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s GRID --config PRESET_OR_FILE --data PATH --out DIR [options] [--SETTING VALUE ...]"
    )
    parser.add_argument("grid", metavar="GRID", help=f"{', '.join(grid_names())}, or a YAML file")
    parser.add_argument("--config", required=True, metavar="PRESET_OR_FILE", help="what the variants change")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the runs and the results")
    options.add_data_and_path(parser)
    options.add_partition(parser)
    parser.add_argument("--seeds", type=whole, nargs="+", default=[0, 1], metavar="N", help="default: 0 1")
    parser.add_argument(
        "--jobs", type=positive, default=1, metavar="N", help="runs at a time; they share the cores or GPUs"
    )
    options.add_settings(parser, without=("seed",))


def run(args: Namespace) -> None:
    check_exists(args.data, args.partition)
    console.print(f"\n{gaitformer.ablate(**options.keywords(args))}")
