"""The options and checks that several commands share."""

import re
from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, Namespace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from gaitformer.config.settings import describe_settings, own_settings
from gaitformer.config.split import subject_numbers
from gaitformer.errors import InputError
from gaitformer.registry import load_plugin, plugins
from gaitformer.runtime.console import printable

_SETTINGS = "Any setting of the config is an option too, such as --steps 500 or --model.blocks 4."


class Parser(ArgumentParser):
    """Parses a command's options. With `takes_settings`, any option with a dot in its name is a setting."""

    takes_settings = False
    takes_dotted: tuple[str, ...] = ()  # without that, only the options that start like one of these are

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        dotted = {x.partition("=")[0] for x in args or () if re.match(r"--[\w-]+\.[\w.-]+(=|$)", x)}
        dotted = {x for x in dotted if self.takes_settings or x.startswith(self.takes_dotted, 2)}
        for option in sorted(dotted - self._option_string_actions.keys()):
            self.add_argument(option, dest=option[2:], default=SUPPRESS, help=SUPPRESS)
        return super().parse_known_args(args, namespace)

    def format_help(self) -> str:
        if not self.takes_settings:
            return super().format_help()
        own = f"{describe_settings(ours=False)}\n" if plugins else ""
        return f"{super().format_help()}\n{_SETTINGS}\n{own}"

    def error(self, message: str) -> NoReturn:
        """Exit with a one-line message, without the usage text."""
        self.exit(2, f"{self.prog}: error: {printable(message)}\n")


class _ListSettings(Action):
    def __call__(self, parser: ArgumentParser, *_: Any) -> None:  # type: ignore[override]
        print(f"{parser.format_help()}\nsettings, with the defaults that a preset may change:")
        print(describe_settings())
        parser.exit()


class _LoadPlugin(Action):
    """Loads the plugin while the options are parsed, so that a later `--help` lists its settings."""

    def __call__(self, parser: ArgumentParser, _: Namespace, source: Any, __: Any = None) -> None:
        try:
            load_plugin(source)
        except InputError as error:
            parser.error(str(error))


def whole(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise ArgumentTypeError(f"expected a whole number of at least {least}, got {text!r}")
    return int(text)


def positive(text: str) -> int:
    return whole(text, 1)


def ranges(text: str) -> str:
    try:
        subject_numbers(text)
    except InputError as error:
        raise ArgumentTypeError(str(error)) from None
    return text


def _device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text):
        raise ArgumentTypeError(f"no device {text!r}; expected cpu, cuda or cuda:N")
    return text


def add_plugin(parser: ArgumentParser) -> None:
    about = "a Python file or module that registers parts of your own; give it once for each"
    parser.add_argument("--plugin", action=_LoadPlugin, metavar="FILE", help=about)


def add_reading(parser: ArgumentParser, within: str, least: int = 1) -> None:
    """Add the options that say how to read the data: --subject-level and --axes."""
    itself = ", 0 for the path itself" if least == 0 else ""
    parser.add_argument(
        "--subject-level",
        type=partial(whole, least=least),
        metavar="N",
        help=f"how deep the people's folders lie in {within}: 1 for its entries, 2 for theirs{itself}",
    )
    about = "the order of an array's axes, such as WHT or TCHW (default: THW or HWT, whichever fits)"
    parser.add_argument("--axes", default="", metavar="ORDER", help=about)


def add_other_people(parser: ArgumentParser, whose: str) -> None:
    parser.add_argument(
        "--other-people",
        action="store_true",
        help=f"the subjects only share their names with those that {whose} was trained on",
    )


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=_device, default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)"
    )


def add_data_and_path(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        required=True,
        metavar="PATH",
        help="a store that `gaitformer prepare` wrote, or a folder or archive of silhouettes",
    )
    add_reading(parser, "the data")
    add_path(parser)


def add_path(parser: ArgumentParser) -> None:
    parser.add_argument("--fused", action="store_true", help="use the fused operations, which are faster")
    add_device(parser)


def add_run(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a folder that `gaitformer train` wrote")


def add_embedding(parser: ArgumentParser) -> None:
    parser.add_argument("--all-frames", action="store_true", help="use every frame of a walk, not a sample")
    parser.add_argument(
        "--batch-size",
        type=positive,
        metavar="N",
        help="sequences in a batch (default: 64, or 4-32 on a CPU)",
    )
    add_precision(parser, "what the network computes in; int8 is the fastest on a CPU")


def add_precision(parser: ArgumentParser, about: str) -> None:
    about += ". All but fp32, the default, are less exact, and are checked first"
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16", "int8"], default="fp32", help=about)


def add_dataset(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--dataset",
        default="auto",
        metavar="NAME",
        help="such as casia-b, or custom for your own folders (default: recognised from the folder names)",
    )


def add_partition(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--partition", type=Path, metavar="FILE", help="JSON or CSV that lists the training and test subjects"
    )


def add_scoring(parser: ArgumentParser) -> None:
    """Add the options that `eval` and `score` share."""
    add_partition(parser)
    parser.add_argument("--subjects", type=ranges, metavar="RANGES", help="test on these, such as 075-100")
    add_other_people(parser, "the model")
    add_json(parser)
    parser.add_argument("--csv", type=Path, metavar="FILE", help="also write the results as CSV")
    parser.add_argument(
        "--submission", type=Path, metavar="FILE.zip", help="write the file for GREW's server"
    )


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")


def add_settings(parser: Any, without: tuple[str, ...] = ()) -> None:
    parser.takes_settings = True
    about = "also list every setting, with its default"
    parser.add_argument("--help-all", action=_ListSettings, nargs=0, default=SUPPRESS, help=about)
    for name in own_settings():
        if "." not in name and name not in without:
            spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
            parser.add_argument(*spellings, dest=name, default=SUPPRESS, help=SUPPRESS)


def keywords(args: Namespace, *without: str) -> dict[str, Any]:
    """The parsed options, as keyword arguments for the command's library function."""
    return {name: x for name, x in vars(args).items() if name not in ("command", "plugin", *without)}
