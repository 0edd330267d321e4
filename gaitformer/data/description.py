"""`Dataset` describes a data set: its folder layout, split, protocol and quirks.

The built-in descriptions are in datasets/. All other code reaches them, and a user's, through the
registry, and never tests a data set's name.
"""

import re
from collections.abc import Hashable, Iterable
from functools import cache
from typing import Any, NamedTuple

from gaitformer import registry
from gaitformer.config.split import subject_numbers
from gaitformer.errors import InputError
from gaitformer.masks.sequence import Label

Sides = tuple[Iterable[object], Iterable[object]]  # the training and the test subjects, as names or numbers

_SAMPLED_PATHS = 5000

OPENGAIT_GRID = ("evaluate_indoor_dataset", "identification")  # the second is the older name


class Dataset:
    r"""Describes a data set. Subclass it, set the attributes that you need, and register the class.

    Attributes:
        title: Its name in messages. By default, the name that it is registered under.
        layout: One or more regular expressions for the end of a sequence's path, without a file suffix. The
            named groups `subject`, `condition` and `view` give the labels; only `subject` is required.
        example: The layout in words, for error messages.
        signature: A regular expression for paths that no other data set has. By default, the layout.
        protocol: How the test subjects are scored: a `CrossView`, or by default `Retrieval()`.
        ranges: The official split as ranges of subject numbers, such as ("001-074", "075-124").
        needs_partition: Whether the official split is a file, which the user gives with --partition.
        published: True for a public benchmark. Its frames get OpenGait's alignment and no clean-up, and its
            subjects count as other people than those of any other benchmark.
        same_people_as: The name of another benchmark that was recorded with the same subjects.
        align_images: Whether to align image files even if they have the size of aligned frames.
        file: A regular expression for the name of a sequence's array of silhouettes. No other array is read.
        ignored_folders: The names of folders that hold no silhouettes, such as poses.
        opengait_evaluators: The values of `eval_func` in OpenGait's configs that the protocol stands for.
        opengait_file: The silhouettes' place among the sorted files of a sequence in OpenGait's tree.

    Example:
        @gaitformer.register("dataset", "corridor")
        class Corridor(gaitformer.Dataset):
            layout = r"(?P<subject>\d+)/(?P<condition>slow|fast)/cam(?P<view>\d)"
            ranges = "1-40", "41-60"
            protocol = gaitformer.CrossView(gallery="slow", probes={"Fast": "fast"})
    """

    title = example = signature = same_people_as = file = ""
    opengait_evaluators: tuple[str, ...] = ()
    opengait_file = 0
    layout: str | tuple[str, ...] = ()
    protocol: Any = None
    ranges: tuple[str, str] | None = None
    needs_partition = published = align_images = False
    ignored_folders: tuple[str, ...] = ()

    def __init__(self, name: str) -> None:
        layouts = [self.layout] if isinstance(self.layout, str) else self.layout
        self.name, self.title, self.example = name, self.title or name, self.example or " or ".join(layouts)
        self._patterns = list(map(_at_the_end, layouts))
        self._signatures = [_at_the_end(self.signature)] if self.signature else self._patterns
        if not all("subject" in pattern.groupindex for pattern in self._patterns):
            raise InputError(f"the layout of the data set {name} needs a group (?P<subject>...)")

    def labels(self, paths: list[str]) -> list[Label | None]:
        """Label each sequence by its path. A path outside the layout gets None."""

        def label(match: re.Match[str]) -> Label:
            groups = {"condition": "", "view": ""} | match.groupdict("")
            return Label(groups["subject"], groups["condition"].lower(), groups["view"], match.string)

        return [label(match) if match else None for match in map(self._match, paths)]

    def contains(self, label: Label) -> bool:
        """Whether the data set has this subject, condition and view. Look-alikes are told apart by this."""
        return True

    def fits(self, labels: list[Label]) -> bool:
        """Whether these labels, taken together, are this data set's, if another has the very same folders."""
        return True

    def identity(self, label: Label) -> Hashable:
        """What makes a sequence unique. Two sequences with one identity are refused as duplicates."""
        return label[:3] if self.layout else label.path

    def split(self, subjects: set[str]) -> Sides | None:
        """The official (training, test) subjects, given the names found in the data. None if there are none.

        Without an official split, a seeded share of the subjects is tested.
        """
        return self.ranges and (subject_numbers(self.ranges[0]), subject_numbers(self.ranges[1]))

    @property
    def has_official_split(self) -> bool:
        return self.needs_partition or self.split(set()) is not None

    def has_signature(self, path: str) -> bool:
        return any(pattern.search(path) for pattern in self._signatures)

    def root_of(self, path: str) -> str | None:
        """Return the data set's top folder for the sequence at `path`, or None if it misfits the layout."""
        if not (match := self._match(path)):
            return None
        above, first = path[: match.start()], match[0].lstrip("/").partition("/")[0]
        return above.removesuffix(f"/{first}")  # unpacking often doubles a folder, as in 001/001

    def _match(self, path: str) -> re.Match[str] | None:
        return next(filter(None, (pattern.search(path) for pattern in self._patterns)), None)


def _at_the_end(pattern: str) -> re.Pattern[str]:
    """Compile a pattern that matches the end of a path, so that folders around a data set do no harm."""
    return re.compile(rf"(?:^|/)(?:{pattern})$", re.IGNORECASE)


@registry.register("dataset", "custom")
class OwnData(Dataset):
    """Any folder with a subfolder for each person. `gaitformer.data.labels` works out its labels."""

    title = "own data"
    example = "<subject>/.../<frames>, such as alice/walk1/0001.png"


def dataset_named(name: str = "auto") -> Dataset:
    """Look up a registered data set. "auto", which means that none has been recognised, gives own data."""
    name = "custom" if name == "auto" else name
    return _describe(name, registry.lookup("dataset", name))


@cache
def _describe(name: str, description: Any) -> Dataset:
    if not (isinstance(description, type) and issubclass(description, Dataset)):
        raise InputError(f"the data set {name} must be a subclass of gaitformer.Dataset")
    return description(name)


def all_datasets() -> list[Dataset]:
    return list(map(dataset_named, registry.names("dataset")))


def population(name: str) -> str | None:
    """The benchmark whose subjects the data set `name` holds. None if it could hold anyone."""
    dataset = dataset_named(name if name in registry.names("dataset") else "auto")
    return (dataset.same_people_as or name) if dataset.published else None


class Recognition(NamedTuple):
    dataset: Dataset
    resembles: Dataset | None = None  # for own data: a data set that it is laid out like
    misfit: str = ""  # a path that rules that data set out


def recognise(paths: list[str], prefer: str = "auto") -> Recognition:
    """Find the data set that contains every one of these sequence paths. If none does, they are own data.

    The data set to `prefer` is tried first. Any other must also have its signature in some path.
    """
    preferred, sample = dataset_named(prefer), paths[:: max(1, len(paths) // _SAMPLED_PATHS)]
    own = Recognition(dataset_named() if preferred.layout else preferred)
    signed = {x: sum(map(x.has_signature, sample)) for x in all_datasets() if x.layout}
    for dataset in sorted(signed, key=lambda x: (x is not preferred, -signed[x])):
        if paths and (signed[dataset] or dataset is preferred):
            labelled = zip(paths, labels := dataset.labels(paths), strict=True)
            misfit = next((path for path, x in labelled if not (x and dataset.contains(x))), None)
            if misfit is None and dataset.fits(list(filter(None, labels))):
                return Recognition(dataset)
            if misfit and 2 * signed[dataset] > len(sample) and not own.resembles:
                own = Recognition(own.dataset, dataset, misfit)
    return own


def is_sequence_folder(path: str) -> bool:
    """Whether some data set keeps one sequence in a folder like this, rather than one in each entry of it."""
    return any(x.has_signature(path) and not x.has_signature(f"{path}/entry") for x in all_datasets())
