"""Records whom the weights were trained on, through every `--init`, so that no score includes them."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from gaitformer.config.schema import Config
from gaitformer.data.description import all_datasets, dataset_named, population
from gaitformer.data.partitions import choose_split, shuffled, subject_ids, subjects_of
from gaitformer.errors import InputError
from gaitformer.masks.pipeline import Method
from gaitformer.masks.sequence import Label, people, subject_id

_SAMPLED_WALKS = 64
UNSURE = (
    "may have seen the test subjects: import its checkpoint with the --partition that it was trained with"
)


@dataclass(frozen=True)
class Stage:
    """The training subjects of one run, and how their frames were prepared."""

    dataset: str
    subjects: list[str]  # as `subject_id` gives them
    held_out: list[str]  # those among them that only chose the weights, in validation
    # If this stage's subjects only share their names with earlier ones: the keys of some of its walks
    namesakes_in: list[str]
    # For imported weights without a list: "official" for the data set's official split, or else "unknown"
    unlisted: str = ""
    align: bool = False  # these two are as in `prepare`
    clean: bool = True

    def trained(self, labels: list[Label]) -> frozenset[str]:
        """Return the stage's subjects. Some official splits can only be told from the names in `labels`."""
        if self.unlisted == "official" and (sides := dataset_named(self.dataset).split(set(people(labels)))):
            return subject_ids(sides[0])
        return frozenset(self.subjects)

    def could_be_in(self, dataset: str) -> bool:
        """Whether its subjects may occur in `dataset`. Two benchmarks differ, but own data may be a copy."""
        ours, theirs = population(self.dataset), population(dataset)
        return ours == theirs or None in (ours, theirs)


@dataclass(frozen=True)
class Seen:
    """The training subjects of a run, and of every run that it started from."""

    stages: tuple[Stage, ...] = ()  # the earliest first

    def among(self, dataset: str, labels: list[Label], held_out: bool = True) -> frozenset[str]:
        """The ids of the subjects of `labels` whom the weights have seen, as far as their names tell.

        `held_out` says whether those count who were only validated on.
        """
        found = set[str]()
        for stage in self._stages_in(dataset, labels):
            found |= stage.trained(labels) - set(() if held_out else stage.held_out)
        return subjects_of(labels) & found

    def is_unsure(self, dataset: str, labels: list[Label]) -> bool:
        """Whether imported weights may have seen subjects of `labels` whom `among` cannot name."""
        unknown = tuple(x for x in self._stages_in(dataset, labels) if x.unlisted == "unknown")
        return bool(unknown) and not Seen(unknown).are_strangers(dataset, labels)

    def _stages_in(self, dataset: str, labels: list[Label]) -> Iterator[Stage]:
        """The stages whose subjects could be among those of `labels`."""
        for stage in reversed(self.stages):
            if stage.could_be_in(dataset):
                yield stage
            if stage.namesakes_in and {label.key for label in labels} >= set(stage.namesakes_in):
                break

    def then(self, config: Config, labels: list[Label], method: Method, other_people: bool = False) -> "Seen":
        """Add a stage that trains on `labels`. `other_people` says that they only share earlier names."""
        sample = labels[:: -(-len(labels) // _SAMPLED_WALKS)] if other_people else []
        dataset, subjects = config.split.dataset, subjects_of(labels)
        used = frozenset() if other_people else self.among(dataset, labels, held_out=False)
        held_out, keys = _held_out(subjects - used, config), [label.key for label in sample]
        stage = Stage(dataset, sorted(subjects), held_out, keys, "", method.align, method.clean)
        return Seen((*self.stages, stage))

    def only_public(self) -> bool:
        return all(population(stage.dataset) for stage in self.stages)

    def are_strangers(self, dataset: str, labels: list[Label]) -> bool:
        """Whether `labels` are own recordings, unlike any benchmark, and the weights saw only benchmarks."""
        benchmarks = [x for x in all_datasets() if x.published]
        is_copy = any(x.has_signature(label.path) for label in labels for x in benchmarks)
        return self.only_public() and not (population(dataset) or is_copy)

    def to_text(self) -> str:
        return json.dumps(list(map(asdict, self.stages)))


def _held_out(candidates: frozenset[str], config: Config) -> list[str]:
    """Choose the validation subjects. They do not depend on the run's seed."""
    return sorted(shuffled(candidates, seed=-1)[: config.validation.subjects])


def read_seen(text: str | None, config: Config, path: Path) -> Seen | None:
    """Read the record `text` from the metadata of the weights file at `path`.

    Runs up to release 0.3.0 have no record, so their own split is used. None if that split has been lost.
    """
    if text is None:
        split = config.split
        if not (Path(split.partition).is_file() if split.partition else split.train):
            return None
        trained = choose_split(dataset_named(split.dataset), [], split, None).train
        return Seen((Stage(split.dataset, sorted(trained), _held_out(trained, config), []),))
    try:
        return Seen(tuple(Stage(**stage) for stage in json.loads(text)))
    except (ValueError, TypeError):
        raise InputError(f"{path} has a damaged record of its training subjects") from None


def names_of(subjects: Iterable[str], labels: list[Label]) -> list[str]:
    """Turn subject ids back into the names that `labels` use."""
    wanted = frozenset(subjects)
    return sorted(name for name in {label.subject for label in labels} if subject_id(name) in wanted)
