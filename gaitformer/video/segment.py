"""Writes the walks of videos as folders of masks, with a record of when each was filmed."""

import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import cv2

from gaitformer.errors import InputError, check_format
from gaitformer.masks.files import UnusableFile, is_stray, is_video
from gaitformer.masks.sequence import clean_name
from gaitformer.masks.videos import RATE
from gaitformer.runtime.console import console, print_error, printable
from gaitformer.runtime.outputs import PathLike, json_with, lock_folder
from gaitformer.video.footage import Footage, Masks, Walk, find_walks
from gaitformer.video.segmenters import Choice, Segmenter

RECORD, FORMAT_VERSION = "walks.json", 1
WALK_FOLDER = re.compile(r"walk-\d{4,}")
_UNFINISHED = ".gaitformer-unfinished"


class Segmented(NamedTuple):
    walks: dict[Path, Walk]  # by their folders
    skipped: list[str]  # the videos that gave none, each with the cause


def segment(
    videos: PathLike | Iterable[PathLike], out: PathLike, segmenter: Choice = "background"
) -> Segmented:
    """Turn videos into a folder of masks for each walk. This is `gaitformer segment`.

    Args:
        videos: A video or a folder of videos, or a list of those.
        out: The masks go to `out`/<video's stem>/walk-0001/<frame number>.png, walks in the order of time.
        segmenter: A segmenter's name, or a dict of its `name` and its settings.

    Returns:
        `walks`, which maps each walk's folder to its `start` and `end` in seconds, `direction` and `frames`;
        and `skipped`, with a line for each video that is damaged or shows no walk.

    Example:
        for folder, walk in gaitformer.segment("hall.mp4", "masks").walks.items():
            print(folder, walk.start, walk.end)
    """
    given = [Path(videos)] if isinstance(videos, str | os.PathLike) else list(map(Path, videos))
    out, chosen, result = Path(out), Segmenter(segmenter), Segmented({}, [])
    places = {video: out / place for video, place in _places(given).items()}
    for video, place in places.items():
        _check_replaceable(place, video)
    console.print(f"Segmenter: {chosen.name}.")
    for video, place in places.items():
        try:
            footage = _segment_one(video, place, chosen)
        except UnusableFile as error:
            result.skipped.append(problem := f"{clean_name(str(video))}: {error.reason}")
            if len(places) == 1:
                raise InputError(problem) from None
            print_error(printable(f"Skipped: {problem}"))
            continue
        result.walks.update({place / walk.folder: walk for walk in footage.walks})
        console.print("\n  ".join([printable(f"{video} -> {place}"), *footage.describe()]))
    if not result.walks:
        raise InputError(f"none of the {len(places):,} videos gives a walk")
    return result


def _places(given: list[Path]) -> dict[Path, Path]:
    """Each video's folder within the output. Videos of one name keep as much of their paths as differs."""
    places: dict[Path, Path] = {}
    for path in given:
        inside = [x.relative_to(path) for x in sorted(path.rglob("*")) if is_video(x.name) and x.is_file()]
        inside = [x for x in inside if not any(map(is_stray, x.parts))]
        if path.is_dir() and not inside:
            raise InputError(f"{path} holds no video")
        places |= {path / x: x.with_suffix("") for x in inside} if inside else {path: Path(path.stem)}
    places = {path: places[path] for path in {os.path.realpath(x): x for x in places}.values()}
    if len(set(places.values())) < len(places):
        whole = {path: Path(os.path.abspath(path)) for path in places}  # noqa: PTH100
        root = os.path.commonpath([path.parent for path in whole.values()])
        places = {path: whole[path].relative_to(root).with_suffix("") for path in places}
    # A video's folder is replaced whole, so it can be neither another's nor hold another's.
    taken = Counter(
        x.as_posix().casefold() for x in [*places.values(), *{y for x in places.values() for y in x.parents}]
    )
    return {
        path: x if taken[x.as_posix().casefold()] == 1 else x.with_name(f"{x.name}-{path.suffix[1:]}")
        for path, x in places.items()
    }


def _check_replaceable(place: Path, video: Path) -> None:
    """Refuse to replace a folder that holds anything but an earlier result of `segment`."""
    if not (place.exists() or place.is_symlink()):
        return
    names = [x.relative_to(place).as_posix() for x in place.rglob("*") if not is_stray(x.name)]
    ours = all(re.fullmatch(rf"{RECORD}|{WALK_FOLDER.pattern}(/\d+\.png)?", name) for name in names)
    record = read_record(place)
    if place.is_symlink() or not (place.is_dir() and ours and (record or not names)):
        raise InputError(f"{place} exists and is not only a result of `segment`, so it is not overwritten")
    if record and record.video != clean_name(str(video.resolve())):
        raise InputError(f"{place} holds the walks of another video, {record.video}; choose another --out")


def _segment_one(video: Path, place: Path, segmenter: Segmenter) -> Footage[Path]:
    """Segment one video into its folder, which appears whole or not at all."""
    work, numbers = place.with_name(f"{_UNFINISHED}-{place.name}"[:100]), count()
    new, old = work / "new", work / "old"

    def keep(masks: Masks) -> Path:
        (folder := old / str(next(numbers))).mkdir(parents=True)
        for index, number in enumerate(masks.numbers):
            png = cv2.imencode(".png", masks.frame(index), [cv2.IMWRITE_PNG_BILEVEL, 1])[1]
            (folder / f"{number:07d}.png").write_bytes(png.tobytes())
        return folder

    if not video.is_file() or not os.access(video, os.R_OK):
        raise UnusableFile("cannot be read" if video.exists() else "does not exist")
    work.mkdir(parents=True, exist_ok=True)
    with lock_folder(work):
        try:
            for leftover in (new, old):
                shutil.rmtree(leftover, ignore_errors=True)
            with video.open("rb") as file:
                footage = find_walks(file, segmenter, keep)
            new.mkdir()
            for walk, folder in zip(footage.walks, footage.kept, strict=True):
                folder.rename(new / walk.folder)
            (new / RECORD).write_text(json.dumps(_record(video, segmenter, footage), indent=1) + "\n")
            if place.exists():
                place.rename(old / "replaced")
            new.rename(place)
        finally:
            shutil.rmtree(work, ignore_errors=True)
    return footage


def _record(video: Path, segmenter: Segmenter, footage: Footage[Path]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "video": clean_name(str(video.resolve())),
        "frames_per_second": RATE,
        "segmenter": segmenter.to_json(),
        "several_people": footage.several_people,
        "notes": footage.notes,
        "walks": list(map(asdict, footage.walks)),
    }


def read_record(folder: Path) -> Footage[None] | None:
    """What `segment` recorded of the video whose walks are in `folder`. None if there is no such record."""
    if not ((path := folder / RECORD).is_file() and json_with("walks", "segmenter")(path)):
        return None
    record = json.loads(path.read_bytes())
    check_format(path, record["format_version"], FORMAT_VERSION)
    try:
        walks = [Walk(**walk) for walk in record["walks"]]
        footage = Footage[None](walks, [], str(record["several_people"]), [], str(record["video"]))
        footage.describe(), [(walk.folder, sum(walk.left_out.values())) for walk in walks]
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(f"{path} is damaged; remove it, or run `gaitformer segment` again") from None
    return footage
