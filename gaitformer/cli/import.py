"""Turn a checkpoint of OpenGait into a run: GaitSet, GaitPart, GaitGL, GaitBase or DeepGaitV2.

example:
  gaitformer import GaitBase_DA-60000.pt --config gaitbase_da_casiab.yaml --out runs/gaitbase
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gaitformer.cli import options
from gaitformer.opengait.api import import_opengait


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT.pt")
    parser.add_argument(
        "--config",
        type=Path,
        required=True,
        metavar="OPENGAIT.yaml",
        help="the file that it was trained with",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the run's folder")
    parser.add_argument(
        "--partition",
        type=Path,
        metavar="FILE",
        help="the partition file that it was trained with, if that is not where the config says",
    )


def run(args: Namespace) -> None:
    import_opengait(**options.keywords(args))
