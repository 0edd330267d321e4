"""Train a model on a CASIA-B pickle tree.

example:
  gaitformer train --config casiab-small --data CASIA-B-pkl --out runs/small --fused --optimizer.lr 0.002
"""

from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path

from gaitformer.cli.options import add_data_and_path, whole
from gaitformer.configs.files import load_config, preset_names
from gaitformer.configs.settings import describe_settings
from gaitformer.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s --config PRESET_OR_FILE --data PATH --out RUN [--fused] [--SETTING VALUE ...]"
    parser.add_argument(
        "--config",
        required=True,
        metavar="PRESET_OR_FILE",
        help=f"{', '.join(preset_names())}, or a YAML file",
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="RUN", help="a folder that holds no run yet"
    )
    add_data_and_path(parser)
    parser.add_argument("--compile", action="store_true", help="run the model through torch.compile")
    parser.add_argument(
        "--workers",
        type=whole,
        metavar="N",
        help="threads that draw batches (default: 2 on a GPU, 0 on a CPU)",
    )
    settings = parser.add_argument_group("settings, each overriding the config")
    for name, setting in describe_settings().items():
        settings.add_argument(f"--{name}", default=SUPPRESS, metavar="X", help=setting.help)


def run(args: Namespace) -> None:
    known = describe_settings()
    config = load_config(args.config, {name: text for name, text in vars(args).items() if name in known})
    if config.split.dataset != "casia-b":
        raise InputError(f"only casia-b can be trained; {args.config} is for {config.split.dataset}")

    from gaitformer.data.loading import load_sequences
    from gaitformer.data.tree import find_entries
    from gaitformer.devices import pick_device
    from gaitformer.evaluation.protocol import check_scorable
    from gaitformer.runs import check_unused
    from gaitformer.training.loop import train

    check_unused(args.out)
    device = pick_device(args.device)
    entries = find_entries(args.data, config.split.train, "training")
    check_scorable(find_entries(args.data, config.split.test, "test"))
    sequences = load_sequences(entries, config.split.train, "training")
    train(config, sequences, args.out, args.fused, device, args.compile, args.workers)
