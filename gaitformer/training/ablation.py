"""An ablation's folder.

VARIANT/variant.json   the format's version, and the settings and data that all its seeds share
VARIANT/seed-N/        a run; its eval.json is written last, and marks it as done
VARIANT/seed-N.log     what training and evaluation printed
results.json, .csv     the summary
"""

import hashlib
import json
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import torch

from gaitformer.config.files import dump_config, flatten_config, parse_config
from gaitformer.config.schema import Config
from gaitformer.console import console, duration, track
from gaitformer.data.source import Dataset, default_workers, in_order
from gaitformer.errors import InputError, Stopped
from gaitformer.evaluation.report import Report, format_columns, format_score, read_results
from gaitformer.outputs import ABLATION_RECORD, write_output
from gaitformer.training.ablation_grids import Variant
from gaitformer.training.checkpoint import summarise_data
from gaitformer.training.signals import stop_requests

FORMAT_VERSION = 1
_RECORD = "variant.json"
_SAMPLED = 16

Main = Callable[[list[str]], int]


class Cell(NamedTuple):
    """One variant with one seed."""

    variant: Variant
    seed: int
    run: Path

    @property
    def name(self) -> str:
        return f"{self.variant.name}, seed {self.seed}"

    @property
    def log(self) -> Path:
        return self.run.with_suffix(".log")

    @property
    def scores(self) -> Path:
        return self.run / "eval.json"

    @property
    def is_done(self) -> bool:
        """Release 0.3.0 counted the probe's own view on own data, so those runs are scored again."""
        if not self.scores.exists():
            return False
        try:
            results = read_results(self.scores)
        except InputError:
            raise InputError(f"{self.scores} is damaged; remove it, and that run is scored again") from None
        return results.get("protocol") != "custom" or "training_subjects" in results


def plan_cells(out: Path, variants: list[Variant], seeds: list[int]) -> list[Cell]:
    """Seed by seed, so that a grid that is stopped early still compares all its variants."""
    return [Cell(x, seed, out / x.name / f"seed-{seed}") for seed in seeds for x in variants]


class DataDigest(NamedTuple):
    sample: str  # of every label, and of a few sequences' frames: all that release 0.3.0 recorded
    whole: str  # of every label and frame, and of the split


def data_digest(dataset: Dataset) -> DataDigest:
    """The same for a source and for its store. It reads all the data once, holding little of it."""
    count, whole = len(dataset.labels), hashlib.sha256()
    sample = summarise_data(dataset.read(list(range(0, count, -(-count // _SAMPLED)))), dataset.partition)
    labels = json.dumps([sample.digest, [x[:3] for x in dataset.labels]])

    def digest(index: int) -> bytes:
        frames, numbers = dataset.frames_of(index)
        content = json.dumps([dataset.labels[index][:3], numbers.tolist()]).encode() + frames.tobytes()
        return hashlib.sha256(content).digest() if len(frames) else b""

    with closing(in_order(digest, range(count), default_workers())) as digests:
        for _, part in zip(track(range(count), "Checking the data"), digests, strict=True):
            whole.update(part)
    if dataset.partition and dataset.split_given:
        whole.update(json.dumps(dataset.partition.to_json() | {"origin": ""}).encode())
    return DataDigest(hashlib.sha256(labels.encode()).hexdigest(), whole.hexdigest())


def claim(out: Path, variant: Variant, data: DataDigest) -> None:
    """Refuse a variant whose folder holds runs of other settings or data: their scores would be stale."""
    folder, config = out / variant.name, replace(variant.config, seed=0)
    if config.split.partition:  # what counts is its content
        content = hashlib.sha256(Path(config.split.partition).read_bytes()).hexdigest()[:16]
        config = replace(config, split=replace(config.split, partition=f"/{content}"))
    if any(path.is_dir() for path in folder.glob("seed-*")):
        _check_same(folder, config, data)
    record = {
        "format_version": FORMAT_VERSION,
        "data": data.sample,
        "frames": data.whole,
        "config": dump_config(config),
    }
    write_output(folder / _RECORD, ABLATION_RECORD, json.dumps(record, indent=1).encode())


def _check_same(folder: Path, config: Config, data: DataDigest) -> None:
    advice = "remove that folder, or choose another --out"
    try:
        saved = json.loads((folder / _RECORD).read_bytes())
        if saved["format_version"] != FORMAT_VERSION:
            raise InputError(f"{folder} has format {saved['format_version']!r}: upgrade")
        before = parse_config(saved["config"], folder / _RECORD)
        same_data = saved["frames"] == data.whole if "frames" in saved else saved["data"] == data.sample
    except (FileNotFoundError, json.JSONDecodeError, KeyError, TypeError):
        raise InputError(f"{folder} has no readable {_RECORD}; {advice}") from None
    if not same_data:
        raise InputError(f"{folder} was trained on other data; {advice}")
    for (name, was), now in zip(flatten_config(before).items(), flatten_config(config).values(), strict=True):
        if was != now:
            raise InputError(f"{folder} was trained with {name} {was}, not {now}; {advice}")


def run_cells(
    cells: list[Cell], commands: Callable[[Cell, int], list[list[str]]], main: Main, jobs: int
) -> list[Cell]:
    """Gives those that failed. `commands` has a cell's arguments for `main`, in slot 0 to `jobs` - 1."""
    context, threads = multiprocessing.get_context("spawn"), max(1, torch.get_num_threads() // jobs)
    waiting, failed = list(cells), []
    running: dict[int, tuple[Cell, Any, float]] = {}
    with stop_requests() as stop_requested:
        try:
            while (waiting or running) and not stop_requested():
                for slot in [slot for slot in range(jobs) if slot not in running][: len(waiting)]:
                    cell = waiting.pop(0)
                    arguments = (main, commands(cell, slot), str(cell.log), threads)
                    (process := context.Process(target=_work, args=arguments)).start()
                    running[slot] = cell, process, time.perf_counter()
                    console.print(f"Started {cell.name}; its output goes to {cell.log}")
                wait([process.sentinel for _, process, _ in running.values()], timeout=0.5)
                for slot, (cell, process, started) in list(running.items()):
                    if process.exitcode is not None and not stop_requested():
                        del running[slot]
                        if process.exitcode:
                            failed.append(cell)
                        console.print(_outcome(cell, process.exitcode, time.perf_counter() - started))
        finally:
            for _, process, _ in running.values():
                process.terminate()  # training saves its step first
            for _, process, _ in running.values():
                process.join()
        if stop := stop_requested():
            raise Stopped(f"{signal.Signals(stop).name}: run the same command again to continue", stop)
    return failed


def _outcome(cell: Cell, status: int, seconds: float) -> str:
    if status == 0:
        return f"Finished {cell.name} in {duration(seconds)}"
    if status < 0 or not cell.log.exists():
        return f"Failed: {cell.name}, with status {status}"
    return f"Failed: {cell.name}: {cell.log.read_text(errors='replace').strip().rpartition(chr(10))[2]}"


def _work(main: Main, commands: list[list[str]], log: str, threads: int) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    torch.set_num_threads(threads)
    for arguments in commands:
        if status := main(arguments):
            sys.exit(status)


def _rank1(cell: Cell) -> dict[str, float | None]:
    try:
        result = read_results(cell.scores)
        rank1 = result.get("proxy", result)["rank1"]  # GREW has only its offline proxy
    except (InputError, KeyError):
        raise InputError(f"{cell.scores} is damaged; remove it, and that run is scored again") from None
    return rank1 if isinstance(rank1, dict) else {"proxy rank-1" if "proxy" in result else "rank-1": rank1}


def summarise(cells: list[Cell]) -> Report:
    """Of the cells that are done. The spread is the sample standard deviation, which one seed lacks."""
    variants: dict[str, dict[str, dict[int, float]]] = {cell.variant.name: {} for cell in cells}
    for cell in cells:
        for kind, score in _rank1(cell).items() if cell.is_done else ():
            if score is not None:
                variants[cell.variant.name].setdefault(kind, {})[cell.seed] = score
    results = {
        name: {kind: _statistics(scores) for kind, scores in kinds.items()}
        for name, kinds in variants.items()
    }
    columns = list(dict.fromkeys(kind for kinds in results.values() for kind in kinds))
    table = [["Variant", "Seeds", *(f"  {kind}" for kind in columns)]]
    for name, kinds in results.items():
        seeds = max((len(scores["seeds"]) for scores in kinds.values()), default=0)
        table.append([name, str(seeds), *(f"  {_mean_and_spread(kinds.get(kind))}" for kind in columns)])
    rows = [
        {"variant": name, "probe": kind, **scores, "seeds": len(scores["seeds"])}
        for name, kinds in results.items()
        for kind, scores in kinds.items()
    ]
    text = f"Rank-1 (%): mean ± standard deviation over the seeds\n{format_columns(table)}"
    return Report(text, {"rank1": results}, rows, None)


def _statistics(scores: dict[int, float]) -> dict[str, Any]:
    values = list(scores.values())
    return {"mean": fmean(values), "deviation": stdev(values) if len(values) > 1 else None, "seeds": scores}


def _mean_and_spread(scores: dict[str, Any] | None) -> str:
    if scores is None:
        return "-"
    spread = "" if scores["deviation"] is None else f" ± {format_score(scores['deviation'])}"
    return format_score(scores["mean"]) + spread
