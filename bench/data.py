"""Preparing, drawing from and opening a store, and ranking a large gallery. All inputs are synthetic."""

import io
import json
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image

from gaitformer.config.schema import BatchConfig
from gaitformer.config.split import SplitConfig
from gaitformer.console import console
from gaitformer.data import store
from gaitformer.data.prepare import prepare
from gaitformer.data.sampling import BatchSampler
from gaitformer.data.sequence import SIZE, Label
from gaitformer.data.source import default_workers
from gaitformer.data.walkers import draw_person, film, render_walk
from gaitformer.evaluation.distances import Comparisons
from gaitformer.evaluation.retrieval import Search, match_ranks

_CASIA_B_SEQUENCES, _CASIA_B_LENGTH = 13_592, 82
Row = dict[str, Any]


def _row(what: str, value: float, unit: str) -> Row:
    return {"what": what, "value": value, "unit": unit}


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _aligning(folder: Path, sequences: int) -> list[Row]:
    rng = np.random.default_rng(0)
    walks = [
        film(render_walk(draw_person(rng), "nm-01", "090", _CASIA_B_LENGTH, rng), (240, 352))
        for _ in range(4)
    ]
    encoded = [
        [cv2.imencode(".png", frame, [cv2.IMWRITE_PNG_COMPRESSION, 6])[1].tobytes() for frame in walk]
        for walk in walks
    ]
    folders = [folder / "raw" / f"person {index % 8}" / f"walk {index}" for index in range(sequences)]
    for index, walk in enumerate(folders):
        walk.mkdir(parents=True)
        for number, content in enumerate(encoded[index % len(encoded)]):
            (walk / f"{number}.png").write_bytes(content)

    def decode_all(decode: Callable[[bytes], object]) -> None:
        with ThreadPoolExecutor(default_workers()) as pool:
            list(
                pool.map(lambda walk: [decode(path.read_bytes()) is None for path in walk.iterdir()], folders)
            )

    runs: dict[str, Callable[[int], object]] = {
        "`prepare`, raw 352x240 PNG": lambda n: prepare(folder / "raw", folder / f"store {n}", SplitConfig()),
        "`prepare --no-clean`, the same files": lambda n: prepare(
            folder / "raw", folder / f"plain {n}", SplitConfig(), clean=False
        ),
        "Ceiling: only decoding them, in Pillow": lambda _: decode_all(
            lambda x: np.asarray(Image.open(io.BytesIO(x)))
        ),
        "Ceiling: only decoding them, in OpenCV": lambda _: decode_all(
            lambda x: cv2.imdecode(np.frombuffer(x, np.uint8), -1)
        ),
    }
    with console.capture():
        samples = [{name: _seconds(partial(run, n)) for name, run in runs.items()} for n in range(3)]
    frames = sequences * _CASIA_B_LENGTH
    return [_row(name, frames / statistics.median(s[name] for s in samples), "frames/s") for name in runs]


def write_blank_store(folder: Path, sequences: int, length: int, sparse: bool) -> Path:
    folder.mkdir()
    labels = [
        Label(str(n // 110), f"walk {n % 110}", "", f"{n // 110}/walk {n % 110}") for n in range(sequences)
    ]
    index = dict(zip(Label._fields, zip(*labels, strict=True), strict=True)) | {
        "length": [length] * sequences
    }
    (folder / store.INDEX).write_text(json.dumps(index))
    for name, size in ((store.FRAMES, SIZE**2), (store.NUMBERS, store.NUMBER_TYPE.itemsize)):
        with (folder / name).open("wb") as file:
            file.writelines([] if sparse else [bytes(size * length)] * sequences)
            file.truncate(size * length * sequences)
    manifest = {"format_version": store.FORMAT_VERSION, "dataset": "custom", "partition": None}
    (folder / store.MANIFEST).write_text(json.dumps(manifest | {"frames": length * sequences}))
    return folder


def _sampler(folder: Path) -> BatchSampler:
    opened = store.Store(folder)
    return BatchSampler(opened.read(list(range(len(opened.labels)))), BatchConfig())


def _drawing(folder: Path) -> list[Row]:
    sampler, rng = _sampler(folder), np.random.default_rng(0)
    seconds = statistics.median(_seconds(lambda: sampler.draw(rng)) for _ in range(50))
    gigabytes = (folder / store.FRAMES).stat().st_size / 1e9
    return [
        _row(
            f"Drawing 8 x 16 clips in one thread, from {gigabytes:.1f} GB in cache",
            128 / seconds,
            "clips/s",
        )
    ]


def _memory_mib(field: str) -> float:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) / 1024


def _opening(folder: Path) -> list[Row]:
    before, start = _memory_mib("RssAnon"), time.perf_counter()
    sampler = _sampler(folder)
    seconds, rng = time.perf_counter() - start, np.random.default_rng(0)
    for _ in range(10):
        sampler.draw(rng)
    gigabytes = (folder / store.FRAMES).stat().st_size / 1e9
    size = f"{sum(map(len, sampler.classes)):,} sequences, {gigabytes:,.0f} GB"
    return [
        _row(f"Opening a sparse store of {size}", seconds, "s"),
        _row("its memory that cannot be reclaimed, after 10 batches", _memory_mib("RssAnon") - before, "MiB"),
    ]


def _ranking(probes: int, gallery: int) -> list[Row]:
    """Each probe lies near its subject's one gallery sequence, so a ranking that skips work would show."""
    embeddings = torch.randn(probes + gallery, 2, 16, generator=torch.Generator().manual_seed(0))
    embeddings[:probes] = embeddings[-probes:] + 0.01 * embeddings[:probes]
    labels = [Label(str(index), "", "") for index in (*range(gallery - probes, gallery), *range(gallery))]
    search = Search(list(range(probes)), list(range(probes, len(labels))), "")
    before, start = _memory_mib("VmRSS"), time.perf_counter()
    ranks = list(match_ranks(Comparisons(embeddings, labels, torch.device("cpu")), search))
    if ranks != [[1]] * probes:
        raise AssertionError("the ranking is wrong, so it is not timed")
    return [
        _row(
            f"Ranking {probes:,} probes against {gallery:,}, 2 parts x 16", time.perf_counter() - start, "s"
        ),
        _row("its peak memory beyond the embeddings", _memory_mib("VmHWM") - before, "MiB"),
    ]


def _alone(measure: Callable[..., list[Row]], *arguments: Any) -> list[Row]:
    """In a new process, whose memory is then this work's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def measure_data(tiny: bool) -> Iterator[Row]:
    shrink, run = (10, lambda measure, *arguments: measure(*arguments)) if tiny else (1, _alone)
    with TemporaryDirectory() as name:
        folder = Path(name)
        yield from _aligning(folder, 2 if tiny else 200)
        yield from _drawing(
            write_blank_store(folder / "cached", 880 if tiny else 3000, _CASIA_B_LENGTH // shrink, False)
        )
        for length in (_CASIA_B_LENGTH, 10 * _CASIA_B_LENGTH):
            sequences = 10 * _CASIA_B_SEQUENCES // shrink**2
            yield from run(_opening, write_blank_store(folder / str(length), sequences, length, sparse=True))
    yield from run(_ranking, 12_000 // shrink**2, 245_000 // shrink**2)
