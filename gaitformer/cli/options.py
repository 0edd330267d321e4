"""What the commands' parsers share."""

from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path
from typing import NoReturn

from gaitformer.errors import InputError


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, without the usage text: that of `train` lists every setting."""
        self.exit(2, f"{self.prog}: error: {message}\n")


def whole(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise ArgumentTypeError(f"expected a whole number of at least {least}, got {text!r}")
    return int(text)


def positive(text: str) -> int:
    return whole(text, 1)


def add_device(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if there is one)"
    )


def add_data_and_path(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        type=Path,
        required=True,
        metavar="PATH",
        help="a tree of <subject>/<condition>/<view>/<view>.pkl",
    )
    parser.add_argument(
        "--fused", action="store_true", help="run the fused operations in place of the reference"
    )
    add_device(parser)


def prepare_json_target(path: Path) -> None:
    """Fail before the work rather than after it, and never replace anything but earlier JSON."""
    if path.is_dir() or (path.is_file() and path.suffix.lower() != ".json"):
        raise InputError(f"{path} exists and is not a .json file, so it is not overwritten")
    path.parent.mkdir(parents=True, exist_ok=True)
