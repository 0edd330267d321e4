"""Scores the model on training subjects that were held out. The test subjects are never read."""

from dataclasses import dataclass, replace

from gaitformer.config.schema import Config
from gaitformer.console import console
from gaitformer.data.partitions import Partition, subjects_of
from gaitformer.data.sequence import Sequence, subject_id
from gaitformer.errors import InputError
from gaitformer.evaluation.cross_view import CONDITIONS
from gaitformer.evaluation.protocols import check_scorable, score
from gaitformer.inference.embedding import embed_sequences
from gaitformer.models.base import GaitModel


@dataclass(frozen=True)
class Validation:
    protocol: str
    partition: Partition
    sequences: list[Sequence]
    frames: int

    def rank1(self, model: GaitModel) -> float | None:
        """All processes embed, and the first has the result. For CASIA-B it is the mean of NM, BG and CL."""
        embeddings = embed_sequences(model, self.sequences, self.frames, progress=False)
        if not len(embeddings):
            return None
        labels = [sequence.label for sequence in self.sequences]
        return score(self.protocol, embeddings, labels, self.partition, model.device).headline


def hold_out(
    sequences: list[Sequence], config: Config, held: frozenset[str]
) -> tuple[list[Sequence], Validation | None]:
    """The sequences left to train on, without those of the subjects `held`."""
    subjects, count = subjects_of(sequence.label for sequence in sequences), config.validation.subjects
    if count == 0:
        return sequences, None
    if count + config.batch.subjects > len(subjects):
        raise InputError(
            f"validation.subjects is {count} and batch.subjects {config.batch.subjects}, "
            f"but the data has {len(subjects)} training subjects"
        )
    if len(held) < count:
        raise InputError(
            f"validation.subjects is {count}, but the weights of --init were trained on all but {len(held)} "
            "of the training subjects"
        )
    kept, validating = (
        [s for s in sequences if (subject_id(s.label.subject) in held) == side] for side in (False, True)
    )
    partition, labels = Partition("validation", subjects - held, held), [s.label for s in validating]
    has_grid = config.split.dataset in CONDITIONS and len({label.view for label in labels}) > 1
    protocol = config.split.dataset if has_grid else "custom"
    if config.split.dataset in ("grew", "gait3d"):  # their last folder names a sequence, and is no view
        validating = [replace(x, label=x.label._replace(view="")) for x in validating]
    check_scorable(protocol, labels, partition)
    console.print(f"Holding out {count:,} training subjects ({len(validating):,} sequences) for validation.")
    return kept, Validation(protocol, partition, validating, config.test_frames)
