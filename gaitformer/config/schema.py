"""The settings of a run, each with its type, limits and default. Defaults are the paper's, for CASIA-B."""

from dataclasses import dataclass, field
from typing import Literal

from gaitformer.config.limits import require
from gaitformer.config.model import ARCHITECTURES, ModelConfig
from gaitformer.config.split import SplitConfig
from gaitformer.errors import InputError


@dataclass(frozen=True)
class BatchConfig:
    """One training batch.

    Args:
        subjects: People in a batch.
        sequences: Sequences of each person.
        frames: Frames sampled from each sequence (T).
        span: Sample them from a random stretch of at most this many frames. 0 is 7 periods: a usual walk.
    """

    subjects: int = 8
    sequences: int = 16
    frames: int = 30
    span: int = 0

    def __post_init__(self) -> None:
        require(self, "batch.", "subjects sequences", 2)
        require(self, "batch.", "frames", 1)
        if self.span and self.span < self.frames:
            raise InputError(
                f"batch.span must be 0 or at least batch.frames ({self.frames}), got {self.span}"
            )


@dataclass(frozen=True)
class AugmentConfig:
    """The chance of each augmentation, drawn once per sequence.

    Args:
        perspective: Move the top and bottom corners inward by up to 10 pixels.
        flip: Mirror left and right.
        rotate: Rotate by up to 10 degrees.
        erase: Erase one rectangle of 5 to 20 percent of the area.
    """

    perspective: float = 0.0
    flip: float = 0.0
    rotate: float = 0.0
    erase: float = 0.0

    def __post_init__(self) -> None:
        require(self, "augment.", "perspective flip rotate erase", 0, 1)


@dataclass(frozen=True)
class LossConfig:
    """The loss (Eq. 8).

    Args:
        triplet_weight: Weight of the triplet loss (q).
        triplet_margin: Margin of the triplet loss.
        classifier: The classification loss: arcface or cross-entropy. auto is the model's own, if it has one.
        arcface_weight: Weight of the classification loss (p), whichever that is.
        arcface_scale: Scale of ArcFace (s).
        arcface_margin: Angular margin of ArcFace (m), in radians.
        label_smoothing: Label smoothing of the classification loss.
    """

    triplet_weight: float = 1.0
    triplet_margin: float = 0.2
    classifier: Literal["auto", "arcface", "cross-entropy"] = "auto"
    arcface_weight: float = 0.1
    arcface_scale: float = 32.0
    arcface_margin: float = 0.3
    label_smoothing: float = 0.1

    def __post_init__(self) -> None:
        require(self, "loss.", "triplet_weight triplet_margin arcface_weight arcface_scale", 0)
        require(self, "loss.", "arcface_margin label_smoothing", 0, 1)


@dataclass(frozen=True)
class OptimizerConfig:
    """AdamW, with a linear warm-up and a cosine decay.

    Args:
        lr: Peak learning rate.
        final_lr: Learning rate at the last step.
        warmup: Share of the steps spent warming up.
        weight_decay: Weight decay, on matrices and convolutions only.
    """

    lr: float = 1e-3
    final_lr: float = 1e-6
    warmup: float = 0.02
    weight_decay: float = 0.5

    def __post_init__(self) -> None:
        require(self, "optimizer.", "lr weight_decay", 0)
        require(self, "optimizer.", "final_lr", 0, self.lr)
        require(self, "optimizer.", "warmup", 0, 1)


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
    """Settings.

    Args:
        steps: Training steps.
        seed: Seed of the initial weights and of the batches.
        precision: Precision of training. auto is bf16 on a GPU that has it, fp16 on another, fp32 on a CPU.
        micro_batch: Clips that a device takes at a time, or 0 for all. The losses still see the whole batch.
        deterministic: On a GPU, use algorithms that repeat exactly, in place of the fastest.
        test_frames: Frames that an embedding takes from a sequence of usual length, or 0 for all.
        log_every: Steps between log entries.
        save_every: Steps between checkpoints.
    """

    steps: int = 100_000
    seed: int = 0
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    micro_batch: int = 0
    deterministic: bool = True
    test_frames: int = 30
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
        require(self, "", "micro_batch test_frames", 0)
        require(self, "", "seed", 0, 2**63 - 1)
        if self.classification and not ARCHITECTURES[self.model.architecture].classifier:
            raise InputError(f"loss.classifier must be auto for {self.model.title}, which has no classifier")

    @property
    def classification(self) -> str | None:
        """The classification loss, or None for the triplet loss alone."""
        own = ARCHITECTURES[self.model.architecture].classifier
        return own if self.loss.classifier == "auto" else self.loss.classifier
