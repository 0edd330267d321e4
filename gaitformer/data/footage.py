"""Lets footage stand wherever walks are taken: each video that a scan has found becomes the walks in it."""

import io
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from gaitformer.data.scan import Found, Scan
from gaitformer.errors import GaitFormerError, InputError
from gaitformer.masks.files import File, UnusableFile, is_video
from gaitformer.masks.sequence import Filmed, clean_name
from gaitformer.masks.videos import is_footage
from gaitformer.runtime.console import printable, some
from gaitformer.runtime.outputs import PathLike
from gaitformer.video.footage import Footage, Masks, Walk, find_walks
from gaitformer.video.segment import RECORD, WALK_FOLDER, read_record
from gaitformer.video.segmenters import Choice, Segmenter

# The numbers of the walks to take: of every video, or of each by its path or the end of that.
Walks = Iterable[int] | Mapping[PathLike, Iterable[int]] | None


class SeveralPeople(GaitFormerError):
    """A video shows more than one person, and the user has to say which of its walks are meant."""


class Videos:
    """Finds the walks in videos, and keeps the user's choice among them. `segment`'s folders count too."""

    def __init__(self, segmenter: Choice = "background", walks: Walks = None) -> None:
        self._segmenter = Segmenter(segmenter)
        chosen = walks if isinstance(walks, Mapping) else {} if walks is None else {"": walks}
        self._chosen = {Path(path): set(numbers) for path, numbers in chosen.items()}
        self._matched: dict[Path, set[str]] = {path: set() for path in self._chosen}
        self._done: dict[Hashable, Footage[Masks]] = {}
        self._questions: dict[str, str] = {}

    def find_walks(self, scan: Scan) -> None:
        """Replace each video of footage in the scan by the walks in it."""
        found: list[Found] = []
        recorded: dict[str, list[Found]] = {}
        for x in scan.sequences:
            if x.images and WALK_FOLDER.fullmatch(Path(x.where).name):
                recorded.setdefault(str(Path(x.where).parent), []).append(x)
            elif not x.images and all(is_video(file.name) for file in x.files()):
                found += self._from_videos(scan, x)
            else:
                found.append(x)
        for folder, own in recorded.items():
            found += self._from_record(folder, own, WALK_FOLDER.fullmatch(scan.source.name) is not None)
        scan.drops = [x for x in scan.drops if not (x.is_spare and Path(x.path).name == RECORD)]
        scan.sequences = sorted(found, key=lambda x: x.parts)

    def check(self, ask: bool = False) -> None:
        """Refuse a choice of walks that fits no video or several. With `ask`, a missing choice too."""
        for path, videos in self._matched.items():
            if not videos:
                raise InputError(f"--walks fits no video here{f' called {path}' if path.name else ''}")
            if len(videos) > 1 and path.name:
                raise InputError(f"--walks {path}=... fits {some(sorted(videos))}; give more of its path")
        if ask and self._questions:
            example = f"--walks {printable(next(iter(self._questions)))}=1,3"
            advice = (
                f"Say which walks are the person's: give `enroll` or `prepare` {example}, or delete the "
                "others from a folder of `segment`. `gaitformer inspect` shows them."
            )
            raise SeveralPeople("\n".join([*self._questions.values(), advice]))

    def _from_videos(self, scan: Scan, found: Found) -> list[Found]:
        files, walks = found.files(), []
        if not all(map(_holds_footage, files)):
            return [found]
        for file in files:
            name, is_source = clean_name(file.name), scan.source.is_file() and is_video(scan.source.name)
            where, identity = str(Path(found.where, name)), (found.identity, name if len(files) > 1 else "")
            parts = (*found.parts, name.rpartition(".")[0]) if len(files) > 1 else found.parts
            folder = "" if is_source else f"{found.folder}/{name}".lstrip("/")
            try:
                with _open(file) as content:
                    footage = self._done.get(identity) or find_walks(content, self._segmenter, lambda x: x)
            except UnusableFile as error:
                self._choice(where)
                scan.drop("file", error.reason, (folder,))
                continue
            self._done[identity] = footage
            scan.notes += [printable(f"{where}: {line}") for line in footage.notes]
            for walk, filmed in self._choose(where, footage, footage.walks):
                masks = footage.kept[walk.number - 1]
                walks.append(
                    Found(
                        parts=(*parts, walk.folder),
                        folder=f"{folder}/{walk.folder}".lstrip("/"),
                        where=f"{where}/{walk.folder}",
                        file="",
                        images=walk.frames,
                        files=[file].copy,
                        identity=(identity, walk.number),
                        outline=(walk.number, file.size),
                        links=found.links,
                        filmed=filmed,
                        segmented=masks,
                    )
                )
        return walks

    def _from_record(self, folder: str, found: list[Found], is_named: bool) -> list[Found]:
        """Return the walks of a folder of `segment`. Naming or deleting some of them counts as a choice."""
        by_name = {Path(x.where).name: x for x in found}
        if not (footage := read_record(Path(folder))):
            return found
        present = [walk for walk in footage.walks if walk.folder in by_name]
        if is_named or len(present) < len(footage.walks):
            footage.several_people = ""
        chosen = [replace(by_name[x.folder], filmed=y) for x, y in self._choose(folder, footage, present)]
        return chosen + [by_name[name] for name in by_name.keys() - {walk.folder for walk in present}]

    def _choice(self, where: str) -> set[int] | None:
        whole, numbers = Path(where).resolve(), None
        for path, own in self._chosen.items():
            ends = (x.parts[len(x.parts) - len(path.parts) :] for x in (whole, whole.with_suffix("")))
            if path.parts in ends or path.resolve() == whole:
                self._matched[path].add(where)
                numbers = own | (numbers or set())
        return numbers

    def _choose(self, where: str, footage: Footage[Any], walks: list[Walk]) -> list[tuple[Walk, Filmed]]:
        numbers = self._choice(where)
        listing = "".join(f"\n  {walk}" for walk in walks)
        if numbers is not None and (wrong := numbers - {walk.number for walk in walks}):
            raise GaitFormerError(f"{printable(where)} has no walk {min(wrong)}. It has:{listing}")
        if unsure := bool(numbers is None and footage.several_people):
            self._questions[where] = (
                f"{printable(where)} shows several people ({footage.several_people}):{listing}"
            )
        return [
            (walk, Filmed(walk.start, walk.end, walk.left_out, unsure))
            for walk in walks
            if numbers is None or walk.number in numbers
        ]


def _open(file: File) -> IO[bytes]:
    """Open a video. One in an archive is read whole, and one on disk as it is decoded."""
    return Path(file.path).open("rb") if file.path else io.BytesIO(file.read())


def _holds_footage(file: File) -> bool:
    with _open(file) as content:
        return is_footage(content)
