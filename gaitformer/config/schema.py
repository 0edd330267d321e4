"""The settings of a run, each with its type, limits and default. Defaults are the paper's, for CASIA-B."""

from dataclasses import dataclass, field, replace
from typing import Literal

from gaitformer.config.limits import require
from gaitformer.config.model import ModelConfig
from gaitformer.config.sections import Section, choice
from gaitformer.config.split import SplitConfig
from gaitformer.errors import InputError
from gaitformer.registry import Part


@dataclass(frozen=True)
class BatchConfig(Section):
    """One training batch.

    Args:
        subjects: People in a batch.
        sequences: Sequences of each person.
        frames: Frames sampled from each sequence (T).
        sampler: Chooses those frames.
    """

    subjects: int = 8
    sequences: int = 16
    frames: int = 30
    sampler: str = choice("sampler", "tsn")

    def __post_init__(self) -> None:
        require(self, "batch.", "subjects sequences", 2)
        require(self, "batch.", "frames", 1)
        super().__post_init__()

    def choose(self) -> dict[str, Part]:
        return {"sampler": Part("sampler", self.sampler)}


@dataclass(frozen=True)
class AugmentConfig(Section):
    """`augment.NAME` is the chance of that augmentation, drawn once for each sequence."""

    ADDS = "augment"

    def __post_init__(self) -> None:
        require(self.added, "augment.", " ".join(self.added), 0, 1)
        super().__post_init__()


@dataclass(frozen=True)
class LossConfig(Section):
    """The loss (Eq. 8). `loss.NAME` is the weight of a further term.

    Args:
        triplet_weight: Weight of the triplet loss (q).
        classifier: The classification loss, or none. auto is the usual one for the model's head.
        arcface_weight: Weight of the classification loss (p), whichever that is.
    """

    ADDS = "loss"

    triplet_weight: float = 1.0
    classifier: str = choice("loss", "auto")
    arcface_weight: float = 0.1
    usual: str = field(default="arcface", kw_only=True)  # what auto stands for; Config asks the head

    def __post_init__(self) -> None:
        require(self, "loss.", "triplet_weight arcface_weight", 0)
        require(self.added, "loss.", " ".join(self.added), 0)
        for name in self.added.keys() & {"triplet", self.classification}:
            weight = "triplet_weight" if name == "triplet" else "arcface_weight"
            raise InputError(f"the loss {name} is in use already; its weight is loss.{weight}")
        super().__post_init__()

    @property
    def classification(self) -> str:
        return self.usual if self.classifier == "auto" else self.classifier

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each loss, by its slot."""
        return {"triplet": self.triplet_weight, "classifier": self.arcface_weight} | self.added

    def choose(self) -> dict[str, Part]:
        names = {"triplet": "triplet", "classifier": self.classification}
        return {slot: Part("loss", x) for slot, x in names.items() if x != "none"} | super().choose()


@dataclass(frozen=True)
class OptimizerConfig(Section):
    """The optimiser and its learning rate.

    Args:
        algorithm: The optimiser.
        schedule: How the learning rate changes over the steps.
        lr: Peak learning rate.
    """

    algorithm: str = choice("optimizer", "adamw")
    schedule: str = choice("schedule", "cosine")
    lr: float = 1e-3

    def __post_init__(self) -> None:
        require(self, "optimizer.", "lr", 0)
        super().__post_init__()

    def choose(self) -> dict[str, Part]:
        return {"algorithm": Part("optimizer", self.algorithm), "schedule": Part("schedule", self.schedule)}


@dataclass(frozen=True)
class ValidationConfig:
    """Scoring on training subjects that are held out. The run's model is then the one that scored best.

    Args:
        subjects: Training subjects to hold out for validation, or 0 for none.
        every: Steps between validations.
    """

    subjects: int = 0
    every: int = 1000

    def __post_init__(self) -> None:
        require(self, "validation.", "subjects", 0)
        require(self, "validation.", "every", 1)
        if self.subjects == 1:
            raise InputError("validation.subjects must be at least 2, since one is always recognised")


@dataclass(frozen=True)
class Config:
    """All the settings of a run.

    Args:
        steps: Training steps.
        seed: Seed of the initial weights and of the batches.
        precision: Of training. auto: bf16 or else fp16 on a GPU, fp32 on a CPU. fastest: a CPU's bf16 too.
        micro_batch: Clips that a device takes at a time, or 0 for all. The losses still see the whole batch.
        deterministic: On a GPU, use algorithms that repeat exactly, in place of the fastest.
        test_frames: Frames that an embedding takes from a sequence of usual length, or 0 for all.
        test_limit: An embedding uses only this many frames from the start of a sequence. 0 is no limit.
        log_every: Steps between log entries.
        save_every: Steps between checkpoints.
    """

    steps: int = 100_000
    seed: int = 0
    precision: Literal["auto", "fp32", "bf16", "fp16", "fastest"] = "auto"
    micro_batch: int = 0
    deterministic: bool = True
    test_frames: int = 30
    test_limit: int = 0
    log_every: int = 50
    save_every: int = 1000
    model: ModelConfig = field(default_factory=ModelConfig)
    split: SplitConfig = field(default_factory=SplitConfig)
    batch: BatchConfig = field(default_factory=BatchConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)

    def __post_init__(self) -> None:
        require(self, "", "steps log_every save_every", 1)
        require(self, "", "micro_batch test_frames test_limit", 0)
        require(self, "", "seed", 0, 2**63 - 1)
        usual = getattr(self.model.parts["head"].thing, "usual_loss", "none")
        if usual == "none" and self.loss.classifier not in ("auto", "none"):
            head = self.model.parts["head"].name
            raise InputError(f"loss.classifier must be auto for the head {head}, which has no classifier")
        object.__setattr__(self, "loss", replace(self.loss, usual=usual))
