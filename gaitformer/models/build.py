"""From settings to a model."""

from pathlib import Path

from gaitformer.config.model import ModelConfig
from gaitformer.models.base import GaitModel
from gaitformer.models.gaitformer import GaitFormer
from gaitformer.models.gaitgl import GaitGL
from gaitformer.models.gaitpart import GaitPart
from gaitformer.models.gaitset import GaitSet

_MODELS = {"gaitformer": GaitFormer, "gaitset": GaitSet, "gaitpart": GaitPart, "gaitgl": GaitGL}


def new_model(config: ModelConfig, fused: bool = False) -> GaitModel:
    return _MODELS[config.architecture](config, fused)


def build_model(preset: str | Path, fused: bool = False) -> GaitModel:
    """A freshly initialised model, classifier included, from a preset's name or a YAML file."""
    from gaitformer.config.files import load_config  # the models themselves need torch alone

    return new_model(load_config(preset).model, fused)
