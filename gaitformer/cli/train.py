"""Train a model on a store, or on a source directly.

example:
  gaitformer train --config casiab-small --data data/casia-b --out runs/small --fused --optimizer.lr 0.002
  torchrun --nproc-per-node 4 -m gaitformer train --config casiab --data data/casia-b --out runs/a --resume
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gaitformer.cli import options
from gaitformer.config.files import preset_names
from gaitformer.training.api import train


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s --config PRESET_OR_FILE --data PATH --out RUN [options] [--SETTING VALUE ...]"
    parser.add_argument(
        "--config",
        metavar="PRESET_OR_FILE",
        help=f"{', '.join(preset_names())}, or a YAML file, ours or OpenGait's",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the run's folder")
    options.add_data_and_path(parser)
    options.add_partition(parser)
    parser.add_argument(
        "--resume", action="store_true", help="continue RUN if it has begun; --config may then be left out"
    )
    parser.add_argument(
        "--init",
        type=Path,
        metavar="RUN",
        help="take its architecture and its weights, but for the classifier",
    )
    options.add_other_people(parser, "--init's RUN")
    parser.add_argument("--compile", action="store_true", help="run the model through torch.compile")
    parser.add_argument(
        "--profile", action="store_true", help="write a trace of a few steps to RUN/trace.json"
    )
    parser.add_argument(
        "--workers",
        type=options.whole,
        metavar="N",
        help="threads that draw batches (default: 2 on a GPU, 0 on a CPU)",
    )
    options.add_settings(parser)


def run(args: Namespace) -> None:
    train(**options.keywords(args))
