"""Train a model on a store, or on a source directly.

example:
  gaitformer train --config casiab-small --data data/casia-b --out runs/small --fused --optimizer.lr 0.002
"""

from argparse import SUPPRESS, ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from gaitformer.cli.options import add_data_and_path, add_partition, whole
from gaitformer.configs.files import load_config, preset_names
from gaitformer.configs.settings import describe_settings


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
    add_partition(parser)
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
    overrides = {name: text for name, text in vars(args).items() if name in known}
    if args.partition:
        overrides["split.partition"] = str(args.partition)
    if overrides.keys() & {
        "split.partition",
        "split.test_share",
        "split.seed",
    }:  # these replace the file's split
        overrides = dict.fromkeys(["split.partition", "split.train", "split.test"], "") | overrides
    config = load_config(args.config, overrides)

    from gaitformer.console import console
    from gaitformer.data.datasets import load_sequences, open_dataset
    from gaitformer.data.splits import as_settings, choose_split, select
    from gaitformer.devices import pick_device
    from gaitformer.evaluation.protocols import check_scorable
    from gaitformer.runs import PARTITION, check_unused
    from gaitformer.training.loop import train

    check_unused(args.out)
    device = pick_device(args.device)
    with open_dataset(args.data, config.split.dataset) as dataset:
        partition = choose_split(dataset.name, dataset.labels, config.split, dataset.partition)
        console.print(f"Test subjects: {partition.origin}.")
        chosen = select(dataset.labels, partition, "training", args.data)
        if partition.test or dataset.name != "custom":
            tested = select(dataset.labels, partition, "test", args.data)
            check_scorable(dataset.name, [dataset.labels[index] for index in tested], partition)
        sequences = load_sequences(dataset, chosen, partition.train, "training")
    config = replace(config, split=as_settings(dataset.name, config.split, partition, PARTITION))
    train(config, sequences, args.out, args.fused, device, args.compile, args.workers, partition)
