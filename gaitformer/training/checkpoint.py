"""Everything that resuming needs, in one file that is replaced atomically.

The learning rate and every batch are functions of the settings and the step, so those two are the whole state
of the schedule and of the sampler. Nothing in the file depends on the devices or the path.
"""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from gaitformer.config.files import dump_config, parse_config
from gaitformer.config.schema import Config
from gaitformer.data.partitions import Partition
from gaitformer.data.seen import Seen, read_seen
from gaitformer.data.sequence import Sequence
from gaitformer.errors import InputError
from gaitformer.run_folder import CHECKPOINT, CONFIG, WEIGHTS
from gaitformer.runs import TRAINED_ON
from gaitformer.tensor_files import first_misfit, read_tensors, write_tensors
from gaitformer.training.step import Stepper

FORMAT_VERSION = "1"
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")
_SAMPLED = 256


@dataclass(frozen=True)
class DataSummary:
    """Tells whether a run is resumed on its own data, in whatever form and place that now has."""

    subjects: int
    sequences: int
    frames: int
    digest: str

    def __str__(self) -> str:
        return f"{self.subjects:,} subjects, {self.sequences:,} sequences and {self.frames:,} frames"


def summarise_data(sequences: list[Sequence], partition: Partition | None) -> DataSummary:
    """It covers every label and length, the test subjects' names, and a sample of the frames."""
    described = [(*sequence.label[:3], len(sequence.frames)) for sequence in sequences]
    digest = hashlib.sha256(json.dumps([described, sorted(partition.test if partition else ())]).encode())
    for sequence in sequences[:: max(1, len(sequences) // _SAMPLED)]:
        digest.update(sequence.frames[0].tobytes() + sequence.frame_numbers.astype("<i8").tobytes())
    subjects = len({sequence.label.subject for sequence in sequences})
    return DataSummary(subjects, len(sequences), sum(row[-1] for row in described), digest.hexdigest())


@dataclass(frozen=True)
class Header:
    step: int
    config: Config
    data: DataSummary
    seen: Seen | None  # None in a checkpoint of release 0.3.0 or earlier


def read_header(folder: Path) -> Header | None:
    """None if the folder holds no run."""
    path = folder / CHECKPOINT
    if not path.exists():
        if (folder / WEIGHTS).exists() or (folder / CONFIG).exists():
            raise InputError(
                f"{folder} has no {CHECKPOINT} to resume from; start another run with --init {folder}"
            )
        return None
    metadata = read_tensors(path, FORMAT_VERSION, load=False)[1]
    try:
        config, data = metadata["config"], DataSummary(**json.loads(metadata["data"]))
    except (KeyError, ValueError, TypeError):
        raise InputError(f"{path} is corrupt, or is no checkpoint") from None
    settings = parse_config(config, path)
    seen = read_seen(metadata[TRAINED_ON], settings, path) if TRAINED_ON in metadata else None
    return Header(int(metadata["step"]), settings, data, seen)


def save_checkpoint(folder: Path, stepper: Stepper, header: Header) -> None:
    tensors = {f"model.{name}": tensor for name, tensor in stepper.model.state_dict().items()}
    for name, parameter in stepper.model.named_parameters():
        tensors |= {
            f"{key}.{name}": value for key, value in stepper.optimizer.state.get(parameter, {}).items()
        }
    metadata = {"step": str(header.step), "config": dump_config(header.config)}
    metadata |= {"data": json.dumps(asdict(header.data)), "scaler": json.dumps(stepper.scaler.state_dict())}
    metadata |= {TRAINED_ON: header.seen.to_text()} if header.seen else {}
    write_tensors(folder / CHECKPOINT, tensors | {"random": torch.get_rng_state()}, FORMAT_VERSION, metadata)


def restore_checkpoint(folder: Path, stepper: Stepper) -> int:
    """Returns its step."""
    tensors, metadata = read_tensors(folder / CHECKPOINT, FORMAT_VERSION)
    model, optimizer = stepper.model, stepper.optimizer
    parameters = dict(model.named_parameters()) if int(metadata["step"]) else {}
    expected = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    for name, parameter in parameters.items():
        expected |= {f"{key}.{name}": torch.zeros(()) if key == "step" else parameter for key in _MOMENTS}
    if misfit := first_misfit(expected | {"random": torch.get_rng_state()}, tensors):
        raise InputError(f"{folder / CHECKPOINT} does not fit its own settings, at {misfit!r}")

    model.load_state_dict({name: tensors[f"model.{name}"] for name in model.state_dict()})
    names = {parameter: name for name, parameter in parameters.items()}
    order = [
        parameter for group in optimizer.param_groups for parameter in group["params"] if parameter in names
    ]
    # The copies are aligned in memory as a running optimiser's are, and outlive the file.
    state = {
        index: {key: tensors[f"{key}.{names[x]}"].clone() for key in _MOMENTS}
        for index, x in enumerate(order)
    }
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    if scaler := json.loads(metadata.get("scaler", "{}")):
        stepper.scaler.load_state_dict(scaler)
    torch.set_rng_state(tensors["random"])
    return int(metadata["step"])
