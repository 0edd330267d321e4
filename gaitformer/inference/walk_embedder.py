"""Reads the walks that a `Finder` has found, and embeds them with one run."""

import hashlib
import warnings
from collections.abc import Callable, Generator, Hashable
from contextlib import closing
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from gaitformer.data.finder import Finder, Item, absolute, keep_apart
from gaitformer.data.footage import Videos
from gaitformer.data.labels import Naming
from gaitformer.data.sampling import Sampling
from gaitformer.data.scan import describe_drops
from gaitformer.errors import InputError
from gaitformer.evaluation.embeddings_file import Embeddings, concatenate
from gaitformer.inference.embedding import BatchEmbedder
from gaitformer.inference.identify import Origin
from gaitformer.masks.reading import Reading
from gaitformer.masks.sequence import Drop, Label, Sequence, people, subject_id
from gaitformer.runs.run import Run, weights_digest
from gaitformer.runtime.console import counting, printable, some
from gaitformer.runtime.cores import in_order

_HELD_FRAMES = 2**15  # read before they are embedded: 128 MiB

OnError = Callable[[str], None]
IsNew = Callable[[Label, str], bool]  # is given a walk's label and the digest of its frames


class Embedded(NamedTuple):
    """Embeddings, with the tree or the file that each row came from. See `Item.origin`."""

    embeddings: Embeddings
    origins: list[str]
    seen: list[bool] | None = None  # whether the weights were trained on each row's subject, if known


class WalkEmbedder:
    """A run, with the sampling and the precision in which it embeds. `Recognizer` is its public face."""

    def __init__(self, run: Run, sampling: Sampling, batch_size: int | None, precision: str) -> None:
        self.run, self.config, self.model, self.sampling = run, run.config, run.model, sampling
        self.warn: Callable[[str], None] = lambda text: warnings.warn(printable(text), stacklevel=4)
        self.batches = BatchEmbedder(run.model, sampling, batch_size, precision)

    @property
    def path(self) -> str:
        """The line that says which path, device and precision compute the embeddings."""
        return self.batches.path

    @cached_property
    def weights(self) -> str:
        """A digest of the model, which is stored with its embeddings and results."""
        return weights_digest(self.model)

    @property
    def origin(self) -> Origin:
        return Origin(self.weights, str(self.sampling))

    def finder(
        self, videos: Videos, axes: str, subject_level: int | None = None, needs_subjects: bool = True
    ) -> Finder:
        """Return a finder that prepares masks as the run's training frames were prepared."""
        naming = Naming(subject_level=subject_level, prefer=self.config.split.dataset)
        return Finder(naming, self.run.method._replace(axes=axes), videos, needs_subjects)

    def nothing(self) -> Embeddings:
        """Return embeddings with no rows, as an empty gallery has."""
        values = torch.empty(0, *self.batches.shape)
        return Embeddings(values, [], str(self.sampling), self.weights, [], [], [])

    def embed_each_once(
        self,
        finder: Finder,
        skipped: list[str],
        mirror: bool | None = False,
        has_others: bool = False,
        is_new: IsNew = lambda *_: True,
    ) -> Embedded:
        """Embed each walk once. A bad walk is added to `skipped`, unless it is the only input."""

        def skip(problem: str) -> None:
            skipped.append(problem)
            self.warn(f"Skipped: {problem}")

        items: dict[Hashable, Item] = {}
        for item in finder.items:
            path = item.label.path
            if item.filmed and item.filmed.unsure and item.label.subject:
                finder.notes.append(f"{path} gets no name, as its video shows several people; see --walks")
                item = item._replace(label=item.label._replace(subject=""))
            first = items.setdefault(item.identity, item).label.path
            if absolute(Path(first)) != absolute(Path(path)):
                finder.notes.append(f"Left out {path}, a link to {first}")
        several = has_others or len(finder.items) + len(finder.skipped) > 1
        finder.items = list(items.values())
        return self.embed_found(finder, skip if several else _refuse, mirror, is_new)

    def embed_found(
        self,
        finder: Finder,
        on_error: OnError | None = None,
        mirror: bool | None = False,
        is_new: IsNew = lambda *_: True,
    ) -> Embedded:
        """Read and embed the finder's walks, a few hundred at a time.

        Args:
            on_error: Is told why a walk gets no row. By default that raises InputError.
            mirror: Whether to embed the mirror images too. None does so for the walks from videos.
            is_new: Chooses the walks to embed, once they are read.
        """
        items, on_error = finder.items, on_error or _refuse
        for problem in finder.skipped:
            on_error(problem)
        values, mirrored = torch.empty(len(items), *self.batches.shape), dict[int, Tensor]()
        kept, frames, digests, lost = list[Item](), list[int](), list[str](), list[Drop]()
        with counting("Embedding", len(items)) as advance, closing(_read(items, on_error)) as windows:
            for window in windows:
                start, walks, turned = len(kept), [], {}
                for item, reading in window:
                    if not is_new(
                        item.label, digest := hashlib.sha256(reading.frames.tobytes()).hexdigest()[:24]
                    ):
                        continue
                    walks.append(Sequence(item.label, reading.frames, reading.numbers))
                    if item.filmed if mirror is None else mirror:
                        turned[len(kept)] = Sequence(item.label, reading.frames[:, :, ::-1], reading.numbers)
                    kept.append(item)
                    frames.append(len(reading.frames))
                    digests.append(digest)
                    files = [drop for drop in reading.drops if drop.what != "frame"]
                    lost += [drop._replace(path=f"{item.label.path}/{drop.path}") for drop in files]
                values[start : len(kept)] = self._embed(walks, advance)
                mirrored |= zip(turned, self._embed(list(turned.values())), strict=True)
        for line in finder.remarks + describe_drops(lost):
            self.warn(line.strip())
        times = {n: torch.tensor(x.filmed[:2], dtype=torch.float64) for n, x in enumerate(kept) if x.filmed}
        embeddings = self.nothing()._replace(
            values=values[: len(kept)],
            labels=[item.label for item in kept],
            frames=frames,
            digests=digests,
            mirrored=_as_rows(mirrored, len(kept)),
            times=_as_rows(times, len(kept)),
        )
        return Embedded(embeddings, [item.origin for item in kept], self._seen(kept))

    def _embed(self, walks: list[Sequence], advance: Callable[[int], None] | None = None) -> Tensor:
        if not (values := self.batches(walks, advance)).isfinite().all():
            raise InputError("the model gives embeddings that are not finite")
        return values

    def _seen(self, items: list[Item]) -> list[bool] | None:
        """Return whether the weights were trained on each item's subject, or None if the run cannot tell."""
        trees: dict[tuple[str, str], list[Label]] = {}
        for item in items:
            trees.setdefault((item.dataset, item.origin), []).append(item.label)
        record = self.run.seen
        if record is None or any(record.is_unsure(tree[0], labels) for tree, labels in trees.items()):
            return None
        seen = {tree: record.among(tree[0], labels) for tree, labels in trees.items()}
        return [subject_id(x.label.subject) in seen[x.dataset, x.origin] for x in items]

    def join(self, parts: list[Embedded], merge_people: bool) -> Embeddings:
        """Concatenate the parts. Namesakes from different places stay apart, unless `merge_people`."""
        joined = concatenate([part.embeddings for part in parts], self.config.model.period)
        if not (labels := joined.labels):
            raise InputError("none of the sequences can be embedded")
        apart = labels if merge_people else keep_apart(labels, [x for part in parts for x in part.origins])
        if renamed := sorted({new.subject for new, old in zip(apart, labels, strict=True) if new != old}):
            self.warn(
                f"Folders of one name in different places are taken for different people: {some(renamed)}. "
                "If they are the same people, add --merge-people."
            )
        seen = parts[0].seen if len(parts) == 1 else None
        return joined._replace(
            labels=apart, trained_on=None if seen is None else people(compress(apart, seen))
        )


def _refuse(problem: str) -> NoReturn:
    raise InputError(problem)


def _as_rows(rows: dict[int, Tensor], count: int) -> Tensor | None:
    """Stack the rows that exist into a tensor of `count` rows, with NaN in the others."""
    if not rows:
        return None
    missing = torch.full_like(next(iter(rows.values())), torch.nan)
    return torch.stack([rows.get(index, missing) for index in range(count)])


def _read(items: list[Item], on_error: OnError) -> Generator[list[tuple[Item, Reading]], None, None]:
    """Read the walks in threads, and yield them in windows of about `_HELD_FRAMES` frames."""

    def read(index: int) -> Reading | str:
        try:
            return items[index].read()
        except (InputError, OSError) as error:
            return str(error)

    window, held = [], 0
    with closing(in_order(read, range(len(items)))) as readings:
        for item, reading in zip(items, readings, strict=True):
            if isinstance(reading, str):
                on_error(reading)
                continue
            window.append((item, reading))
            if (held := held + len(reading.frames)) >= _HELD_FRAMES:
                yield window
                window, held = [], 0
    yield window
