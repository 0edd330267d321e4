"""Write one HTML page that shows each walk as given and as a model sees it, the suspect walks first.

PATH is a video or a walk, or a folder, archive or store of many. With --run, the page also shows the probes
that this run gets wrong on PATH's test subjects, beside their nearest and their true matches.

example:
  gaitformer inspect people --out people.html
  gaitformer inspect data/casia-b --out errors.html --run runs/small
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import gaitformer
from gaitformer.cli import options, using
from gaitformer.errors import check_exists
from gaitformer.runs.folder import check_run
from gaitformer.runtime.console import console


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE.html")
    parser.add_argument("--run", type=Path, metavar="RUN", help="a folder that `gaitformer train` wrote")
    parser.add_argument(
        "--top", type=options.positive, default=100, metavar="N", help="walks to show (default: 100)"
    )
    options.add_reading(parser, "PATH")
    options.add_partition(parser)
    parser.add_argument(
        "--subjects", type=options.ranges, metavar="RANGES", help="the test subjects, such as 075-100"
    )
    options.add_path(parser)
    using.add_segmenter(parser)


def run(args: Namespace) -> None:
    check_exists(args.path, args.partition)
    if args.run:
        check_run(args.run)
    console.print(str(gaitformer.inspect(**using.video_keywords(args))))
