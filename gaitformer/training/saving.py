"""What a training job writes into its run folder. Only the first process writes."""

from dataclasses import replace
from pathlib import Path

import torch

from gaitformer.data.partitions import Partition
from gaitformer.errors import NotFinite, TrainingError
from gaitformer.runs import run as runs
from gaitformer.runtime import distributed
from gaitformer.training.checkpoint import Header, save_checkpoint, trained_state
from gaitformer.training.step import Stepper


class Saver:
    """Writes checkpoints and weights. With validation, the run's weights are the best ones so far."""

    def __init__(self, folder: Path, stepper: Stepper, header: Header) -> None:
        self.folder, self.stepper, self.header = folder, stepper, header
        self.best: float | None = None

    def begin(self, partition: Partition | None) -> None:
        """Write the first files. The checkpoint comes first, so that any folder with a run can be resumed."""

        def write() -> None:
            self.best = runs.best_validation(self.folder)
            if partition and self.header.config.split.partition:
                runs.save_partition(self.folder, partition)
            save_checkpoint(self.folder, self.stepper, self.header)
            runs.save_config(self.folder, self.header.config)
            if self.header.step and self.best is None:  # the last job may have died between its two files
                runs.save_weights(self.folder, self.stepper.model, self.header.step, self.header.seen)

        distributed.on_first(write)

    def check_finite(self, step: int) -> None:
        tensors = {name: x for name, x in trained_state(self.stepper).items() if isinstance(x, torch.Tensor)}
        finite = torch.stack([tensor.isfinite().all() for tensor in tensors.values()]).tolist()
        if not all(finite):
            first = list(tensors)[finite.index(False)]
            raise NotFinite(
                f"{finite.count(False)} tensors are not finite at step {step}, {first} among them"
            )

    def keep_if_best(self, step: int, score: float | None) -> None:
        """Save the weights if this validation score is at least the best so far."""

        def write() -> None:
            if score is not None and (self.best is None or score >= self.best):
                runs.save_weights(self.folder, self.stepper.model, step, self.header.seen, score)
                self.best = score

        distributed.on_first(write)

    def save(self, step: int) -> None:
        def write() -> None:
            try:
                save_checkpoint(self.folder, self.stepper, replace(self.header, step=step))
                if self.best is None:
                    runs.save_weights(self.folder, self.stepper.model, step, self.header.seen)
            except OSError as error:
                raise TrainingError(
                    f"step {step:,} could not be saved in {self.folder}: {error.strerror or error}. "
                    "The last checkpoint is intact; once there is room, continue with --resume"
                ) from None

        distributed.on_first(write)
        self.header = replace(self.header, step=step)
