"""An ablation's folder.

VARIANT/variant.json   the format's version, and the settings and data that all its seeds share
VARIANT/seed-N/        a run; its eval.json is written last, and marks it as done
VARIANT/seed-N.log     what training and evaluation printed
results.json, .csv     the summary
"""

import hashlib
import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gaitformer.ablation.grid import Variant
from gaitformer.config.files import dump_config, flatten_config, parse_config
from gaitformer.config.schema import Config
from gaitformer.console import track
from gaitformer.data.datasets import Dataset
from gaitformer.data.source import default_workers, in_order
from gaitformer.errors import InputError
from gaitformer.evaluation.report import read_results
from gaitformer.outputs import ABLATION_RECORD, write_output
from gaitformer.training.checkpoint import summarise_data

FORMAT_VERSION = 1
_RECORD = "variant.json"
_SAMPLED = 16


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
