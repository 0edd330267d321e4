"""Writes the page: one HTML file of bounded size, with its pictures inside it and no script."""

import base64
import csv
from collections import Counter
from contextlib import closing
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from jinja2 import Environment, StrictUndefined

from gaitformer.config.model import ModelConfig
from gaitformer.data import store
from gaitformer.data.finder import Finder, Item
from gaitformer.data.footage import Videos, Walks
from gaitformer.data.labels import Naming
from gaitformer.errors import InputError
from gaitformer.masks.alignment import Frames
from gaitformer.masks.reading import Method, Reading
from gaitformer.masks.sequence import MARGIN, SIZE, Sequence, clean_name
from gaitformer.reports.inspection.walks import Finding, cycle_length, findings
from gaitformer.runtime.console import printable, track
from gaitformer.runtime.cores import in_order
from gaitformer.runtime.outputs import PAGE, PAGE_MAKER, PathLike, check_outputs, write_output
from gaitformer.video.segmenters import Choice

MAX_WALKS = 1000
_FAILURES, _LINES, _TEXT = 50, 200, 300  # at most so many probes, lines of a list, and characters of a name
_SHOWN, _SHOWN_LEFT_OUT = 10, 4  # frames of a walk
_THUMBNAIL = 96, 64  # width and height
_GAP = 2


class Checked(NamedTuple):
    """One walk. It has no frames if it cannot be read."""

    path: str
    frames: int
    cycle: float | None  # in frames
    left_out: dict[str, int]
    findings: list[Finding]


class Inspection(NamedTuple):
    """The result of `inspect`. It prints as the command's summary."""

    page: Path
    walks: list[Checked]  # all of them, the most suspect first
    failed: list[str] | None  # the probes that the run gets wrong, the worst first

    def __str__(self) -> str:
        suspect = sum(bool(walk.findings) for walk in self.walks)
        failed = "" if self.failed is None else f" Failed probes: {len(self.failed):,}."
        return f"Wrote {printable(str(self.page))}. Walks: {len(self.walks):,}. Suspect: {suspect:,}.{failed}"


def inspect(
    path: PathLike,
    out: PathLike,
    run: PathLike | None = None,
    *,
    top: int = 100,
    subject_level: int | None = None,
    axes: str = "",
    partition: PathLike | None = None,
    subjects: str | None = None,
    fused: bool = False,
    device: str = "auto",
    walks: Walks = None,
    segmenter: Choice = "background",
) -> Inspection:
    """Write a page that shows walks as given and as a model sees them. This is `gaitformer inspect`.

    Args:
        path: A video or a walk, or a folder, archive or store of many.
        out: The HTML file.
        run: A folder that `train` wrote. The page then also shows the probes that it gets wrong.
        top: How many walks to show, the most suspect first. All are checked and counted.
        subject_level, axes, partition, subjects, fused, device: As in `evaluate`.
        walks, segmenter: As in `enroll`.

    Example:
        gaitformer.inspect("people", "people.html").walks[0].findings
    """
    path, videos, period, failures = Path(path), Videos(segmenter, walks), ModelConfig().period, None
    if not 1 <= top <= MAX_WALKS:
        raise InputError(f"top must be from 1 to {MAX_WALKS:,}, got {top}")
    if (partition or subjects) and not run:
        raise InputError("a partition or test subjects need a run to test: give --run")
    check_outputs({PAGE: out}, [path, partition])
    naming, method = Naming(subject_level=subject_level), Method()
    if run:  # only a run needs torch
        from gaitformer.evaluation.scoring import Scoring
        from gaitformer.inference.recognizer import load
        from gaitformer.reports.inspection.failures import find_failures

        model = load(run, fused, device=device)
        period, method = model.config.model.period, model.run.method
        failures = find_failures(model, path, Scoring(partition, subjects), naming, axes, videos)

    with Finder(naming, method._replace(axes=axes, keep=True), videos, needs_subjects=False) as finder:
        finder.add([path])
        videos.check()
        if not (items := finder.items):
            raise InputError(finder.skipped[0])
        earlier, lost = _dropped_by_prepare(path)
        with closing(in_order(lambda x: _check(items[x], period, earlier), range(len(items)))) as results:
            checked = [result for _, result in zip(track(items, "Checking"), results, strict=True)]
        order = sorted(range(len(items)), key=lambda x: -sum(y.weight for y in checked[x].findings))
        shown = [_illustrated(items[index], checked[index]) for index in order[:top]]

    def probe(failure: Any, sequences: list[Sequence]) -> list[dict[str, Any]]:
        roles = "Probe", "Nearest", "True match"
        return [
            {
                "role": role,
                "label": (x := sequences[index]).label,
                "distance": distance,
                "image": _aligned(x.frames, _picks(x.frame_numbers, period)),
            }
            for role, index, distance in zip(roles, failure[:3], (None, *failure[3:]), strict=True)
        ]

    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    jinja = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.filters |= {"text": lambda x: printable(clean_name(str(x)))[:_TEXT], "count": "{:,}".format}
    page = jinja.from_string(template).render(
        maker=PAGE_MAKER,
        path=path,
        checked=checked,
        cycle=np.median(cycles) if (cycles := [x.cycle for x in checked if x.cycle]) else None,
        period=period,
        shown=shown,
        lost=finder.skipped + lost,
        notes=finder.remarks,
        lines=_LINES,
        run=run,
        failures=failures,
        probes=[probe(x, failures.sequences) for x in failures.worst[:_FAILURES]] if failures else [],
    )
    write_output(out, PAGE, page.encode())
    failed = failures and [failures.sequences[x.probe].label.path for x in failures.worst]
    return Inspection(Path(out), [checked[index] for index in order], failed)


def _dropped_by_prepare(path: Path) -> tuple[dict[str, Counter[str]], list[str]]:
    """A store's record: the frames left out of each walk, by its path; and a line for anything else."""
    frames, others = dict[str, Counter[str]](), list[str]()
    if store.is_store(path) and (table := path / store.DROPPED).is_file():
        with table.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            for row in csv.DictReader(file, restval=""):
                what, reason, where = (row.get(column, "") for column in ("what", "reason", "path"))
                if what == "frame":  # of a folder, or of a file that is a walk
                    for walk in {where.rpartition("/")[0], where.rpartition(".")[0]}:
                        frames.setdefault(clean_name(f"{path}/{walk}"), Counter())[reason] += 1
                elif not what.startswith("spare"):
                    others.append(f"{where}: {reason}")
    return frames, others


def _check(item: Item, period: int, earlier: dict[str, Counter[str]]) -> Checked:
    try:
        reading = item.read()
    except (InputError, OSError) as error:
        return Checked(item.label.path, 0, None, {}, [Finding(str(error), 100)])
    left_out = Counter(drop.reason for drop in reading.drops if not drop.is_spare) + earlier.get(
        item.label.path, Counter()
    )
    cycle = cycle_length(reading.frames, reading.numbers)
    found = findings(reading, cycle, period, left_out)
    if filmed := item.filmed:  # everyone who enters is cut by the edge at first, which is no fault
        left_out += Counter(filmed.left_out)
        found += [Finding("its video shows several people", 1)] if filmed.unsure else []
    return Checked(item.label.path, len(reading.frames), cycle, dict(left_out.most_common(_SHOWN)), found)


def _illustrated(item: Item, checked: Checked) -> dict[str, Any]:
    images: dict[str, str] = {}
    if checked.frames:
        reading = item.read()
        picks = _picks(reading.numbers, checked.cycle or 30)
        images = _as_given(reading, picks) | {"Model's input": _aligned(reading.frames, picks, _THUMBNAIL[0])}
        images |= {"Left out": images.pop("Left out")} if "Left out" in images else {}
    return checked._asdict() | {"images": images, "filmed": item.filmed}


def _picks(numbers: Any, cycle: float) -> list[int]:
    """Frames from all over a short walk, and from a few cycles in the middle of a long one."""
    span = min(len(numbers), round(4.5 * cycle))
    return np.unique(
        np.linspace(0, span - 1, _SHOWN).round().astype(int) + (len(numbers) - span) // 2
    ).tolist()


def _as_given(reading: Reading, picks: list[int]) -> dict[str, str]:
    if not (clip := reading.given):  # a store, or an array that was aligned already
        return {}
    dropped = {drop.path.rpartition("/")[2] for drop in reading.drops if drop.what == "frame"}
    kept, left_out = (
        [n for n, name in enumerate(clip.names) if (name in dropped) is x] for x in (False, True)
    )
    rows = {
        "As given": [kept[x] for x in picks],
        "Left out": left_out[:: 1 + len(left_out) // (_SHOWN_LEFT_OUT + 1)],
    }
    wanted = {index for row in rows.values() for index in row}
    small = {index: _thumbnail(frame) for index, frame in enumerate(clip.frames()) if index in wanted}
    return {title: _strip([small[index] for index in row]) for title, row in rows.items() if row}


def _thumbnail(frame: Frames) -> Frames:
    """Shrink a frame, stretch it to full contrast, and keep 16 grey levels so that the page stays small."""
    scale = min(_THUMBNAIL[0] / frame.shape[1], _THUMBNAIL[1] / frame.shape[0])
    size = max(1, round(scale * frame.shape[1])), max(1, round(scale * frame.shape[0]))
    bright = cv2.convertScaleAbs(frame, alpha=255 / max(int(frame.max()), 1))
    return _centred(cv2.resize(bright, size, interpolation=cv2.INTER_AREA) // 16 * 17, _THUMBNAIL[0])


def _centred(frame: Any, width: int) -> Frames:
    rows, columns = SIZE - frame.shape[0], width - frame.shape[1]
    margins = (rows // 2, rows - rows // 2), (columns // 2, columns - columns // 2)
    return np.pad(frame, margins, constant_values=60)


def _aligned(frames: Frames, picks: list[int], width: int = SIZE - 2 * MARGIN) -> str:
    return _strip([_centred(frames[index, :, MARGIN:-MARGIN], width) for index in picks])


def _strip(frames: list[Frames]) -> str:
    row = np.hstack([np.pad(frame, ((0, 0), (0, _GAP)), constant_values=60) for frame in frames])
    png = cv2.imencode(".png", row, [cv2.IMWRITE_PNG_COMPRESSION, 6])[1]
    return f"data:image/png;base64,{base64.b64encode(png.tobytes()).decode()}"
