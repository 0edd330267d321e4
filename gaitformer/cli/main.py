"""Parses the command line, runs a command, and turns its errors into a message and an exit status.

The commands import torch only when they run, so that help and usage errors come at once.
"""

import atexit
import gc
import io
import sys
import warnings
from argparse import RawDescriptionHelpFormatter
from collections.abc import Sequence
from importlib import import_module

from gaitformer import __version__
from gaitformer.cli.options import Parser, add_plugin
from gaitformer.cli.streams import outliving_the_terminal
from gaitformer.config.settings import unknown_setting
from gaitformer.registry import plugins
from gaitformer.runtime.console import exit_status, print_error

# Each is a module of this package, with a docstring for its help, `add_arguments` and `run`.
_COMMANDS = "demo segment prepare inspect train import eval score compare embed enroll identify export"
_COMMANDS += " ablate complexity plot"


def build_parser() -> Parser:
    parser = Parser(
        prog="gaitformer",
        description="Gait recognition from silhouettes.\n\nexample:\n  gaitformer demo",
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"gaitformer {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in _COMMANDS.split():
        module = import_module(f"gaitformer.cli.{name}")
        description = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        add_plugin(command)
    return parser


def _skip_the_last_collection() -> None:
    """Skip the garbage collection at exit, which would take a quarter of a short command."""
    if not (plugins or "triton" in sys.modules):  # a plugin may have open files, and triton reports leaks
        gc.freeze()


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a log file's encoding may lack a subject's script
        sys.stdout.reconfigure(errors="backslashreplace")
    if argv is None:  # the process is ours
        warnings.filterwarnings("ignore", "Image size")  # Pillow's warning; we refuse such images ourselves
        atexit.register(_skip_the_last_collection)
    parser = build_parser()
    args, unknown = parser.parse_known_args(argv)
    if unknown and args.command in ("train", "ablate") and unknown[0].startswith("--"):
        parser.error(str(unknown_setting(unknown[0][2:].partition("=")[0])))
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    with outliving_the_terminal() as output:
        status = exit_status(lambda: import_module(f"gaitformer.cli.{args.command}").run(args))
        if output.error and not isinstance(output.error, BrokenPipeError):
            print_error(f"gaitformer: error: standard output was lost ({output.error})")
            return status or 1
    return status
