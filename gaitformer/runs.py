"""A run folder: config.yaml, model.safetensors and TensorBoard's logs/."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from gaitformer.configs.files import dump_config, load_config
from gaitformer.configs.schema import Config
from gaitformer.data.partitions import Partition
from gaitformer.errors import InputError
from gaitformer.files import write_atomically
from gaitformer.models.gaitformer import GaitFormer

FORMAT_VERSION = "1"  # of the whole folder; it is kept in the weights' metadata
CONFIG, WEIGHTS, LOGS, PARTITION = "config.yaml", "model.safetensors", "logs", "partition.json"


@dataclass(frozen=True)
class Run:
    config: Config
    model: GaitFormer
    step: int


def check_unused(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; a run needs a folder")
    for name in (WEIGHTS, CONFIG):
        if os.path.lexists(folder / name):
            raise InputError(f"{folder} already holds a run ({name}); choose another folder")


def create_run(folder: Path, config: Config, partition: Partition | None = None) -> None:
    """Claim `folder` by writing the resolved config. Of two jobs that race for it, one fails."""
    check_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / CONFIG).open("x", encoding="utf-8") as file:
        file.write(dump_config(config))
    if partition and config.split.partition:
        write_atomically(folder / PARTITION, json.dumps(partition.to_json(), indent=1).encode())


def save_weights(folder: Path, model: GaitFormer, step: int) -> None:
    """Replace the weights atomically: a failed save leaves the earlier ones."""
    content = save(model.state_dict(), metadata={"format_version": FORMAT_VERSION, "step": str(step)})
    write_atomically(folder / WEIGHTS, content)


def load_run(folder: Path, fused: bool = False) -> Run:
    """The run's model on the CPU, in evaluation mode. Either path loads any run."""
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).is_file():
            problem = f"has no {name}" if folder.is_dir() else "is not a folder"
            raise InputError(f"{folder} {problem}; expected a run that `gaitformer train` has saved")
    weights, step = _read_weights(folder / WEIGHTS)
    config = load_config(folder / CONFIG)
    model = GaitFormer(config.model, fused)
    expected, found = (
        {name: x.shape for name, x in state.items()} for state in (model.state_dict(), weights)
    )
    if differing := expected.items() ^ found.items():
        raise InputError(f"{folder}: {WEIGHTS} does not fit the model in {CONFIG}, at {min(differing)[0]!r}")
    model.load_state_dict(weights)
    return Run(config, model.eval(), step)


def _read_weights(path: Path) -> tuple[dict[str, torch.Tensor], int]:
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            weights = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or corrupt ({error})") from None
    version, step = metadata.get("format_version"), metadata.get("step", "")
    if version not in (None, FORMAT_VERSION):
        raise InputError(
            f"{path} has format {version!r}, and this release reads format {FORMAT_VERSION}: upgrade"
        )
    if version is None or not step.isdecimal():
        raise InputError(f"{path} was not written by `gaitformer train`")
    return weights, int(step)
