"""Train a model on a store, or on a source directly.

example:
  gaitformer train --config casiab-small --data data/casia-b --out runs/small --fused --optimizer.lr 0.002
  torchrun --nproc-per-node 4 -m gaitformer train --config casiab --data data/casia-b --out runs/a --resume
"""

from argparse import Action, ArgumentParser, Namespace
from inspect import signature
from pathlib import Path
from typing import Any

from gaitformer.cli import options
from gaitformer.config.files import dump_config, preset_names
from gaitformer.runs.folder import has_begun
from gaitformer.training.api import choose_config, overrides_of, train


class _PrintConfig(Action):
    def __call__(self, parser: ArgumentParser, args: Namespace, *_: Any) -> None:  # type: ignore[override]
        args.print_config = True
        for option in parser._actions:  # no data is read, and no folder written
            option.required = False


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
    about = "print the settings that would run, as YAML, and stop"
    parser.add_argument("--print_config", "--print-config", action=_PrintConfig, nargs=0, help=about)
    options.add_settings(parser)


def run(args: Namespace) -> None:
    keywords = options.keywords(args, "print_config")
    if not args.print_config:
        train(**keywords)
        return
    settings = {name: x for name, x in keywords.items() if name not in signature(train).parameters}
    resumed = args.out if args.resume and args.out and has_begun(args.out) else None
    print(
        dump_config(choose_config(args.config, overrides_of(settings, args.partition), resumed, args.init)),
        end="",
    )
