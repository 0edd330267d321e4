"""Times the fused path beside the eager reference and torch.compile, after checking that they agree.

example:
  python bench/run.py --quick --json quick.json
"""

import os
import sys
from argparse import BooleanOptionalAction, Namespace, RawDescriptionHelpFormatter
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

if __name__ == "__main__":  # measure this checkout, whether or not it is installed
    ROOT = Path(__file__).resolve().parent.parent
    sys.path[:1] = [str(ROOT), str(ROOT / "kernels")]
    os.environ.setdefault("KINETO_LOG_LEVEL", "99")  # the profiler that measures memory announces each use

import torch

from bench.cases import CASES
from bench.measure import measure_cases
from bench.plan import Plan, Size, make_setup
from bench.record import RECORD, Recorder, write_json
from bench.sections import RUN_TRITON, SECTIONS, run_section
from bench.tables import format_tables
from bench.work import EAGER
from gait_kernels.backend import describe_backend, interpreting, uses_triton
from gaitformer.cli.options import Parser, add_device, positive
from gaitformer.devices import DTYPES, pick_device, pick_precision
from gaitformer.errors import GaitFormerError, InputError
from gaitformer.outputs import check_outputs

_SECTIONS = ["cases", *SECTIONS]


def parse_arguments(argv: list[str] | None) -> Namespace:
    parser = Parser(prog="bench/run.py", description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument(
        "--quick",
        action="store_true",
        help="the cases only: a small whole model, fewer repeats, no torch.compile",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, as they come")
    parser.add_argument(
        "--sections", nargs="+", choices=_SECTIONS, help="default: all that can run, but sweep"
    )
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, help="only these, and by default no other section"
    )
    parser.add_argument("--clips", type=positive, metavar="N", help="clips in a batch, at least 2")
    parser.add_argument("--repeats", type=positive, metavar="N", help="timed samples of each path")
    parser.add_argument(
        "--precision", choices=["auto", *DTYPES], default="auto", help="auto is as in training"
    )
    parser.add_argument("--compile", action=BooleanOptionalAction, help="include torch.compile")
    parser.add_argument(
        "--tiny", action="store_true", help="a toy model throughout, to try the benchmark itself"
    )
    add_device(parser)
    args = parser.parse_args(argv)
    if args.clips == 1:
        parser.error("--clips must be at least 2, for batch norm")
    return args


def choose_sections(args: Namespace, device: torch.device) -> list[str]:
    missing = dict.fromkeys(RUN_TRITON, f"the fused path is {describe_backend(device)}")
    missing = {} if uses_triton(device) else missing
    if sys.platform != "linux":
        missing["data"] = "it reads its memory from /proc"
    if find_spec("triton") is None:
        missing["counts"] = "triton is not installed"
    sections = args.sections or (
        ["cases"] if args.quick or args.cases else [s for s in _SECTIONS if s != "sweep"]
    )
    if interpreting() and not set(sections) <= set(RUN_TRITON):
        raise InputError("TRITON_INTERPRET is set, and the interpreter's time is not a speed: unset it")
    for name in filter(missing.__contains__, sections):
        if args.sections:
            raise InputError(f"section {name} cannot run: {missing[name]}")
        print(f"Section {name} is left out: {missing[name]}.")
    return [name for name in sections if name not in missing]


def run(args: Namespace) -> bool:
    """Returns whether everything could be measured."""
    device = pick_device(args.device)
    precision, sections = pick_precision(args.precision, device), choose_sections(args, device)
    size: Size = "tiny" if args.tiny else "casiab-small" if args.quick else "oumvlp"
    compiling = not args.quick if args.compile is None else args.compile
    check_outputs({RECORD: args.json})
    if "cases" in sections and not compiling:
        print("torch.compile is left out; --compile adds it, and some minutes.")

    with TemporaryDirectory() as scratch:
        setup = make_setup(size, device, precision, args.clips)
        isolated = device.type == "cuda" and sys.platform == "linux"
        plan = Plan(setup, size, args.repeats or (3 if args.quick else 9), Path(scratch), isolated)
        record = Recorder(plan, precision, partial(write_json, args.json) if args.json else lambda _: None)
        for section in sections:
            print(f"Measuring: {section}", file=sys.stderr)
            if section != "cases":
                run_section(section, plan, record)
                continue
            for name in args.cases or CASES:
                print(f"  {CASES[name].title}", file=sys.stderr)
                measure_cases({name: CASES[name].contenders if compiling else EAGER}, plan, record)
    print(format_tables(record.content))
    return "failures" not in record.content


def main(argv: list[str] | None = None) -> int:
    try:
        return 0 if run(parse_arguments(argv)) else 1
    except (GaitFormerError, OSError) as error:
        print(f"bench/run.py: error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
