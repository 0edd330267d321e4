"""A run folder: its settings, its model, what resuming needs, and its logs."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gaitformer.config.files import dump_config, load_config
from gaitformer.config.schema import Config
from gaitformer.data.partitions import Partition
from gaitformer.errors import InputError
from gaitformer.fusion.transform import fuse
from gaitformer.masks.pipeline import Method
from gaitformer.models.model import GaitModel
from gaitformer.registry import Part
from gaitformer.runs.folder import CONFIG, PARTITION, WEIGHTS, check_run
from gaitformer.runs.seen import Seen, read_seen
from gaitformer.runs.tensor_files import first_misfit, read_tensors, write_tensors
from gaitformer.runtime.outputs import write_atomically

FORMAT_VERSION = "1"  # of the folder but for its checkpoint; it is kept in the weights' metadata
TRAINED_ON = "trained_on"  # in the metadata of the weights and of the checkpoint
# Settings that the digest of the weights knows by a tensor's shape, or lists one by one
_COVERED = {"stages", "stem_stride", "local_bands", "heads", "blocks", "ffn_width", "tokens", "components"}
_COVERED |= {"position", "embedding_dim"}
# The digest leaves out each other setting of our parts where it has this value. These are not the defaults,
# which may change: add a new setting with the value that older runs had, and never edit one.
_UNLISTED = {"strides": [1, 2, 2, 1], "stem_pool": False, "mode": "p3d", "last_kernel": 3, "motion_gap": 0}
_UNLISTED |= {"repeat_whole": False, "pyramid_width": 256, "xavier_head": False}
_UNLISTED_IN = {("head", "gaitbase"): {"xavier_head": True}}


@dataclass(frozen=True)
class Run:
    config: Config
    model: GaitModel
    step: int
    validation: float | None  # the rank-1 for which these weights were kept
    seen: Seen | None
    folder: Path

    @property
    def method(self) -> Method:
        """How the training frames were prepared. Commands prepare the walks that they are given likewise."""
        last = self.seen.stages[-1] if self.seen and self.seen.stages else None
        return Method(last.align, last.clean) if last else Method()

    def __fspath__(self) -> str:
        return str(self.folder)


def partition_bytes(partition: Partition) -> bytes:
    return json.dumps(partition.to_json(), indent=1).encode()


def check_partition_free(folder: Path, partition: Partition | None) -> None:
    """Refuse to overwrite a file that lies where a new run would keep its split."""
    path = folder / PARTITION
    if partition and path.exists() and path.read_bytes() != partition_bytes(partition):
        raise InputError(f"{path} is not this run's split, so it is not overwritten; choose another folder")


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


def build_model(config: str | Path | Config, fused: bool = False) -> GaitModel:
    """A freshly initialised model, classifier included.

    Args:
        config: A preset's name, or a YAML file such as a run's config.yaml.
        fused: Apply `fuse`. The state dict is the same.

    Example:
        embeddings = gaitformer.build_model("casiab").eval()(frames)  # [N, T, 64, 44] -> [N, 31, 256]
    """
    model = GaitModel((config if isinstance(config, Config) else load_config(config)).model)
    return fuse(model) if fused else model


def weights_digest(model: GaitModel) -> str:
    """Return a hash of the weights and of the settings that affect an embedding.

    Galleries and results store it to name their model, so it must never change for a stored run.
    """
    config, parts = model.config, model.config.parts
    values = config.values["backbone"] | config.values["temporal"]
    stages = values.get("stages")
    stage_bands = values.get("local_bands") or ([1] * (len(stages) - 1) if isinstance(stages, list) else [])
    heads = values.get("heads") or int(config.unused.get("heads", 8))
    position = getattr(model.temporal, "position", "none")
    # The settings that no tensor's shape shows. Those of other parts follow, unless they are unlisted.
    unseen = [config.architecture, parts["temporal"].name, position, config.period, heads]
    unseen += [values.get("stem_stride"), config.bands, stage_bands]
    unseen += [[slot, name] for slot, name in config.replaced.items() if slot != "temporal"]
    unseen += [] if config.metric == "euclidean" else [config.metric]
    for slot, part in parts.items():
        unlisted = _unlisted_values(part)
        unseen += [
            [slot, x, y] for x, y in sorted(part.values.items()) if x not in _COVERED and y != unlisted[x]
        ]
    digest = hashlib.sha256(json.dumps(unseen, default=str).encode())
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(name.encode() + tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _unlisted_values(part: Part) -> dict[str, Any]:
    if part.is_ours:
        return _UNLISTED | _UNLISTED_IN.get((part.kind, part.name), {})
    return dict(json.loads(json.dumps({name: x.default for name, x in part.settings.items()}, default=str)))


def load_run(folder: Path, fused: bool = False) -> Run:
    """The run's model on the CPU, in evaluation mode. Either path loads any run."""
    check_run(folder)
    weights, metadata = read_tensors(folder / WEIGHTS, FORMAT_VERSION)
    config = load_config(folder / CONFIG)
    model = build_model(config, fused)
    if misfit := first_misfit(model.state_dict(), weights):
        raise InputError(f"{folder}: {WEIGHTS} does not fit the model in {CONFIG}, at {misfit!r}")
    model.load_state_dict(weights)
    seen = read_seen(metadata.get(TRAINED_ON), config, folder / WEIGHTS)
    return Run(config, model.eval(), int(metadata["step"]), _validation(metadata), seen, folder)
