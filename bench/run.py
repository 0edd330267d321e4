"""Times the fused path beside the eager reference and torch.compile, after checking that they agree.

example:
  python bench/run.py --quick --json quick.json
"""

import os
import sys
from argparse import BooleanOptionalAction, Namespace, RawDescriptionHelpFormatter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # measure this checkout, whether or not it is installed
    ROOT = Path(__file__).resolve().parent.parent
    sys.path[:1] = [str(ROOT), str(ROOT / "kernels")]
    os.environ.setdefault("KINETO_LOG_LEVEL", "99")  # the profiler that measures memory announces each use

import torch

from bench.cases import CASES
from bench.record import RECORD, describe_machine, without_nan, write_record
from bench.sections import RUN_TRITON, SECTIONS, Plan
from bench.tables import format_tables
from bench.timing import measure_ceilings
from bench.work import Setup
from gait_kernels.backend import describe_backend, interpreting, uses_triton
from gaitformer.cli.options import Parser, add_device, positive
from gaitformer.configs.files import load_config
from gaitformer.devices import DTYPES, pick_device, pick_precision
from gaitformer.errors import GaitFormerError, InputError
from gaitformer.outputs import check_outputs

_TINY = {"model.stages": "[[4],[8]]", "model.bands": "[2,1]", "model.blocks": "1", "batch.frames": "2"}


def parse_arguments(argv: list[str] | None) -> Namespace:
    parser = Parser(prog="bench/run.py", description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument(
        "--quick",
        action="store_true",
        help="the cases only: a small whole model, fewer repeats, no torch.compile",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, as they come")
    parser.add_argument(
        "--sections", nargs="+", choices=SECTIONS, help="default: all that can run, but sweep"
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


def make_setup(args: Namespace) -> Setup:
    device = pick_device(args.device)
    dtype = DTYPES[pick_precision(args.precision, device)]
    if args.tiny:
        config = load_config("demo", _TINY)
        return Setup(device, dtype, args.clips or 2, args.clips or 2, config.batch.frames, config, config)
    clips, model_clips = (8, 2) if args.quick else (16, 4)
    if device.type == "cuda":  # 256 is the paper's batch for OU-MVLP
        clips, model_clips = 256, 256 if torch.cuda.mem_get_info(device)[1] > 60 * 2**30 else 16
    paper, whole = load_config("oumvlp"), load_config("casiab-small" if args.quick else "oumvlp")
    return Setup(
        device, dtype, args.clips or clips, args.clips or model_clips, paper.batch.frames, paper, whole
    )


def choose_sections(args: Namespace, device: torch.device) -> list[str]:
    missing = dict.fromkeys(RUN_TRITON, f"the fused path is {describe_backend(device)}")
    missing = {} if uses_triton(device) else missing
    if sys.platform != "linux":
        missing["data"] = "it reads its memory from /proc"
    if find_spec("triton") is None:
        missing["counts"] = "triton is not installed"
    sections = args.sections or (
        ["cases"] if args.quick or args.cases else [s for s in SECTIONS if s != "sweep"]
    )
    if interpreting() and not set(sections) <= set(RUN_TRITON):
        raise InputError("TRITON_INTERPRET is set, and the interpreter's time is not a speed: unset it")
    for name in filter(missing.__contains__, sections):
        if args.sections:
            raise InputError(f"section {name} cannot run: {missing[name]}")
        print(f"Section {name} is left out: {missing[name]}.")
    return [name for name in sections if name not in missing]


def run(args: Namespace) -> None:
    setup = make_setup(args)
    sections = choose_sections(args, setup.device)
    compiling = not args.quick if args.compile is None else args.compile
    plan = Plan(
        setup, args.cases or list(CASES), compiling, args.repeats or (3 if args.quick else 9), args.tiny
    )
    if args.json:
        check_outputs({RECORD: args.json})
    torch.backends.cudnn.benchmark = True

    record: dict[str, Any] = {
        "machine": describe_machine(setup.device),
        "precision": pick_precision(args.precision, setup.device),
        "preset": "tiny" if args.tiny else "casiab-small" if args.quick else "oumvlp",
        "ceilings": measure_ceilings(setup),
    }
    if "cases" in sections and not compiling:
        print("torch.compile is left out; --compile adds it, and some minutes.")
    for name in sections:
        print(f"Measuring: {name}", file=sys.stderr)
        for results in SECTIONS[name](plan):
            record[name] = results
            if args.json:
                write_record(args.json, record)
    print(format_tables(without_nan(record)))


def main(argv: list[str] | None = None) -> int:
    try:
        run(parse_arguments(argv))
    except (GaitFormerError, OSError) as error:
        print(f"bench/run.py: error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
