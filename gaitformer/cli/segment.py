"""Turn videos into a folder of masks for each walk.

The default segmenter needs no download, but a camera that stands or is held still. A video that is damaged or
shows no walk is named and skipped, and the exit status is then 3.

example:
  gaitformer segment hall.mp4 yard.mov --out masks
  gaitformer segment hall.mp4 --out masks --segmenter model --segmenter.source FOLDER_OR_HUB_NAME
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import gaitformer
from gaitformer.cli import using


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("videos", nargs="+", type=Path, metavar="VIDEO", help="a video, or a folder of them")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="gets <video's stem>/<walk>/<frame number>.png"
    )
    using.add_segmenter(parser, walks=False)


def run(args: Namespace) -> None:
    using.fail_if_skipped(gaitformer.segment(**using.video_keywords(args)).skipped)
