"""Times the fused path beside the eager reference and torch.compile, after checking that they agree.

example:
  python bench/run.py --quick --json quick.json
"""

import json
import os
import sys
from argparse import BooleanOptionalAction, Namespace, RawDescriptionHelpFormatter
from dataclasses import asdict
from pathlib import Path

if __name__ == "__main__":  # measure this checkout, whether or not it is installed
    ROOT = Path(__file__).resolve().parent.parent
    sys.path[:1] = [str(ROOT), str(ROOT / "kernels")]
    os.environ.setdefault("KINETO_LOG_LEVEL", "99")  # the profiler that measures memory announces each use

import torch

from bench.cases import CASES, Contender, Setup
from bench.measure import measure_case
from bench.report import describe_machine, format_table
from gait_kernels.backend import interpreting
from gaitformer.cli.options import Parser, add_device, positive, prepare_json_target
from gaitformer.devices import DTYPES, pick_device, pick_precision
from gaitformer.errors import GaitFormerError, InputError


def parse_arguments(argv: list[str] | None) -> Namespace:
    parser = Parser(prog="bench/run.py", description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument(
        "--quick", action="store_true", help="a small whole model, fewer repeats, no torch.compile"
    )
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="also write the results here, after each case"
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    parser.add_argument("--clips", type=positive, metavar="N", help="clips in a batch, at least 2")
    parser.add_argument("--repeats", type=positive, metavar="N", help="timed samples of each path")
    parser.add_argument(
        "--precision", choices=["auto", *DTYPES], default="auto", help="auto is as in training"
    )
    parser.add_argument("--compile", action=BooleanOptionalAction, help="include torch.compile")
    add_device(parser)
    args = parser.parse_args(argv)
    if args.clips == 1:
        parser.error("--clips must be at least 2, for batch norm")
    return args


def default_clips(device: torch.device) -> tuple[int, int]:
    """For the operations, and for the whole model. 256 is the paper's batch for OU-MVLP."""
    if device.type != "cuda":
        return 16, 4
    return 256, 256 if torch.cuda.mem_get_info(device)[0] > 60 * 2**30 else 16


def run(args: Namespace) -> None:
    if interpreting():
        raise InputError("TRITON_INTERPRET is set, and the interpreter's time is not a speed: unset it")
    device = pick_device(args.device)
    precision = pick_precision(args.precision, device)
    clips, model_clips = (args.clips, args.clips) if args.clips else default_clips(device)
    setup = Setup(device, DTYPES[precision], clips, model_clips, "casiab-small" if args.quick else "oumvlp")
    compiling = not args.quick if args.compile is None else args.compile
    contenders: list[Contender] = ["reference", "compiled", "fused"] if compiling else ["reference", "fused"]
    repeats = args.repeats or (3 if args.quick else 11)
    if args.json:
        prepare_json_target(args.json)
    torch.backends.cudnn.benchmark = True

    machine = describe_machine(device)
    print(f"{machine['device']}, {machine['threads']} threads, torch {machine['torch']}, {precision}")
    print(f"Fused path: {machine['fused_path']}. Whole model: {setup.preset}. {repeats} samples each.")
    if not compiling:
        print("torch.compile is left out; --compile adds it, and some minutes.")
    cases = {}
    for name in args.cases:
        case = CASES[name]
        print(f"Measuring: {case.title}", file=sys.stderr)
        paths = {
            path: asdict(result) for path, result in measure_case(case, setup, contenders, repeats).items()
        }
        cases[name] = {"clips": model_clips if case.whole_model else clips, "paths": paths}
        if args.json:
            record = {"format_version": 1, "machine": machine, "precision": precision, "preset": setup.preset}
            args.json.write_text(json.dumps(record | {"cases": cases}, indent=1) + "\n", encoding="utf-8")
    print(f"\n{format_table(cases)}")


def main(argv: list[str] | None = None) -> int:
    try:
        run(parse_arguments(argv))
    except (GaitFormerError, OSError) as error:
        print(f"bench/run.py: error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
