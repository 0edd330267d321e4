"""Everything that resuming needs, in one file that is replaced atomically.

The learning rate, every batch and all random draws are functions of the settings and the step, so those
two are the whole state of the schedule and of the sampler. Nothing in the file depends on devices or path.
"""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from gaitformer.config.files import dump_config, parse_config
from gaitformer.config.schema import Config
from gaitformer.data.partitions import Partition
from gaitformer.errors import InputError
from gaitformer.masks.sequence import Sequence
from gaitformer.runs.folder import CHECKPOINT, CONFIG, WEIGHTS
from gaitformer.runs.run import TRAINED_ON
from gaitformer.runs.seen import Seen, read_seen
from gaitformer.runs.tensor_files import first_misfit, read_tensors, write_tensors
from gaitformer.training.step import Stepper

FORMAT_VERSION = "1"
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
    """Fingerprint the data: every label and length, the test subjects, and a sample of the frames."""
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
    """Read the checkpoint's step, settings and data summary. Return None if the folder holds no run."""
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


def trained_state(stepper: Stepper) -> dict[str, Any]:
    """The weights of the model and of the losses, and the optimiser's state as `key.parameter`."""
    state = stepper.model.state_dict(prefix="model.") | stepper.objective.state_dict(prefix="loss.")
    for name, parameter in _parameters(stepper).items():
        state |= {f"{key}.{name}": x for key, x in stepper.optimizer.state.get(parameter, {}).items()}
    return state


def _parameters(stepper: Stepper) -> dict[str, Tensor]:
    return dict([*stepper.model.named_parameters(), *stepper.objective.named_parameters("loss")])


def save_checkpoint(folder: Path, stepper: Stepper, header: Header) -> None:
    state = trained_state(stepper)
    metadata = {"step": str(header.step), "config": dump_config(header.config)}
    metadata |= {"data": json.dumps(asdict(header.data)), "scaler": json.dumps(stepper.scaler.state_dict())}
    metadata |= {"numbers": json.dumps({name: x for name, x in state.items() if not isinstance(x, Tensor)})}
    metadata |= {TRAINED_ON: header.seen.to_text()} if header.seen else {}
    tensors = {name: x for name, x in state.items() if isinstance(x, Tensor)}
    write_tensors(folder / CHECKPOINT, tensors, FORMAT_VERSION, metadata)


def restore_checkpoint(folder: Path, stepper: Stepper) -> int:
    """Load the checkpoint into the model, the losses and the optimiser, and return its step."""
    tensors, metadata = read_tensors(folder / CHECKPOINT, FORMAT_VERSION)
    weights, parameters = trained_state(stepper), _parameters(stepper)
    misfit = first_misfit(weights, {x: y for x, y in tensors.items() if x.startswith(("model.", "loss."))})
    states: dict[Tensor, dict[str, Any]] = {}
    for full_name, x in (tensors | json.loads(metadata.get("numbers", "{}"))).items():
        key, _, name = full_name.partition(".")
        if full_name not in weights and name in parameters:
            # A copy is aligned in memory as a running optimiser's tensor is, and outlives the file.
            states.setdefault(parameters[name], {})[key] = x.clone() if isinstance(x, Tensor) else x
    for group in stepper.optimizer.param_groups:
        if len({frozenset(states[x]) for x in group["params"] if x in states}) > 1:
            misfit = misfit or "the optimiser's state"
    if misfit:
        raise InputError(f"{folder / CHECKPOINT} does not fit its own settings, at {misfit!r}")

    for prefix, module in (("model.", stepper.model), ("loss.", stepper.objective)):
        module.load_state_dict({name: tensors[prefix + name] for name in module.state_dict()})
    order = [parameter for group in stepper.optimizer.param_groups for parameter in group["params"]]
    state = {index: states[x] for index, x in enumerate(order) if x in states}
    stepper.optimizer.load_state_dict(stepper.optimizer.state_dict() | {"state": state})
    if scaler := json.loads(metadata.get("scaler", "{}")):
        stepper.scaler.load_state_dict(scaler)
    return int(metadata["step"])
