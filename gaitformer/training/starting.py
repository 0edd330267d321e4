"""Where a run starts from: a seed, another run's weights, or its own checkpoint."""

from dataclasses import replace
from pathlib import Path

import torch

from gaitformer.config.schema import Config
from gaitformer.config.settings import differences
from gaitformer.data.partitions import Partition
from gaitformer.errors import InputError
from gaitformer.masks.pipeline import Method
from gaitformer.masks.sequence import Label
from gaitformer.models.model import GaitModel
from gaitformer.runs.folder import PARTITION
from gaitformer.runs.run import Run, build_model, load_run
from gaitformer.runs.seen import UNSURE, Seen
from gaitformer.runs.tensor_files import first_misfit
from gaitformer.runtime.console import console
from gaitformer.training.checkpoint import DataSummary, Header
from gaitformer.training.losses import Objective
from gaitformer.training.step import build_optimizer, learning_rate

_CLASSIFIER = "head.classifier"
_FREE = ("log_every", "save_every")  # they change no weight
_DELIBERATE = ("steps", "micro_batch", "precision", "deterministic", "optimizer.", "validation.every")


def initial_model(config: Config, fused: bool) -> GaitModel:
    """The weights that training starts from. They depend on the seed, not on the path or the device."""
    torch.manual_seed(config.seed)
    return build_model(config, fused)


def check_config(config: Config) -> None:
    """Build each part once, so that a setting that one refuses is found before any data is read."""
    with torch.random.fork_rng(devices=[]):
        model = GaitModel(replace(config.model, classes=2))
        count = 2 * config.batch.subjects
        embeddings = model.head(torch.ones(count, *model.token_shape)).flatten(1, 2)
        Objective(config.loss, model)(model, embeddings, torch.arange(count) % 2)
    build_optimizer(model, config.optimizer)
    learning_rate(1, config)


def read_init(run: Path) -> Run:
    first = load_run(run)
    if broken := [name for name, x in first.model.state_dict().items() if not x.isfinite().all()]:
        raise InputError(
            f"{run} has weights that are not finite, such as {broken[0]}; start from another run"
        )
    return first


def seen_after(
    first: Run,
    run: Path,
    config: Config,
    labels: list[Label],
    partition: Partition | None,
    method: Method,
    other_people: bool,
) -> Seen:
    """Add `labels` to the record of whom `first` was trained on. Refuse a test subject who is in it."""
    if first.seen is None:
        raise InputError(f"{run} has lost its {PARTITION}, which says whom it was trained on")
    dataset = config.split.dataset
    other_people = other_people or first.seen.are_strangers(dataset, labels)
    tested = partition.test if partition and not other_people else frozenset()
    if (tested or config.validation.subjects) and not other_people and first.seen.is_unsure(dataset, labels):
        raise InputError(f"{run} {UNSURE}, or add --other-people if these subjects are new to it")
    if shared := tested & first.seen.among(dataset, labels + [Label(name, "", "") for name in tested]):
        raise InputError(
            f"{run} was trained on {len(shared)} of this run's test subjects, such as {min(shared)}. "
            "Choose other test subjects or, if they only share their names, add --other-people"
        )
    return first.seen.then(config, labels, method, other_people)


def load_all_but_classifier(model: GaitModel, config: Config, first: Run, run: Path) -> None:
    """Load another run's weights, without its classifier, as the paper's second stage does."""
    own, given = (
        {name: x for name, x in m.state_dict().items() if not name.startswith(_CLASSIFIER)}
        for m in (model, first.model)
    )
    changes = ", ".join(
        f"{name} is {theirs} there and {ours} here"
        for name, (theirs, ours) in differences(first.config, config).items()
        if name.startswith("model.") and name != "model.classes"
    )
    if first_misfit(own, given):
        raise InputError(f"the model of {run} does not fit this one: {changes}")
    model.load_state_dict(given, strict=False)
    values = sum(tensor.numel() for tensor in given.values())
    console.print(
        f"Loaded the model of {run} at step {first.step:,}: {values:,} values."
        + (
            f" The classifier is new, for {config.model.classes:,} classes."
            if hasattr(model.head, "classifier")
            else ""
        )
    )
    if changes:
        console.print(f"Settings differ: {changes}.")


def continued_config(
    saved: Header, config: Config, data: DataSummary, overridden: set[str], run: Path
) -> Config:
    """The settings to resume with. Only some may change, and only if the command line has them."""
    if data != saved.data:
        other = data if str(data) != str(saved.data) else "other frames, names or test subjects"
        raise InputError(f"{run} was trained on {saved.data}, but this data and split have {other}")
    config = replace(config, split=saved.config.split)  # they have just been found to agree
    named = {_last_name(name) for name in overridden}
    for name, (before, value) in differences(saved.config, config).items():
        if name in _FREE:
            continue
        is_named = _last_name(name) in named or ("optimizer.schedule" in named and "unset" in (before, value))
        if not (is_named and name.startswith(_DELIBERATE) and name != "optimizer.algorithm"):
            advice = "that cannot change" if is_named else "leave out --config to resume as it was"
            raise InputError(f"{run} was trained with {name} {before}, not {value}; {advice}")
        console.print(f"From here on, {name} is {value} in place of {before}.")
    if config.steps < saved.step:
        raise InputError(f"{run} has trained {saved.step:,} steps already, more than {config.steps:,}")
    return config


def _last_name(name: str) -> str:
    """optimizer.schedule.final-lr -> optimizer.final_lr"""
    words = name.replace("-", "_").split(".")
    return ".".join(words[:1] + words[1:][-1:])
