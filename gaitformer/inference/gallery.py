"""Keeps a gallery file: adds walks to it, lists its people, and removes them."""

from collections import Counter
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from gaitformer.data.finder import Item, is_path
from gaitformer.data.footage import Videos, Walks
from gaitformer.errors import InputError
from gaitformer.evaluation.embeddings_file import Embeddings, concatenate, read_embeddings, write_embeddings
from gaitformer.evaluation.report import format_columns
from gaitformer.inference.identify import Origin, check_origin, too_short
from gaitformer.inference.recognizer import Recognizer, as_list, load
from gaitformer.masks.sequence import Label, clean_name, is_person, people, subject_id
from gaitformer.runtime.console import counted, printable, some
from gaitformer.runtime.outputs import EMBEDDINGS, PathLike, check_outputs, lock_file
from gaitformer.video.segmenters import Choice


class Enrolment(NamedTuple):
    """The result of `enroll`. It prints as the command's summary."""

    people: dict[str, int]  # everyone who is now in the gallery, with the number of their walks
    added: list[Label]
    removed: list[Label]
    known: list[str]  # the paths of the walks that it held already
    skipped: list[str]  # what could not be enrolled, each with its cause

    def __str__(self) -> str:
        changes = {"Removed": self.removed, "Added": self.added}
        lines = [
            f"{done} {counted(len(x), 'walk')} of {some(people(x))}." for done, x in changes.items() if x
        ]
        if self.known:
            lines.append(f"Already enrolled, and not embedded again: {counted(len(self.known), 'walk')}.")
        walks = counted(sum(self.people.values()), "walk")
        summary = f"The gallery holds {walks} of {counted(len(self.people), 'person')}."
        if lines or not self.people:
            return "\n".join([*lines, summary])
        rows = [[printable(name), f"{walks:,}"] for name, walks in self.people.items()]
        return f"{summary}\n{format_columns([['Person', 'Walks'], *rows], gap='  ')}"


def enroll(
    run: PathLike | Recognizer,
    paths: Any = (),
    *,
    gallery: PathLike,
    subject: str | None = None,
    remove: str | Iterable[str] | None = None,
    walks: Walks = None,
    segmenter: Choice = "background",
    subject_level: int | None = None,
    merge_people: bool = False,
    axes: str = "",
) -> Enrolment:
    """Add walks to a gallery file, remove people from it, or list it. This is `gaitformer enroll`.

    The file is replaced whole or not at all, and jobs that change it at once take turns.

    Args:
        run: A folder that `train` wrote, or a result of `load`.
        paths: Videos, or walks in any form that `embed` takes. Those that the gallery holds are passed over.
        gallery: The .npz file, which is made if there is none.
        subject: The name of the person in all of `paths`. By default the folders name them.
        remove: People to take out, with all their walks, before anything is added. If a walk then cannot
            be added, nobody is removed.
        walks: Of a video with several people, the numbers of the walks meant: [1, 3], or {video: [1, 3]}.
        segmenter: As in `segment`.
        subject_level, merge_people, axes: As in `embed_labelled`.

    Example:
        gaitformer.enroll("runs/small", "alice.mp4", gallery="people.npz", subject="Alice").people
    """
    path, given = Path(gallery), as_list(paths)
    names = [remove] if isinstance(remove, str) else list(remove or ())
    if path.suffix.lower() != ".npz":
        raise InputError(f"--gallery must end in .npz, got {gallery}")
    if subject is not None:
        subject = " ".join(clean_name(subject).split())
        if not (given and is_person(subject)) or subject_level is not None:
            raise InputError("--subject needs a person's name and paths to enroll, and no --subject-level")
    if given or names:
        check_outputs({EMBEDDINGS: path}, filter(is_path, given))
    if (names or not given) and not path.exists():
        raise InputError(f"{path} does not exist")

    model = run if isinstance(run, Recognizer) else load(run)
    sieve = _Sieve(_without(_read(path, model, bool(given)), names, path)[0])
    new, skipped, period = model.nothing(), list[str](), model.config.model.period
    if given:
        with model.finder(Videos(segmenter, walks), axes, subject_level, subject is None) as finder:
            finder.add(given)
            finder.videos.check(ask=True)
            finder.items = _named(finder.items, subject)
            embedded = model.embed_each_once(finder, skipped, is_new=sieve.is_new)
        new = model.join([embedded], merge_people)._replace(times=None) if embedded.origins else new
        if skipped and not (new.labels or sieve.known or sieve.conflicts):
            raise InputError("none of the walks can be enrolled, so the gallery is unchanged")

    held, removed = sieve.held, list[Label]()
    if new.labels or names:
        with lock_file(path):  # another job may have changed it while these walks were embedded
            held, removed = _without(_read(path, model, bool(given)), names, path)
            again = _Sieve(held, sieve.known, sieve.conflicts)
            pairs = zip(new.labels, new.digests or (), strict=True)
            new = new.rows([index for index, pair in enumerate(pairs) if again.is_new(*pair)])
            if names and (problems := skipped + sieve.conflicts):
                raise InputError(f"{problems[0]}. Nobody is removed, and the gallery is unchanged")
            new = new._replace(labels=_fitted(new.labels, held.labels))
            write_embeddings(path, held := concatenate([held, new], period))
    for conflict in sieve.conflicts:
        model.warn(f"Skipped: {conflict}")
    if short := [x.path for x, y in zip(new.labels, too_short(new, period), strict=True) if y]:
        model.warn(f"Too short to show a step, but enrolled: {some(short)}")
    counts = Counter(label.subject or "(no name)" for label in held.labels)
    return Enrolment(
        dict(sorted(counts.items())), new.labels, removed, sieve.known, skipped + sieve.conflicts
    )


class _Sieve:
    """Tells new walks by their frames, so that a copy or a renamed file is not enrolled twice."""

    def __init__(
        self, held: Embeddings, known: list[str] | None = None, conflicts: list[str] | None = None
    ) -> None:
        self.held = held
        self.known, self.conflicts = ([] if x is None else x for x in (known, conflicts))
        digests = held.digests or [""] * len(held.labels)  # release 0.3.0 recorded only the paths
        self._owners = {digest or x.path: x.subject for x, digest in zip(held.labels, digests, strict=True)}

    def is_new(self, label: Label, digest: str) -> bool:
        owner = self._owners.get(digest) or self._owners.get(label.path)
        if not owner:
            self._owners[digest] = label.subject
        elif subject_id(owner) == subject_id(label.subject):
            self.known.append(label.path)
        else:
            self.conflicts.append(
                f"{label.path} is enrolled as {owner}, so it cannot also be {label.subject}"
            )
        return not owner


def _read(path: Path, model: Recognizer, adding: bool) -> Embeddings:
    if not path.exists() or not path.stat().st_size:
        return model.nothing()
    held = read_embeddings(path, may_be_empty=True)
    own = model.origin if adding else Origin(model.weights, held.sampling)
    check_origin(path, held.weights, held.sampling, own, "give the run that made it, or another --gallery")
    if held.values.shape[1:] != model.batches.shape:
        raise InputError(f"{path} is damaged: its embeddings do not have this model's shape")
    return held


def _named(items: list[Item], subject: str | None) -> list[Item]:
    if subject is not None:
        return [item._replace(label=item.label._replace(subject=subject)) for item in items]
    if unnamed := [x.label.path for x in items if x.is_unnamed or not is_person(x.label.subject)]:
        raise InputError(
            f"the path of {some(unnamed)} does not say whose walk it is: give --subject NAME. Or give "
            "--subject-level: 0 if each path is named after its person, or 1 if its entries are"
        )
    return items


def _without(held: Embeddings, names: list[str], path: Path) -> tuple[Embeddings, list[Label]]:
    gone, present = set(map(subject_id, names)), {subject_id(label.subject) for label in held.labels}
    if missing := [name for name in names if subject_id(name) not in present]:
        raise InputError(
            f"{path} has nobody called {missing[0]!r}; it has {some(people(held.labels)) or 'nobody'}"
        )
    kept = held.rows([index for index, x in enumerate(held.labels) if subject_id(x.subject) not in gone])
    trained_on = held.trained_on and [name for name in held.trained_on if subject_id(name) not in gone]
    return kept._replace(trained_on=trained_on), [x for x in held.labels if subject_id(x.subject) in gone]


def _fitted(labels: list[Label], held: list[Label]) -> list[Label]:
    """Spell each name as the gallery does, and number a path that it holds with other frames."""
    spellings, paths = {subject_id(x.subject): x.subject for x in held}, Counter(x.path for x in held)
    fitted = []
    for label in labels:
        path = next(x for n in count(1) if not paths[x := f"{label.path} ({n})" if n > 1 else label.path])
        paths[path] += 1
        fitted.append(
            label._replace(subject=spellings.get(subject_id(label.subject), label.subject), path=path)
        )
    return fitted
