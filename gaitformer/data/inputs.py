"""Whatever a user names for embedding: single walks, folders of them, archives and stores, or arrays.

A walk is read when it is asked for, and one that cannot be read spoils no other.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gaitformer.data.archives import Archives
from gaitformer.data.paths import Given, Walk, as_text, dataset_of, given, label_paths, walks_of
from gaitformer.data.reading import Reading, read_array, read_files, usable
from gaitformer.data.scan import scan
from gaitformer.data.sequence import Drop, Label, Sequence, clean_name
from gaitformer.data.source import describe_drops, method_for
from gaitformer.data.store import Store, is_store
from gaitformer.data.twins import describe_copies, links
from gaitformer.errors import InputError


class Item(NamedTuple):
    label: Label  # its path is as the user would type it
    read: Callable[[], Reading]  # it has frames, or raises InputError or OSError
    identity: Hashable  # equal for a sequence that is named twice
    dataset: str = "custom"
    origin: str = ""  # the absolute path of the tree or store within which its subject's name is unique


@dataclass
class Inputs:
    items: list[Item] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # each with its path and its cause
    notes: list[str] = field(default_factory=list)  # on what was passed over without any loss


class Purpose(NamedTuple):
    """How much the people's names matter."""

    named: bool = True  # False for probes and for bare embeddings, which need none
    subject_level: int | None = None
    gallery: bool = False  # in doubt, each of several paths is a folder of people


def from_memory(walk: Any, name: str) -> Item:
    """A `Sequence`, or masks [T, height, width], which are taken as a .npy file of them would be."""
    if isinstance(walk, Sequence):
        return Item(walk.label, lambda: usable(name, Reading(walk.frames, walk.frame_numbers, [])), name)
    return Item(Label("", "", "", name), partial(read_array, walk, name), name)


def gather(
    paths: Iterable[Path], archives: Archives, progress: Callable[[int], None], purpose: Purpose
) -> Inputs:
    """In the order given."""
    inputs, done = Inputs(), [0]
    sources: list[Store | Given] = []
    for path in paths:
        try:
            if is_store(path):
                sources.append(Store(path))
            else:
                tree = _find(path, archives, inputs, lambda found: progress(done[-1] + found), purpose)
                sources.append(tree)
                done.append(done[-1] + len(tree.walks))
        except (InputError, OSError) as error:
            inputs.skipped.append(str(error))

    trees = [source for source in sources if isinstance(source, Given) and source.walks]
    items = _label(trees, purpose, inputs) if trees else {}
    for source in sources:
        if isinstance(source, Given):
            inputs.items += [items[walk.shown] for walk in source.walks if walk.shown in items]
        else:
            inputs.notes += source.settle_subjects(purpose.subject_level) if purpose.named else []
            inputs.items += _stored(source)
    return inputs


def _stored(store: Store) -> list[Item]:
    origin = clean_name(str(Path(store.where).resolve()))

    def read(index: int) -> Reading:
        (sequence,) = store.read([index])
        return Reading(sequence.frames, sequence.frame_numbers, [])

    shown = (label._replace(path=clean_name(f"{store.where}/{label.path}")) for label in store.labels)
    return [Item(x, partial(read, n), (origin, n), store.name, origin) for n, x in enumerate(shown)]


def _find(
    path: Path, archives: Archives, inputs: Inputs, progress: Callable[[int], None], purpose: Purpose
) -> Given:
    result = scan(path, archives, progress, purpose.subject_level)
    drops = [drop._replace(path=clean_name(str(path / drop.path))) for drop in result.drops]
    lost = [drop for drop in drops if not drop.is_spare]
    if not (result.sequences or lost):
        raise InputError(f"{path} holds no walk; found {result.example()}")
    inputs.skipped += [f"{drop.shown}: {drop.reason}" for drop in lost]
    inputs.notes += describe_drops([drop for drop in drops if drop.is_spare])
    return given(path, result.sequences)


def _label(trees: list[Given], purpose: Purpose, inputs: Inputs) -> dict[Path, Item]:
    """The items by their shown paths."""
    every = walks_of(trees)
    if not purpose.named:
        dataset = dataset_of(every)
        return {walk.shown: _item(walk, Label("", "", ""), dataset, "") for walk in every}

    twins = links([walk.found for walk in every])
    kept = {walk.shown for index, walk in enumerate(every) if index not in twins}
    inputs.notes += describe_drops(
        [
            Drop("spare sequence", f"a link to {as_text(every[first].shown)}", as_text(every[index].shown))
            for index, first in twins.items()
            if every[index].place != every[first].place
        ]
    )
    trees = [tree._replace(walks=[x for x in tree.walks if x.shown in kept]) for tree in trees]
    trees = [tree for tree in trees if tree.walks]
    items: dict[Path, Item] = {}
    for root, walks, labelling in label_paths(trees, purpose.subject_level, purpose.gallery):
        for walk, label in zip(walks, labelling.labels, strict=True):
            if label is None:
                inputs.skipped.append(f"{walk.shown}: it lies above the subjects' level")
            else:
                items.setdefault(walk.shown, _item(walk, label, labelling.dataset, root))
    own = [walk for walk in every if walk.shown in items and items[walk.shown].dataset == "custom"]
    inputs.notes += describe_copies([walk.found for walk in own], [as_text(walk.shown) for walk in own])
    return items


def _item(walk: Walk, label: Label, dataset: str, origin: str) -> Item:
    found = walk.found

    def read() -> Reading:
        return usable(as_text(walk.shown), read_files(found.where, found.files(), method_for(dataset, found)))

    return Item(label._replace(path=clean_name(str(walk.shown))), read, found.identity, dataset, origin)
