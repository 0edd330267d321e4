"""Align a data set into a store, which train and eval open at once.

SOURCE is a folder, or a zip or tar archive, and is only read. It holds CASIA-B, CASIA-E, OU-MVLP, GREW,
Gait3D, CCPG, SUSTech1K, CCGR or CCGR-Mini; a plugin's data set; or your own masks or videos, in a folder for
each subject. If the command is stopped, run it again to continue.

example:
  gaitformer prepare GaitDatasetB-silh.zip data/casia-b
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import gaitformer
from gaitformer.cli import options, using
from gaitformer.cli.options import positive, whole
from gaitformer.errors import check_exists


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SOURCE")
    parser.add_argument("dest", type=Path, metavar="DEST", help="a new or empty folder for the store")
    options.add_dataset(parser)
    options.add_reading(parser, "SOURCE")
    options.add_partition(parser)
    parser.add_argument(
        "--test-share", type=float, metavar="X", help="the share of subjects to test on (default: 0.3)"
    )
    parser.add_argument("--seed", type=whole, metavar="N", help="chooses those subjects (default: 0)")
    parser.add_argument("--align", action="store_true", help="also align frames that look aligned already")
    parser.add_argument(
        "--no-clean", dest="clean", action="store_false", help="keep specks, borders and other blobs"
    )
    parser.add_argument(
        "--workers", type=positive, metavar="N", help="threads (default: one per core, up to 8)"
    )
    using.add_segmenter(parser)


def run(args: Namespace) -> None:
    check_exists(args.source, args.partition)
    gaitformer.prepare(**using.video_keywords(args))
