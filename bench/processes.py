"""Times each command as a whole process, from Python's start to its exit, on one input and on ten times that.

All inputs are synthetic, in CASIA-B's layout, and the model is `casiab-small` after a few steps.
"""

import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryFile, mkdtemp

import numpy as np
import torch

import gaitformer
from bench.cases import TINY, Setup
from bench.commands import CONDITIONS, VIEWS, blank_store, memory_mib, training_options
from bench.commands import gaitformer as run_here
from bench.measure import Jobs
from bench.report import Row
from gaitformer.errors import GaitFormerError
from gaitformer.evaluation.embeddings_file import Embeddings, write_embeddings
from gaitformer.masks.sequence import Label
from gaitformer.simulation.walkers import draw_person, film, render_walk

_POLL = 0.01  # seconds between two readings of the memory
_FRAMES = 40  # of a walk
_FIRST_TESTED = 75

Command = tuple[str, Sequence[object]]  # its input in words, and its arguments


def run_process(arguments: Sequence[object]) -> Row:
    """The memory leaves out mapped files, such as a store: the system takes those back when it needs to."""
    with TemporaryFile() as errors:
        start, peak = time.perf_counter(), 0.0
        command = [sys.executable, "-m", "gaitformer", *map(str, arguments)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors) as process:
            while process.poll() is None:
                with suppress(IndexError, OSError):  # it has just ended
                    peak = max(peak, memory_mib("RssAnon", process.pid))
                time.sleep(_POLL)
        if process.returncode:
            errors.seek(0)
            raise GaitFormerError(errors.read().decode(errors="replace").strip().rpartition("\n")[2])
    return {"Whole s": time.perf_counter() - start, "Peak MiB": peak}


class Inputs:
    """Makes each command's input, `scale` times as large as the smaller one."""

    def __init__(self, setup: Setup, scratch: Path) -> None:
        self.tiny, self.options = setup.size == TINY, training_options(setup)
        self.folder, self.run = Path(mkdtemp(dir=scratch)), scratch / "processes-run"
        self.walks = list(product(CONDITIONS[::2], VIEWS[:2]) if self.tiny else product(CONDITIONS, VIEWS))

    def fresh(self, name: str) -> Path:
        return Path(mkdtemp(dir=self.folder), name)

    def walkers(self, subjects: Sequence[int], raw: bool = False) -> Path:
        """A tree of aligned pickles, or with `raw`, of one array of a camera's masks for each walk."""
        tree = self.fresh("walkers")
        for subject in subjects:
            rng = np.random.default_rng(subject)
            frames = render_walk(draw_person(rng), "nm-01", "090", _FRAMES + len(self.walks), rng)
            frames = film(frames, (120, 176)) if raw else frames
            for first, (condition, view) in enumerate(self.walks):
                folder = tree / (f"person {subject}" if raw else f"{subject:03d}/{condition}/{view}")
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"walk {first}.pkl").write_bytes(pickle.dumps(frames[first : first + _FRAMES]))
        return tree

    def store(self, scale: int) -> Path:
        if not (store := self.folder / f"store-{scale}").exists():
            tested = range(_FIRST_TESTED, _FIRST_TESTED + 3 * scale)
            run_here("prepare", self.walkers(tested), store)
        return store

    def trained(self) -> Path:
        if not self.run.exists():
            data = self.walkers([*range(1, 9), _FIRST_TESTED])
            run_here("train", *self.options, "--data", data, "--steps", 4, "--out", self.run)
        return self.run

    def embeddings(self, people: int) -> tuple[int, Path]:
        """Random ones, which the run could have made."""
        model = gaitformer.load(self.trained())
        names = product((f"{_FIRST_TESTED + n:03d}" for n in range(people)), self.walks)
        labels = [Label(subject, *walk, "/".join([subject, *walk])) for subject, walk in names]
        values = torch.randn(len(labels), *model.batches.shape, generator=torch.Generator().manual_seed(0))
        write_embeddings(
            file := self.fresh("e.npz"), Embeddings(values, labels, str(model.sampling), model.weights)
        )
        return len(labels), file

    def prepare(self, scale: int) -> Command:
        people, store = 2 * scale, self.fresh("store")
        what = f"{people * len(self.walks):,} walks of {_FRAMES} raw 176x120 masks"
        return what, ["prepare", self.walkers(range(people), raw=True), store]

    def train(self, scale: int) -> Command:
        store, size = blank_store(self.folder, scale * (1400 if self.tiny else 13_592), 82, sparse=True)
        options = "--split.dataset=custom", "--steps", 2 if self.tiny else 20, "--out", self.fresh("run")
        return f"{options[2]} steps on a blank store of {size}", [
            "train",
            "--fused",
            "--data",
            store,
            *self.options,
            *options,
        ]

    def evaluate(self, scale: int) -> Command:
        what = f"a store of {3 * scale * len(self.walks):,} walks"
        return what, [
            "eval",
            self.trained(),
            "--data",
            self.store(scale),
            "--fused",
            f"--subjects={_FIRST_TESTED}-999",
        ]

    def embed(self, scale: int) -> Command:
        what, out = f"a store of {3 * scale * len(self.walks):,} walks", self.fresh("e.npz")
        return what, ["embed", self.trained(), self.store(scale), "--out", out, "--precision=int8"]

    def identify(self, scale: int) -> Command:
        count, gallery = self.embeddings(scale * (2 if self.tiny else 50))
        probe = next(self.walkers([1]).glob("*/*/*"))
        return f"one walk, among {count:,} embeddings", [
            "identify",
            self.trained(),
            probe,
            "--gallery",
            gallery,
        ]

    def score(self, scale: int) -> Command:
        count, file = self.embeddings(scale * (2 if self.tiny else 50))
        return f"{count:,} embeddings", [
            "score",
            file,
            "--protocol=casia-b",
            f"--subjects={_FIRST_TESTED}-999",
        ]

    def export(self, scale: int) -> Command:
        run = self.trained()
        if scale > 1:
            data, run = self.walkers([1, 2, _FIRST_TESTED]), self.fresh("run")
            small = "--batch.subjects=2", "--batch.sequences=2", "--batch.frames=2", "--steps=1"
            run_here(
                "train",
                *(self.options if self.tiny else ["--config=casiab"]),
                *small,
                "--data",
                data,
                "--out",
                run,
            )
        return f"{gaitformer.load(run).model.count_parameters():,} parameters", [
            "export",
            run,
            self.fresh("m.onnx"),
        ]


def _both_sizes(name: str, make: Callable[[int], Command]) -> list[Row]:
    return [{"Command": name, "Input": what} | run_process(line) for what, line in map(make, (1, 10))]


def process_jobs(setup: Setup, scratch: Path) -> Jobs:
    inputs = Inputs(setup, scratch)
    commands = {
        "prepare": inputs.prepare,
        "train --fused": inputs.train,
        "eval --fused": inputs.evaluate,
        "embed --precision int8": inputs.embed,
        "identify": inputs.identify,
        "score": inputs.score,
        "export": inputs.export,
    }
    return {name: partial(_both_sizes, name, make) for name, make in commands.items()}
