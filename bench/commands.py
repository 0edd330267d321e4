"""Times what users run: `gaitformer train`, `eval` and `embed` with default settings, and the data path.

Each command's steady rate stands beside the rate of its network alone, on a batch that is already on the
device. Where the first is far below the second, loading starves the device. All inputs are synthetic.
"""

import io
import json
import multiprocessing
import pickle
import re
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import mkdtemp
from typing import Any
from unittest.mock import patch

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bench.cases import TINY, Setup
from bench.measure import Jobs, precision_name, seconds
from bench.report import Row
from gaitformer import Embedder
from gaitformer.cli.main import main
from gaitformer.config.schema import BatchConfig
from gaitformer.data import store
from gaitformer.errors import GaitFormerError
from gaitformer.evaluation.distances import Comparisons
from gaitformer.fusion.agreement import ERROR_FLOORS, MAX_ERRORS, check_close
from gaitformer.masks.sequence import SIZE, Label
from gaitformer.runtime.cores import default_workers
from gaitformer.runtime.devices import DTYPES, full_precision, repeatable
from gaitformer.simulation.walkers import draw_person, film, render_walk
from gaitformer.training.replay import Replayer
from gaitformer.training.samplers import BatchSampler

_SHRINK = ["--model.stages=[[4],[8]]", "--model.blocks=1", "--batch.frames=2", "--test_frames=2"]
# A command without options comes first, and is the reference for the same command with options.
COMMANDS = [
    *("train", "train --fused"),
    *("eval", "eval --fused", "eval --fused --precision={half}"),
    *("embed", "embed --fused", "embed --fused --precision={half}"),
]
CONDITIONS = [
    f"{kind}-{n + 1:02d}" for kind, count in (("nm", 6), ("bg", 2), ("cl", 2)) for n in range(count)
]
VIEWS = [f"{angle:03d}" for angle in range(0, 181, 18)]
_SEQUENCES, _LENGTH = 13_592, 82  # CASIA-B's, and their mean number of frames
_COMPARED = 4  # the first embeddings. The paths have batches of different sizes
_WARM_UP_BATCHES = 3  # they compile kernels, check them, and fill caches


def gaitformer(*arguments: object) -> None:
    """Run a command in this process, without its output."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        status = main(list(map(str, arguments)))
    if status:
        sys.stderr.write(errors.getvalue())
        raise GaitFormerError(errors.getvalue().strip().rpartition("\n")[2])


def open_store(setup: Setup, scratch: Path, source: Path | None = None) -> Path:
    """`source` as a store. Without one: synthetic walkers in CASIA-B's layout, of whom 8 are for training."""
    if source and store.is_store(source):
        return source
    if not (folder := scratch / "store").exists():
        gaitformer("prepare", source or _write_walkers(setup, scratch / "walkers"), folder)
    return folder


def _write_walkers(setup: Setup, tree: Path) -> Path:
    tiny = setup.size == TINY
    walks = list(product(CONDITIONS[::2], VIEWS[:2]) if tiny else product(CONDITIONS, VIEWS))
    tested = 2 if tiny else 50 if setup.device.type == "cuda" else 4
    for subject in (*range(1, 9), *range(75, 75 + tested)):
        rng = np.random.default_rng(subject)
        frames = render_walk(draw_person(rng), "nm-01", "090", _LENGTH + len(walks), rng)
        for first, (condition, view) in enumerate(walks):
            (folder := tree / f"{subject:03d}" / condition / view).mkdir(parents=True, exist_ok=True)
            (folder / f"{view}.pkl").write_bytes(pickle.dumps(frames[first : first + _LENGTH]))
    return tree


def training_options(setup: Setup, preset: str = "") -> list[str]:
    """By default, a CPU trains the small model: the paper's size would take hours."""
    usual = "casiab" if setup.device.type == "cuda" and setup.size != TINY else "casiab-small"
    return [f"--config={preset or usual}", *(_SHRINK if setup.size == TINY else [])]


def _time_command(arguments: Sequence[object], device: torch.device) -> tuple[Row, Tensor]:
    """Run a command, noting each call of its network. Return its figures, and the network's first result."""
    training = arguments[0] == "train"
    owner, method = (Replayer, "step") if training else (Embedder, "__call__")
    original, times, clips, first = getattr(owner, method), list[Any](), list[int](), list[Any]()

    def noted(network: Any, *batch: Any) -> Any:
        times.append(_now(device))
        clips.append(len(tree_leaves(batch)[0]))
        result = original(network, *batch)
        if not first:
            first.extend([network, batch, (result["loss"] if training else result).detach().float().cpu()])
        return result

    with patch.object(owner, method, noted):
        whole = seconds(partial(gaitformer, *arguments, "--device", device))
    network, batch, result = first
    alone = partial(original, network, *batch)
    with repeatable(True, device, "--fused" in arguments) if training else full_precision():
        calls = 1 + int(0.2 / seconds(alone))
        alone_rate = clips[0] / min(seconds(alone, calls) for _ in range(2))
    start, end = times[_WARM_UP_BATCHES], times[-1]
    rate = sum(clips[_WARM_UP_BATCHES:-1]) / (
        start.elapsed_time(end) / 1000 if device.type == "cuda" else end - start
    )
    dtype = (network.stepper if training else network).dtype
    row = {"Precision": precision_name(dtype), "Whole s": whole, "Clips/s": rate}
    return row | {"Network alone": alone_rate, "% of that": 100 * rate / alone_rate}, result


def _now(device: torch.device) -> Any:
    """The host runs ahead of a GPU, so there the moment is an event, which does not make it wait."""
    if device.type != "cuda":
        return time.perf_counter()
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))


def _run_command(line: str, setup: Setup, scratch: Path, source: Path | None = None) -> tuple[Row, Tensor]:
    """Time one of `COMMANDS`. `eval` and `embed` use the run that `train` has left in `scratch`."""
    (command, *options), data = line.split(), open_store(setup, scratch, source)
    arguments: list[object] = [scratch / "train", *(["--data"] if command == "eval" else []), data]
    if command == "train":
        steps = 6 if setup.size == TINY else 100 if setup.device.type == "cuda" else 40
        arguments = [*training_options(setup), "--data", data, "--steps", steps, "--out", scratch / line]
    elif command == "embed":
        arguments += ["--out", scratch / "embeddings.npz"]
    if command != "train" and setup.size == TINY:
        arguments += ["--batch-size", _COMPARED]  # or there would be too few batches to give a rate
    row, result = _time_command([command, *arguments, *options], setup.device)
    result = result if command == "train" else result[:_COMPARED]
    return {"Command": line} | row, result


def _checked_command(line: str, setup: Setup, scratch: Path) -> list[Row]:
    (row, got), command = _run_command(line, setup, scratch), line.split()[0]
    if line == command:
        torch.save(got, scratch / f"{command}.pt")
    expected, precision = torch.load(scratch / f"{command}.pt"), row["Precision"]
    floor = ERROR_FLOORS[DTYPES[precision]] if command == "train" else MAX_ERRORS[precision]
    check_close("its first result", got, expected, floor)
    return [row]


def training_rate(setup: Setup, scratch: Path, source: Path | None, preset: str) -> list[Row]:
    return [_run_command(f"train --fused --config={preset}", setup, scratch, source)[0]]


def command_jobs(setup: Setup, scratch: Path) -> Jobs:
    lines = [line.format(half="fp16" if setup.dtype == torch.float16 else "bf16") for line in COMMANDS]
    return {line: partial(_checked_command, line, setup, scratch) for line in lines}


def _row(what: str, value: float, unit: str) -> Row:
    return {"What": what, "Measured": value, "Unit": unit}


def _preparing(scratch: Path, sequences: int) -> list[Row]:
    rng, raw = np.random.default_rng(0), Path(mkdtemp(dir=scratch))
    walks = [film(render_walk(draw_person(rng), "nm-01", "090", _LENGTH, rng), (240, 352)) for _ in range(4)]
    encoded = [[cv2.imencode(".png", x, [cv2.IMWRITE_PNG_COMPRESSION, 6])[1] for x in walk] for walk in walks]
    folders = [raw / f"person {index % 8}" / f"walk {index}" for index in range(sequences)]
    for index, folder in enumerate(folders):
        folder.mkdir(parents=True)
        for number, content in enumerate(encoded[index % len(encoded)]):
            # Bytes after a PNG's end change no pixel, and keep `prepare` from leaving out a copy.
            (folder / f"{number}.png").write_bytes(
                content.tobytes() + (b"%d" % index if number == 0 else b"")
            )

    def prepare(*options: str) -> None:
        gaitformer("prepare", raw, out := Path(mkdtemp(dir=scratch), "store"), *options)
        if (kept := store.Store(out).manifest["frames"]) != sequences * _LENGTH:
            raise RuntimeError(
                f"prepare kept {kept:,} of the {sequences * _LENGTH:,} frames that it is timed on"
            )

    def decode(reader: Callable[[Path], Any]) -> None:
        with ThreadPoolExecutor(default_workers()) as pool:
            list(pool.map(lambda folder: [reader(path).shape for path in folder.iterdir()], folders))

    runs = {
        "prepare, raw 352x240 PNG": partial(prepare),
        "prepare --no-clean, the same files": partial(prepare, "--no-clean"),
        "Only decoding them, in Pillow": partial(decode, lambda path: np.asarray(Image.open(path))),
        "Only decoding them, in OpenCV": partial(decode, lambda path: cv2.imread(str(path), -1)),
    }
    turns = [{name: seconds(run) for name, run in runs.items()} for _ in range(3)]
    return [_row(name, sequences * _LENGTH / median(x[name] for x in turns), "frames/s") for name in runs]


def blank_store(scratch: Path, sequences: int, length: int, sparse: bool) -> tuple[Path, str]:
    """A store of black frames, and its size in words. A sparse one takes no room on the disk."""
    folder, frames = Path(mkdtemp(dir=scratch)), length * sequences
    labels = [Label(str(n // 110), str(n % 110), "", f"{n // 110}/{n % 110}") for n in range(sequences)]
    index = dict(zip(Label._fields, zip(*labels, strict=True), strict=True))
    (folder / store.INDEX).write_text(json.dumps(index | {"length": [length] * sequences}))
    for name, size in ((store.FRAMES, SIZE**2), (store.NUMBERS, store.NUMBER_TYPE.itemsize)):
        with (folder / name).open("wb") as file:
            file.writelines([] if sparse else [bytes(size * length)] * sequences)
            file.truncate(size * frames)
    manifest = {
        "format_version": store.FORMAT_VERSION,
        "dataset": "custom",
        "partition": None,
        "align": False,
    }
    (folder / store.MANIFEST).write_text(json.dumps(manifest | {"frames": frames}))
    return folder, f"{sequences:,} sequences, {frames * SIZE**2 / 1e9:.3g} GB"


def _drawer(folder: Path) -> Callable[[], object]:
    opened = store.Store(folder)
    sampler = BatchSampler(opened.read(list(range(len(opened.labels)))), BatchConfig())
    return partial(sampler.draw, np.random.default_rng(0))


def _drawing(scratch: Path, sequences: int, length: int) -> list[Row]:
    folder, size = blank_store(scratch, sequences, length, sparse=False)
    draw = _drawer(folder)
    rate = 128 / median(seconds(draw) for _ in range(50))
    return [_row(f"Drawing 8 x 16 clips in one thread, from {size} in cache", rate, "clips/s")]


def memory_mib(field: str, process: int | str = "self") -> float:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path(f"/proc/{process}/status").read_text())[0]) / 1024


def _in_a_new_process(job: Callable[..., list[Row]], *arguments: Any) -> list[Row]:
    """So that the process's memory is that of this job."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def _opening(scratch: Path, sequences: int, length: int) -> list[Row]:
    return _in_a_new_process(_open, *blank_store(scratch, sequences, length, sparse=True))


def _open(folder: Path, size: str) -> list[Row]:
    before, start = memory_mib("RssAnon"), time.perf_counter()
    draw = _drawer(folder)
    opening = _row(f"Opening a sparse store of {size}", time.perf_counter() - start, "s")
    seconds(draw, 10)
    return [opening | {"Memory, MiB": memory_mib("RssAnon") - before}]


def _ranking(probes: int, gallery: int) -> list[Row]:
    """Each probe lies near its subject's one gallery sequence, so a ranking that skips work would show."""
    embeddings = torch.randn(probes + gallery, 2, 16, generator=torch.Generator().manual_seed(0))
    embeddings[:probes] = embeddings[-probes:] + 0.01 * embeddings[:probes]
    labels = [Label(str(index), "", "") for index in (*range(gallery - probes, gallery), *range(gallery))]
    search = list(range(probes)), list(range(probes, len(labels)))
    before, start = memory_mib("VmRSS"), time.perf_counter()
    if Comparisons(embeddings, labels, torch.device("cpu")).match_ranks(*search) != [[1]] * probes:
        raise GaitFormerError("the ranking is wrong, so it is not timed")
    ranking = _row(f"Ranking {probes:,} probes against {gallery:,}", time.perf_counter() - start, "s")
    return [ranking | {"Memory, MiB": memory_mib("VmHWM") - before}]


def data_jobs(setup: Setup, scratch: Path) -> Jobs:
    shrink = 100 if setup.size == TINY else 1
    sequences, drawn = 10 * _SEQUENCES // shrink, (880, 8) if setup.size == TINY else (3000, _LENGTH)
    return {
        "preparing": partial(_preparing, scratch, 200 // shrink),
        "drawing": partial(_drawing, scratch, *drawn),
        "opening": partial(_opening, scratch, sequences, _LENGTH),
        "opening longer walks": partial(_opening, scratch, sequences, 10 * _LENGTH),
        "ranking": partial(_in_a_new_process, _ranking, 12_000 // shrink, 245_000 // shrink),
    }
