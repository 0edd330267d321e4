"""The demo: trains a small model on synthetic walkers, scores it, and names a walker in a rendered video."""

import shlex
from dataclasses import replace
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import numpy as np

from gaitformer.config.files import load_config
from gaitformer.config.split import subject_numbers
from gaitformer.data.partitions import choose_split, select
from gaitformer.data.sampling import Sampling
from gaitformer.data.source import load_sequences, open_dataset
from gaitformer.errors import InputError
from gaitformer.evaluation.protocols import protocol_of
from gaitformer.evaluation.report import Report, format_score
from gaitformer.evaluation.scoring import apply_protocol
from gaitformer.inference.embedding import BatchEmbedder
from gaitformer.inference.gallery import enroll
from gaitformer.inference.recognizer import load
from gaitformer.masks.sequence import MARGIN, Sequence
from gaitformer.runs.folder import check_unused
from gaitformer.runtime.console import console, track
from gaitformer.runtime.devices import pick_device
from gaitformer.runtime.outputs import PathLike
from gaitformer.simulation.rendering import film_walk
from gaitformer.simulation.walkers import write_walkers
from gaitformer.training.api import train
from gaitformer.training.starting import initial_model


def demo(out: PathLike | None = None, steps: int | None = None, device: str = "auto") -> Report:
    """Train and score a small fused model on synthetic walkers. This is `gaitformer demo`.

    Args:
        out: A folder for the run, its walkers, their gallery and the video. By default a new runs/demo-N.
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
    parts = [after.text, "\n".join(lines), f"Next: {command}", _name_a_walker(out, unseen, device)]
    return replace(after, text="\n\n".join(parts))


def _name_a_walker(run: Path, unseen: list[Sequence], device: str) -> str:
    """Enroll one walk of each unseen person, film another of the first of them, and identify the video."""
    if not find_spec("av"):
        return 'To see it name a walker in a video too, install the video extra: pip install ".[video]"'
    model, gallery, video = load(run, fused=True, device=device), run / "people.npz", run / "visitor.mp4"
    side_views = [x for x in unseen if x.label.view == "090"]
    people = enroll(model, [x for x in side_views if x.label.condition == "nm-01"], gallery=gallery).people
    visitor = next(x for x in side_views if x.label.condition == "nm-05")
    film_walk(video, visitor.frames[..., MARGIN:-MARGIN], np.random.default_rng(0))
    answer = model.identify(video, gallery).answers[0]
    command = shlex.join(["gaitformer", "identify", str(run), str(video), "--gallery", str(gallery)])
    return (
        f"Enrolled the {len(people)} unseen people, and rendered a video of {visitor.label.subject}.\n"
        f"  {command}\n"
        f"The walker from {answer.start:.2f} s to {answer.end:.2f} s is named {answer.ranking[0].subject}."
    )
