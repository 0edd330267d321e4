"""Align a dataset, as downloaded or as pickles, into a store that train and eval open at once.

SOURCE is a folder, or a zip or tar archive, of CASIA-B, OU-MVLP, GREW or Gait3D, or of your own masks as
<subject>/.../<frames>. It is only read. If this is stopped, run it again to continue.

example:
  gaitformer prepare GaitDatasetB-silh.zip data/casia-b
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gaitformer.cli.options import (
    add_dataset,
    add_partition,
    add_subject_level,
    check_exists,
    positive,
    whole,
)
from gaitformer.config.split import SplitConfig


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="SOURCE")
    parser.add_argument(
        "dest", type=Path, metavar="DEST", help="a new or empty folder, or an unfinished store"
    )
    add_dataset(parser)
    add_subject_level(parser, "SOURCE")
    add_partition(parser)
    parser.add_argument(
        "--test-share",
        type=float,
        metavar="X",
        help=f"of own data's subjects (default: {SplitConfig.DEFAULT_TEST_SHARE})",
    )
    parser.add_argument("--seed", type=whole, metavar="N", help="chooses those subjects (default: 0)")
    parser.add_argument("--align", action="store_true", help="also align frames that look aligned already")
    parser.add_argument(
        "--no-clean", action="store_true", help="keep own data's specks, borders and other blobs"
    )
    parser.add_argument(
        "--workers", type=positive, metavar="N", help="threads (default: one a core, up to 8)"
    )


def run(args: Namespace) -> None:
    check_exists(args.source, args.partition)

    from gaitformer.data.prepare import prepare

    split = SplitConfig(
        args.dataset, partition=str(args.partition or ""), test_share=args.test_share, seed=args.seed
    )
    prepare(args.source, args.dest, split, args.align, args.workers, args.subject_level, not args.no_clean)
