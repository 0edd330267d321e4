"""A run folder: its settings, its model, what resuming needs, and TensorBoard's logs."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from gaitformer.config.files import dump_config, load_config
from gaitformer.config.schema import Config
from gaitformer.data.partitions import Partition
from gaitformer.data.seen import Seen, read_seen
from gaitformer.errors import InputError
from gaitformer.models.base import GaitModel
from gaitformer.models.build import new_model
from gaitformer.outputs import write_atomically
from gaitformer.run_folder import CONFIG, PARTITION, WEIGHTS, check_run
from gaitformer.tensor_files import first_misfit, read_tensors, write_tensors

FORMAT_VERSION = "1"  # of the folder but for its checkpoint; it is kept in the weights' metadata
TRAINED_ON = "trained_on"  # in the metadata of the weights and of the checkpoint


@dataclass(frozen=True)
class Run:
    config: Config
    model: GaitModel
    step: int
    validation: float | None  # the rank-1 for which these weights were kept
    seen: Seen | None


def partition_bytes(partition: Partition) -> bytes:
    return json.dumps(partition.to_json(), indent=1).encode()


def save_partition(folder: Path, partition: Partition) -> None:
    write_atomically(folder / PARTITION, partition_bytes(partition))


def save_config(folder: Path, config: Config) -> None:
    write_atomically(folder / CONFIG, dump_config(config).encode())


def save_weights(
    folder: Path, model: GaitModel, step: int, seen: Seen | None = None, validation: float | None = None
) -> None:
    metadata = {"step": str(step)} | ({TRAINED_ON: seen.to_text()} if seen else {})
    metadata |= {} if validation is None else {"validation": repr(validation)}
    write_tensors(folder / WEIGHTS, model.state_dict(), FORMAT_VERSION, metadata)


def best_validation(folder: Path) -> float | None:
    if not (folder / WEIGHTS).exists():
        return None
    return _validation(read_tensors(folder / WEIGHTS, FORMAT_VERSION, load=False)[1])


def _validation(metadata: dict[str, str]) -> float | None:
    return float(metadata["validation"]) if "validation" in metadata else None


def weights_digest(model: GaitModel) -> str:
    """Names what a model computes, on any path or device. Stored files hold it, so it must never change."""
    config = model.config
    unseen = [config.architecture, config.temporal_module, config.position_encoding, config.period]
    unseen += [config.heads, config.stem_stride, config.bands, config.stage_bands]  # no tensor shows these
    digest = hashlib.sha256(json.dumps(unseen).encode())
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(name.encode() + tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def load_run(folder: Path, fused: bool = False) -> Run:
    """The run's model on the CPU, in evaluation mode. Either path loads any run."""
    check_run(folder)
    weights, metadata = read_tensors(folder / WEIGHTS, FORMAT_VERSION)
    config = load_config(folder / CONFIG)
    model = new_model(config.model, fused)
    if misfit := first_misfit(model.state_dict(), weights):
        raise InputError(f"{folder}: {WEIGHTS} does not fit the model in {CONFIG}, at {misfit!r}")
    model.load_state_dict(weights)
    seen = read_seen(metadata.get(TRAINED_ON), config, folder / WEIGHTS)
    return Run(config, model.eval(), int(metadata["step"]), _validation(metadata), seen)
