"""OpenGait's `data_cfg` and `evaluator_cfg`: the data set, its split, and how embeddings are scored."""

import re
from pathlib import Path
from typing import NamedTuple

from gaitformer import registry
from gaitformer.opengait.configs.keys import Keys
from gaitformer.opengait.configs.models import Settings
from gaitformer.opengait.configs.recipe import BOOKKEEPING, transform_settings


class Benchmark(NamedTuple):
    name: str  # ours
    evaluators: tuple[str, ...]  # the values of `eval_func` that our protocol for it stands for
    silhouettes: int  # their file's place among a sequence's sorted files


def _benchmarks() -> list[Benchmark]:
    described = {name: registry.lookup("dataset", name) for name in registry.names("dataset")}
    return [Benchmark(name, x.opengait_evaluators, x.opengait_file) for name, x in described.items()]


def _benchmark(name: str) -> Benchmark | None:
    """Return our data set for OpenGait's name of it, ignoring case and dashes."""

    def letters(text: str) -> str:
        return re.sub("[-_]", "", text.upper().removesuffix("_INCLUDE_005"))

    return next((x for x in _benchmarks() if x.evaluators and letters(x.name) == letters(name)), None)


class Data(NamedTuple):
    """What a file says of its data. Data sets have our names, and "auto" is any that we do not know."""

    named: str  # by `dataset_name`, which in OpenGait is little more than a label
    dataset: str  # the one that the partition file splits
    partition: Path | None  # where that file is, or else as it is written
    is_official: bool  # whether that file has the name of the one that OpenGait ships for the data set


def read_data(data: Keys, evaluator: Keys, path: Path) -> Data:
    data.ignore("dataset_root num_workers cache remove_no_gallery")
    named = _benchmark(name := data.text("dataset_name", "CASIA-B"))
    tested = _benchmark(data.text("test_dataset_name", name))
    written = data.text("dataset_partition", "./datasets/CASIA-B/CASIA-B.json" if name == "CASIA-B" else "")
    partition = _find(Path(written.replace("\\", "/")), path) if written else None
    official = _benchmark(partition.stem) if partition else named
    split = official or tested or named
    _check_file_in_use(data, split.silhouettes if split else 0)
    data.refuse_unread()

    if "eval_func" in evaluator:
        known = [tested] if tested else _benchmarks()
        supported = dict.fromkeys(function for x in known for function in x.evaluators)
        evaluator.one_of("eval_func", *supported, why="each data set is scored by its own protocol")
    first, second = (x.name if x else "auto" for x in (named, split))
    return Data(first, second, partition, official is not None)


def _find(written: Path, config: Path) -> Path:
    """Find a file whose path is relative to OpenGait's top folder: the current one, or one above `config`."""
    places = (folder / written for folder in [Path.cwd(), *config.resolve().parents])
    return next(filter(Path.is_file, places), written)


def _check_file_in_use(data: Keys, place: int) -> None:
    chosen = data.value("data_in_use", [place])
    if (
        isinstance(chosen, str) and "sil" in chosen.lower()
    ):  # a name picks the file whose own name contains it
        return
    if isinstance(chosen, list) and all(isinstance(x, bool) for x in chosen):
        chosen = [index for index, used in enumerate(chosen) if used]
    if chosen != [place]:
        data.refuse("data_in_use", f"only the aligned silhouettes can be used, which are file {place} from 0")


def evaluator_settings(evaluator: Keys) -> Settings:
    evaluator.ignore(f"{BOOKKEEPING} restore_hint enable_float16 eval_func")
    evaluator.fixed(cross_view_gallery=False)
    transform_settings(evaluator, training=False)
    sampler = evaluator.section("sampler")
    sampler.ignore("batch_size batch_shuffle frames_num_fixed frames_num_min frames_num_max frames_skip_num")
    sampler.fixed(type="InferenceSampler")
    # With all frames, OpenGait keeps their order either way.
    sampler.one_of("sample_type", "all_ordered", "all_unordered", default="all_ordered")
    settings = {
        "test_frames": 0,
        "test_limit": max(0, sampler.whole("frames_all_limit", -1, least=-1)),
        "model.metric": {"euc": "euclidean", "cos": "cosine"}[
            evaluator.one_of("metric", "euc", "cos", default="euc")
        ],
    }
    evaluator.refuse_unread()
    return settings
