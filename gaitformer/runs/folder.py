"""A run folder's file names, and the checks that need no torch, so that a wrong path fails at once."""

import os
from pathlib import Path

from gaitformer.errors import InputError

CONFIG, PARTITION, LOGS = "config.yaml", "partition.json", "logs"
TEXT_LOG, TRACE = "log.txt", "trace.json"
WEIGHTS, CHECKPOINT = "model.safetensors", "checkpoint.safetensors"


def check_run(folder: Path) -> None:
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).is_file():
            problem = f"has no {name}" if folder.is_dir() else "is not a folder"
            raise InputError(f"{folder} {problem}; expected a run that `gaitformer train` has saved")


def has_begun(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in (CHECKPOINT, WEIGHTS, CONFIG))


def check_unused(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; a run needs a folder")
    for name in (CHECKPOINT, WEIGHTS, CONFIG):
        if os.path.lexists(folder / name):
            advice = "add --resume, or " if name == CHECKPOINT else ""
            raise InputError(f"{folder} already holds a run ({name}); {advice}choose another folder")
