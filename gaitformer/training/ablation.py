"""Trains and scores the variants of a config over several seeds. The output folder holds:

VARIANT/variant.json   the format's version, and the settings and data that all its seeds share
VARIANT/seed-N/        a run; its eval.json is written last, and marks it as done
VARIANT/seed-N.log     what training and evaluation printed
results.json, .csv     each variant's mean and standard deviation
"""

import hashlib
import json
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import torch

from gaitformer import __version__, registry
from gaitformer.config.files import dump_config, parse_config
from gaitformer.config.schema import Config
from gaitformer.config.settings import differences
from gaitformer.data.description import dataset_named
from gaitformer.data.labels import Naming
from gaitformer.data.partitions import listed_people
from gaitformer.data.source import Data, open_dataset
from gaitformer.errors import GaitFormerError, InputError, Stopped, check_format
from gaitformer.evaluation.report import Report, format_columns, format_score, read_results
from gaitformer.inference.evaluate import evaluate
from gaitformer.masks.pipeline import Method
from gaitformer.runtime.console import console, duration, exit_status, track
from gaitformer.runtime.cores import in_order
from gaitformer.runtime.devices import pick_device
from gaitformer.runtime.outputs import (
    ABLATION_CSV,
    ABLATION_JSON,
    ABLATION_RECORD,
    PathLike,
    check_outputs,
    lock_folder,
    write_output,
)
from gaitformer.training.ablation_grids import Variant, read_grid
from gaitformer.training.api import overrides_of, train
from gaitformer.training.checkpoint import summarise_data
from gaitformer.training.signals import stop_requests

FORMAT_VERSION = 1
_RECORD = "variant.json"
_SAMPLED = 16
_ADVICE = "remove that folder, or choose another --out"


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

    def rank1(self) -> dict[str, float | None] | None:
        """The run's rank-1 for each probe set, or None if it has yet to be scored."""
        if not self.scores.exists():
            return None
        try:
            results = read_results(self.scores)
            rank1, protocol = results.get("proxy", results)["rank1"], results["protocol"]
        except (InputError, KeyError):
            raise InputError(f"{self.scores} is damaged; remove it, and that run is scored again") from None
        if "training_subjects" not in results and not dataset_named(protocol).published:
            return None  # release 0.3.0 left the probe's own view in the gallery
        name = "proxy rank-1" if "proxy" in results else "rank-1"
        return rank1 if isinstance(rank1, dict) else {name: rank1}


def ablate(
    grid: PathLike,
    config: PathLike | Config,
    *,
    data: PathLike,
    out: PathLike,
    seeds: Iterable[int] = (0, 1),
    jobs: int = 1,
    partition: PathLike | None = None,
    subject_level: int | None = None,
    axes: str = "",
    fused: bool = False,
    device: str = "auto",
    **settings: Any,
) -> Report:
    """Train and score each variant of a grid with each seed. This is `gaitformer ablate`.

    Finished runs are kept, so calling it again continues, or adds seeds and variants. Each run has a process
    of its own: in a script, call this under `if __name__ == "__main__":`.

    Args:
        grid: A built-in grid, such as "components", or a YAML file of lines like `small: {model.blocks: 2}`.
        config: The preset, YAML file or `Config` that the variants change.
        out: The folder for the runs and the results.
        seeds: Each variant is trained once with each of these.
        jobs: How many runs go on at a time. They share the cores, or take the GPUs in turn.
        data, partition, subject_level, axes, fused, device: As in `train`.
        **settings: Overrides of the config. A variant's own settings override these.

    Returns:
        The results. `rank1[variant][probe set]` has the `mean`, the `deviation` and each seed's score.

    Example:
        results = gaitformer.ablate("components", "casiab-small", data=store, out="runs/ablation", steps=2000)
        print(results.rank1["full"]["NM"]["mean"])
    """
    common = overrides_of(settings, partition)
    out, seeds = Path(out), list(seeds)
    variants = read_grid(str(grid), config, common)
    if len(set(seeds)) < len(seeds):
        raise InputError("--seeds names a seed twice")
    check_outputs({ABLATION_JSON: out / "results.json", ABLATION_CSV: out / "results.csv"})
    where = str(pick_device(str(device)))
    devices = [f"cuda:{n}" for n in range(torch.cuda.device_count())] if where == "cuda" else [where]
    split = variants[0].config.split
    naming = Naming(split.dataset, subject_level, people=listed_people(split.partition))
    with open_dataset(data, naming, Method(axes=axes)) as opened:
        digest = data_digest(opened, _recorded_digests(out))

    out.mkdir(parents=True, exist_ok=True)
    with lock_folder(out):
        for variant in variants:
            claim(out, variant, digest)
        # Seed by seed, so that an ablation that is stopped early still compares all its variants.
        cells = [Cell(x, seed, out / x.name / f"seed-{seed}") for seed in seeds for x in variants]
        left = [cell for cell in cells if cell.rank1() is None]
        console.print(f"{len(cells) - len(left)} of {len(cells)} runs are done.")
        work = partial(
            _train_and_score, devices=devices, data=data, subject_level=subject_level, axes=axes, fused=fused
        )
        failed = run_cells(left, work, max(1, min(jobs, len(left))))
        base = "given in Python" if isinstance(config, Config) else str(config)
        if (report := summarise(cells).with_method({"config": base})).rows:
            report.write_json(out / "results.json", ABLATION_JSON)
            report.write_csv(out / "results.csv", ABLATION_CSV)
    if failed:
        console.print(f"\n{report}")
        raise GaitFormerError(f"{len(failed)} of {len(cells)} runs failed; see {failed[0].log} for the first")
    return report


def _train_and_score(cell: Cell, slot: int, devices: list[str], **options: Any) -> None:
    config, device = replace(cell.variant.config, seed=cell.seed), devices[slot % len(devices)]
    train(config, out=cell.run, resume=True, device=device, **options)
    options["partition"] = config.split.partition or None  # it may be all that says who the people are
    results = evaluate(cell.run, dataset=config.split.dataset, json=cell.scores, device=device, **options)
    console.print(str(results))


class DataDigest(NamedTuple):
    sample: str  # of every label, and of a few sequences' frames: all that release 0.3.0 recorded
    whole: str  # of every label and frame, and of the split
    files: str  # of the files' sizes and time stamps, which say whether `whole` still holds


def _recorded_digests(out: Path) -> dict[str, str]:
    """The `whole` digest for each `files` digest that an ablation's folder has seen."""
    known = {}
    for path in out.glob(f"*/{_RECORD}"):
        with suppress(ValueError, KeyError, TypeError, OSError):  # `claim` reports a damaged record
            record = json.loads(path.read_bytes())
            known[record["files"]] = record["frames"]
    return known


def data_digest(data: Data, known: dict[str, str]) -> DataDigest:
    """Fingerprint all the data, in one pass and in little memory. A source and its store agree.

    The frames are not read again if `known` has a digest for the same files.
    """
    count, whole = len(data.labels), hashlib.sha256()
    sample = summarise_data(data.read(list(range(0, count, -(-count // _SAMPLED)))), data.partition)
    labels = json.dumps([sample.digest, [x[:3] for x in data.labels]])
    sampled = hashlib.sha256(labels.encode()).hexdigest()
    files = hashlib.sha256(json.dumps([__version__, sampled, data.stamps()]).encode()).hexdigest()
    if files in known:
        return DataDigest(sampled, known[files], files)

    def digest(index: int) -> bytes:
        frames, numbers = data.frames_of(index)
        content = json.dumps([data.labels[index][:3], numbers.tolist()]).encode() + frames.tobytes()
        return hashlib.sha256(content).digest() if len(frames) else b""

    with closing(in_order(digest, range(count))) as digests:
        for _, part in zip(track(range(count), "Checking the data"), digests, strict=True):
            whole.update(part)
    if data.partition and data.split_given:
        whole.update(json.dumps(data.partition.to_json() | {"origin": ""}).encode())
    return DataDigest(sampled, whole.hexdigest(), files)


def claim(out: Path, variant: Variant, data: DataDigest) -> None:
    """Record the variant's settings and data. Refuse a folder that holds runs made with others."""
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
        "files": data.files,
        "config": dump_config(config),
    }
    write_output(folder / _RECORD, ABLATION_RECORD, json.dumps(record, indent=1).encode())


def _read_record(folder: Path) -> tuple[Config, str]:
    """A variant's settings, and the fullest digest of its data that it has."""
    try:
        saved = json.loads((folder / _RECORD).read_bytes())
        check_format(folder, saved["format_version"], FORMAT_VERSION)
        return parse_config(saved["config"], folder / _RECORD), saved.get("frames") or saved["data"]
    except (FileNotFoundError, json.JSONDecodeError, KeyError, TypeError):
        raise InputError(f"{folder} has no readable {_RECORD}; {_ADVICE}") from None


def _check_same(folder: Path, config: Config, data: DataDigest) -> None:
    before, digest = _read_record(folder)
    if digest not in data:
        raise InputError(f"{folder} was trained on other data; {_ADVICE}")
    for name, (was, now) in differences(before, config).items():
        raise InputError(f"{folder} was trained with {name} {was}, not {now}; {_ADVICE}")


def run_cells(cells: list[Cell], work: Callable[[Cell, int], None], jobs: int) -> list[Cell]:
    """Call `work(cell, slot)` for each cell in a process of its own, and return the cells that failed.

    `jobs` processes run at a time, in the slots 0 to `jobs` - 1. One that fails does not stop the others.
    """
    context, threads = multiprocessing.get_context("spawn"), max(1, torch.get_num_threads() // jobs)
    waiting, failed = list(cells), []
    running: dict[int, tuple[Cell, Any, float]] = {}
    with stop_requests() as stop_requested:
        try:
            while (waiting or running) and not stop_requested():
                for slot in [slot for slot in range(jobs) if slot not in running][: len(waiting)]:
                    cell = waiting.pop(0)
                    arguments = (partial(work, cell, slot), cell.log, threads, registry.plugins)
                    (process := context.Process(target=_run_child, args=arguments)).start()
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


def _run_child(work: Callable[[], None], log: Path, threads: int, plugins: list[str]) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    torch.set_num_threads(threads)
    for plugin in plugins:
        registry.load_plugin(plugin)
    sys.exit(exit_status(work))


def summarise(cells: list[Cell]) -> Report:
    """Tabulate the finished runs: each variant's mean rank-1 and sample standard deviation over its seeds."""
    results: dict[str, dict[str, dict[str, Any]]] = {cell.variant.name: {} for cell in cells}
    for cell in cells:
        for kind, score in (cell.rank1() or {}).items():
            if score is not None:
                kinds = results[cell.variant.name]
                kinds[kind] = _statistics(kinds.get(kind, {}).get("seeds", {}) | {cell.seed: score})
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
    return Report(text, {"rank1": results}, rows)


def _statistics(scores: dict[int, float]) -> dict[str, Any]:
    values = list(scores.values())
    return {"mean": fmean(values), "deviation": stdev(values) if len(values) > 1 else None, "seeds": scores}


def _mean_and_spread(scores: dict[str, Any] | None) -> str:
    if scores is None:
        return "-"
    spread = "" if scores["deviation"] is None else f" ± {format_score(scores['deviation'])}"
    return format_score(scores["mean"]) + spread
