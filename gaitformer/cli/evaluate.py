"""Score a run by CASIA-B's protocol: rank-1 by view and condition.

example:
  gaitformer eval runs/small --data CASIA-B-pkl --fused --json results.json
"""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from gaitformer.cli.options import add_data_and_path, positive, prepare_json_target


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a folder that `gaitformer train` wrote")
    add_data_and_path(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument(
        "--subjects", metavar="RANGES", help="such as 075-100 (default: the run's split.test)"
    )
    parser.add_argument(
        "--all-frames", action="store_true", help="take every frame, not the segments' centres"
    )
    parser.add_argument(
        "--batch-size",
        type=positive,
        metavar="N",
        help="sequences at a time (default: 64 on a GPU, 4 on a CPU)",
    )


def run(args: Namespace) -> None:
    from gaitformer.console import console
    from gaitformer.data.loading import load_sequences
    from gaitformer.data.tree import find_entries
    from gaitformer.devices import describe_path, pick_device
    from gaitformer.evaluation.embed import embed_sequences
    from gaitformer.evaluation.protocol import check_scorable, score_views
    from gaitformer.evaluation.report import format_table, to_json
    from gaitformer.runs import load_run

    device = pick_device(args.device)
    saved = load_run(args.run, args.fused)
    subjects = replace(saved.config.split, test=args.subjects or saved.config.split.test).test
    entries = find_entries(args.data, subjects, "test")
    check_scorable(entries)
    if args.json:
        prepare_json_target(args.json)
    sequences = load_sequences(entries, subjects, "test")

    frames = None if args.all_frames else saved.config.test_frames
    sampling = "all frames" if frames is None else f"{frames} segment centres"
    path = describe_path(args.fused, device, "fp32")
    console.print(f"{path}\nWeights of step {saved.step:,} of {saved.config.steps:,}; sampling {sampling}.")
    grids = score_views(
        embed_sequences(saved.model.to(device), sequences, frames, args.batch_size), sequences
    )
    console.print(format_table(grids))
    if args.json:
        found = len({sequence.subject for sequence in sequences})
        method = {"step": saved.step, "sampling": sampling, "path": path, "test_subjects": subjects}
        counts = {"subjects": found, "sequences": len(sequences)}
        args.json.write_text(json.dumps(to_json(grids) | method | counts, indent=2) + "\n", encoding="utf-8")
