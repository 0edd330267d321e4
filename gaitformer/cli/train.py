"""Train a model on a store, or on a source directly.

example:
  gaitformer train --config casiab-small --data data/casia-b --out runs/small --fused --optimizer.lr 0.002
  torchrun --nproc-per-node 4 -m gaitformer train --config casiab --data data/casia-b --out runs/a --resume
"""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from gaitformer.cli.options import (
    add_data_and_path,
    add_other_people,
    add_partition,
    add_settings,
    check_exists,
    given_settings,
    whole,
)
from gaitformer.config.files import load_config, override, preset_names
from gaitformer.config.schema import Config
from gaitformer.errors import InputError
from gaitformer.run_folder import check_run, check_unused, has_begun


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s --config PRESET_OR_FILE --data PATH --out RUN [options] [--SETTING VALUE ...]"
    parser.add_argument(
        "--config", metavar="PRESET_OR_FILE", help=f"{', '.join(preset_names())}, or a YAML file"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the run's folder")
    add_data_and_path(parser)
    add_partition(parser)
    parser.add_argument(
        "--resume", action="store_true", help="continue RUN if it has begun; --config may then be left out"
    )
    parser.add_argument(
        "--init", type=Path, metavar="RUN", help="start from its weights, but for the classifier"
    )
    add_other_people(parser, "--init's RUN")
    parser.add_argument("--compile", action="store_true", help="run the model through torch.compile")
    parser.add_argument(
        "--workers",
        type=whole,
        metavar="N",
        help="threads that draw batches (default: 2 on a GPU, 0 on a CPU)",
    )
    add_settings(parser)


def read_settings(args: Namespace) -> tuple[Config, set[str]]:
    """The settings, and the names of those that the command line gave."""
    overrides = given_settings(args)
    if args.config:
        return load_config(args.config, overrides), set(overrides)
    if not (args.resume and has_begun(args.out)):
        raise InputError(f"--config is required{f', since {args.out} holds no run to resume' * args.resume}")

    from gaitformer.training.checkpoint import read_header

    if not (saved := read_header(args.out)):
        raise InputError(f"{args.out} holds no run to resume")
    return override(saved.config, overrides), set(overrides)


def run(args: Namespace) -> None:
    check_exists(args.data, args.partition)
    config, overridden = read_settings(args)
    check_exists(Path(config.split.partition) if config.split.partition else None)
    if not (args.resume and has_begun(args.out)):
        check_unused(args.out)
        if args.init:
            check_run(args.init)

    from gaitformer import distributed
    from gaitformer.training.data import load_training_data
    from gaitformer.training.loop import Job, train

    with distributed.join(args.device) as device:
        sequences, partition, split = load_training_data(args.data, config.split, args.subject_level)
        config = replace(config, split=split)
        job = Job(
            args.out,
            args.fused,
            device,
            args.compile,
            args.workers,
            args.init,
            args.resume,
            overridden,
            args.other_people,
        )
        train(config, sequences, job, partition)
