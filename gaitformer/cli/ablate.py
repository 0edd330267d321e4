"""Train and score each variant of a grid over several seeds, and print their means and spreads.

GRID is built in, or a YAML file with lines such as `shallow: {model.blocks: 2}`. If this is stopped, run it
again to continue. It also takes more seeds or variants later.

example:
  gaitformer ablate components --config casiab-small --data data/casia-b --out runs/ablation --jobs 2 --fused
"""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from gaitformer.cli.options import (
    add_data_and_path,
    add_partition,
    add_settings,
    check_exists,
    given_settings,
    positive,
    whole,
)
from gaitformer.config.files import config_texts
from gaitformer.errors import GaitFormerError, InputError
from gaitformer.outputs import ABLATION_CSV, ABLATION_JSON, check_outputs
from gaitformer.training.ablation_grids import grid_names, read_grid


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s GRID --config PRESET_OR_FILE --data PATH --out DIR [options] [--SETTING VALUE ...]"
    )
    parser.add_argument("grid", metavar="GRID", help=f"{', '.join(grid_names())}, or a YAML file")
    parser.add_argument("--config", required=True, metavar="PRESET_OR_FILE", help="what the variants change")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the runs and the results")
    add_data_and_path(parser)
    add_partition(parser)
    parser.add_argument("--seeds", type=whole, nargs="+", default=[0, 1], metavar="N", help="default: 0 1")
    parser.add_argument(
        "--jobs", type=positive, default=1, metavar="N", help="runs at a time; they share the cores or GPUs"
    )
    add_settings(parser, without=("seed",))


def run(args: Namespace) -> None:
    check_exists(args.data, args.partition)
    variants = read_grid(args.grid, args.config, given_settings(args))
    if len(set(args.seeds)) < len(args.seeds):
        raise InputError("--seeds names a seed twice")
    json_path, csv_path = args.out / "results.json", args.out / "results.csv"
    check_outputs({ABLATION_JSON: json_path, ABLATION_CSV: csv_path}, [args.partition])

    import torch

    from gaitformer.cli.main import main
    from gaitformer.console import console
    from gaitformer.data.source import open_dataset
    from gaitformer.devices import pick_device
    from gaitformer.outputs import lock_folder
    from gaitformer.training.ablation import Cell, claim, data_digest, plan_cells, run_cells, summarise

    device = pick_device(args.device)
    devices = [f"cuda:{n}" for n in range(torch.cuda.device_count())] if str(device) == "cuda" else [device]
    with open_dataset(args.data, variants[0].config.split.dataset, args.subject_level) as dataset:
        digest = data_digest(dataset)

    def commands(cell: Cell, slot: int) -> list[list[str]]:
        shared = [
            f"--data={args.data}",
            f"--device={devices[slot % len(devices)]}",
            *["--fused"] * args.fused,
            *[f"--subject-level={args.subject_level}"] * bool(args.subject_level),
        ]
        config = replace(cell.variant.config, seed=cell.seed)
        settings = [f"--{name}={text}" for name, text in config_texts(config).items()]
        evaluation = [f"--json={cell.scores}", f"--dataset={config.split.dataset}"]
        return [
            ["train", "--config=casiab", f"--out={cell.run}", "--resume", *shared, *settings],
            ["eval", str(cell.run.absolute()), *evaluation, *shared],
        ]

    args.out.mkdir(parents=True, exist_ok=True)
    with lock_folder(args.out):
        for variant in variants:
            claim(args.out, variant, digest)
        cells = plan_cells(args.out, variants, args.seeds)
        left = [cell for cell in cells if not cell.is_done]
        console.print(f"{len(cells) - len(left)} of {len(cells)} runs are done.")
        failed = run_cells(left, commands, main, max(1, min(args.jobs, len(left))))
        if (report := summarise(cells)).rows:
            report.write_json({"config": args.config}, json_path, ABLATION_JSON)
            report.write_csv({"config": args.config}, csv_path, ABLATION_CSV)
            console.print(f"\n{report.text}")
    if failed:
        raise GaitFormerError(
            f"{len(failed)} of {len(cells)} runs failed, the first as {failed[0].log} tells"
        )
