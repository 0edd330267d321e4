"""Render synthetic walkers, train a small fused model, and score it on people it has not seen.

It needs no download, and takes about 2 minutes on 2 cores.

example:
  gaitformer demo --out runs/walkers
"""

import shlex
from argparse import ArgumentParser, Namespace
from itertools import count
from pathlib import Path

from gaitformer.cli.options import add_device, positive
from gaitformer.config.files import load_config
from gaitformer.config.split import subject_numbers
from gaitformer.errors import InputError
from gaitformer.run_folder import check_unused


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="for the run and its walkers (default: a new runs/demo-N)"
    )
    parser.add_argument(
        "--steps", type=positive, metavar="N", help="training steps, in place of the preset's"
    )
    add_device(parser)


def run(args: Namespace) -> None:
    out = args.out or next(path for n in count(1) if not (path := Path("runs", f"demo-{n}")).exists())
    data = out / "walkers"
    check_unused(out)
    if data.exists():
        raise InputError(f"{data} already exists; choose another folder")

    from gaitformer.console import console, track
    from gaitformer.data.partitions import choose_split, select
    from gaitformer.data.source import load_sequences, open_dataset
    from gaitformer.data.walkers import write_walkers
    from gaitformer.devices import pick_device
    from gaitformer.evaluation.protocols import score
    from gaitformer.evaluation.report import format_score
    from gaitformer.inference.embedding import embed_sequences
    from gaitformer.training.loop import Job, train
    from gaitformer.training.starting import initial_model

    config = load_config("demo", {"steps": str(args.steps)} if args.steps else None)
    device = pick_device(args.device)

    console.print(f"Rendering synthetic walkers into {data}, laid out like CASIA-B")
    for subject in track(sorted(subject_numbers(f"{config.split.train},{config.split.test}")), "Rendering"):
        write_walkers(data, subject)
    with open_dataset(data) as dataset:
        split = choose_split(dataset.name, dataset.labels, config.split, None)
        seen, unseen = (
            load_sequences(dataset, select(dataset.labels, split, role, data), subjects, role)
            for subjects, role in ((split.train, "training"), (split.test, "test"))
        )
    labels = [sequence.label for sequence in unseen]
    models = initial_model(config, fused=True).to(device), train(config, seen, Job(out, True, device), split)
    before, after = (
        score(dataset.name, embed_sequences(model, unseen, config.test_frames), labels, split)
        for model in models
    )

    people = len(subject_numbers(config.split.test))
    console.print(f"\n{after.text}\n")
    console.print(
        f"Synthetic rank-1 (%) on {people} unseen people, across views (chance is {100 / people:.0f}):"
    )
    for label, report in (("before training", before), ("after training", after)):
        scores = "  ".join(f"{name} {format_score(value):>5}" for name, value in report.json["rank1"].items())
        console.print(f"  {label:<16} {scores}")
    console.print(f"\nNext: {shlex.join(['gaitformer', 'eval', str(out), '--data', str(data), '--fused'])}")
