"""Count each model's parameters and MACs, and time its embedding, beside the paper's Tables 5 and 10.

example:
  gaitformer complexity
  gaitformer complexity casiab-small gaitpart-casiab --no-speed --json sizes.json
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from gaitformer.cli.options import add_device, positive
from gaitformer.config.files import load_config
from gaitformer.console import console, track
from gaitformer.outputs import COMPLEXITY, check_outputs


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "configs", nargs="*", metavar="PRESET_OR_FILE", help="default: the paper's six models"
    )
    parser.add_argument("--no-speed", action="store_true", help="only count")
    parser.add_argument(
        "--clips", type=positive, metavar="N", help="in a batch (default: 64 on a GPU, 2 on a CPU)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    add_device(parser)


def run(args: Namespace) -> None:
    given = {name: load_config(name).model for name in args.configs}
    check_outputs({COMPLEXITY: args.json})

    import torch

    from gait_kernels import describe_backend
    from gaitformer.devices import describe_device, pick_device
    from gaitformer.evaluation import complexity

    models = given or {name: load_config(name).model for name in complexity.PAPER}
    device = pick_device(args.device)
    clips = args.clips or (64 if device.type == "cuda" else 2)
    rows = [
        complexity.count(name, models[name])
        | ({} if args.no_speed else complexity.measure(models[name], device, clips))
        for name in track(list(models), "Measuring")
    ]
    method = {"counts": "one clip of 30 x 64 x 44, with the classifier"}
    if not args.no_speed:
        method["speed"] = (
            f"embedding {clips} such clips at a time in fp32, the median of {complexity.ROUNDS} rounds, on "
            f"{describe_device(device)} with torch {torch.__version__}; fused is {describe_backend(device)}"
        )
    report = complexity.report(rows)
    if args.json:
        report.write_json(method, args.json, COMPLEXITY)
    console.print("\n".join([report.text, *(f"{name.title()}: {text}." for name, text in method.items())]))
