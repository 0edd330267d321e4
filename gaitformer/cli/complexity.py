"""Count each model's parameters and MACs, and time its embedding, beside the paper's Tables 5 and 10.

example:
  gaitformer complexity
  gaitformer complexity casiab-small gaitpart-casiab --no-speed --json sizes.json
"""

from argparse import ArgumentParser, Namespace

import gaitformer
from gaitformer.cli import options
from gaitformer.cli.options import positive
from gaitformer.config.files import load_config
from gaitformer.runtime.console import console


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "configs", nargs="*", metavar="PRESET_OR_FILE", help="default: the paper's models and the baselines"
    )
    parser.add_argument("--no-speed", dest="speed", action="store_false", help="only count, and do not time")
    parser.add_argument(
        "--clips", type=positive, metavar="N", help="clips in a batch (default: 64 on a GPU, 2 on a CPU)"
    )
    options.add_json(parser)
    options.add_device(parser)


def run(args: Namespace) -> None:
    for name in args.configs:  # a mistake shows before the slow import of torch
        load_config(name)
    console.print(str(gaitformer.complexity(*args.configs, **options.keywords(args, "configs"))))
