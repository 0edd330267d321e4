"""A whole OpenGait YAML file as our settings."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gaitformer.errors import InputError
from gaitformer.opengait.configs import recipe
from gaitformer.opengait.configs.data import Data, evaluator_settings, read_data
from gaitformer.opengait.configs.keys import Keys, Refusal
from gaitformer.opengait.configs.models import Settings, model_settings


class Translation(NamedTuple):
    """The settings from one file. `refused` names each piece of its training recipe that they lack."""

    settings: Settings
    data: Data
    refused: list[str]


def translate(root: Keys, path: Path) -> Translation:
    """Translate a file into our settings. Raise InputError if embeddings or scores would differ."""
    try:
        data, evaluator, trainer = map(root.section, ["data_cfg", "evaluator_cfg", "trainer_cfg"])
        model = model_settings(root.section("model_cfg"), data.text("dataset_name", "CASIA-B"))
        described, settings = read_data(data, evaluator, path), model | evaluator_settings(evaluator)
        root.ignore("loss_cfg optimizer_cfg scheduler_cfg")
        root.refuse_unread(inner=False)
    except Refusal as refusal:
        raise InputError(f"{path}: {refusal}") from None
    pieces: list[Callable[[], Settings]] = [
        lambda: recipe.loss_settings(root, model),
        lambda: recipe.optimizer_settings(root),
        lambda: recipe.schedule_settings(root),
        lambda: recipe.step_settings(trainer),
        lambda: recipe.sampler_settings(trainer),
        lambda: recipe.transform_settings(trainer, training=True),
        lambda: recipe.check_trainer(trainer, model),
    ]
    refused = []
    for piece in pieces:
        try:
            settings |= piece()
        except Refusal as refusal:
            refused.append(str(refusal))
    return Translation(settings, described, refused)


def training_settings(root: Keys, path: Path) -> Settings:
    """The settings to train with, if all of the file can be honoured."""
    settings, data, refused = translate(root, path)
    if refused:
        raise InputError(f"{path}: " + ".\n  ".join(refused))
    if data.partition and (data.partition.is_file() or not data.is_official):
        settings["split.partition"] = str(data.partition)
    return settings
