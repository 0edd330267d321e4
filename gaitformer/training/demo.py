"""The demo: renders synthetic walkers, trains a small model, and scores it on people it has not seen."""

import shlex
from dataclasses import replace
from itertools import count
from pathlib import Path

from gaitformer.config.files import load_config
from gaitformer.config.split import subject_numbers
from gaitformer.console import console, track
from gaitformer.data.partitions import choose_split, select
from gaitformer.data.sampling import Sampling
from gaitformer.data.source import load_sequences, open_dataset
from gaitformer.data.walkers import write_walkers
from gaitformer.devices import pick_device
from gaitformer.errors import InputError
from gaitformer.evaluation.protocols import protocol_of
from gaitformer.evaluation.report import Report, format_score
from gaitformer.evaluation.scoring import apply_protocol
from gaitformer.inference.embedding import BatchEmbedder
from gaitformer.outputs import PathLike
from gaitformer.run_folder import check_unused
from gaitformer.training.api import train
from gaitformer.training.starting import initial_model


def demo(out: PathLike | None = None, steps: int | None = None, device: str = "auto") -> Report:
    """Train and score a small fused model on synthetic walkers. This is `gaitformer demo`.

    Args:
        out: A folder for the run and its walkers. By default a new runs/demo-N.
        steps: Training steps, in place of the `demo` preset's.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.

    Returns:
        The trained model's results on the synthetic test subjects.
    """
    out = Path(out or next(path for n in count(1) if not (path := Path("runs", f"demo-{n}")).exists()))
    check_unused(out)
    if (data := out / "walkers").exists():
        raise InputError(f"{data} already exists; choose another folder")
    config, where = load_config("demo", {"steps": str(steps)} if steps else None), pick_device(str(device))

    console.print(f"Rendering synthetic walkers into {data}, laid out like CASIA-B")
    for subject in track(sorted(subject_numbers(f"{config.split.train},{config.split.test}")), "Rendering"):
        write_walkers(data, subject)
    trained = train(config, data=data, out=out, fused=True, device=str(where)).model
    models = initial_model(config, fused=True).to(where), trained.to(where)

    with open_dataset(data) as opened:
        split = choose_split(opened.dataset, opened.labels, config.split, None)
        unseen = load_sequences(opened, select(opened.labels, split, "test", data), split.test, "test")
    labels, sampling = [x.label for x in unseen], Sampling.of(config)
    before, after = (
        apply_protocol(protocol_of(opened.dataset), BatchEmbedder(model, sampling)(unseen), labels, split)
        for model in models
    )
    people = len(split.test)
    lines = [f"Synthetic rank-1 (%) on {people} unseen people, across views (chance is {100 / people:.0f}):"]
    for label, report in (("before training", before), ("after training", after)):
        scores = "  ".join(f"{name} {format_score(value):>5}" for name, value in report.rank1.items())
        lines.append(f"  {label:<16} {scores}")
    command = shlex.join(["gaitformer", "eval", str(out), "--data", str(data), "--fused"])
    return replace(after, text="\n\n".join([after.text, "\n".join(lines), f"Next: {command}"]))
