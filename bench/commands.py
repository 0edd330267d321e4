"""`gaitformer train`, `eval` and `embed` with their default settings, from a store to the result.

Each command's steady rate stands beside the rate of its network alone, on a batch that is already on the
device. Where the first is far below the second, loading starves the device.
"""

import io
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bench.networks import LEARNING_RATE
from bench.plan import Plan
from bench.timing import seconds_per_call
from gaitformer.devices import DTYPES, full_precision, repeatable
from gaitformer.errors import GaitFormerError
from gaitformer.models.embedder import Embedder
from gaitformer.training.agreement import ERROR_FLOORS, compare
from gaitformer.training.step import Stepper

_CONDITIONS = [
    f"{kind}-{n:02d}" for kind, count in (("nm", 6), ("bg", 2), ("cl", 2)) for n in range(1, count + 1)
]
_VIEWS = [f"{angle:03d}" for angle in range(0, 181, 18)]
_LENGTH = 82  # CASIA-B's mean
_WARM_UP_BATCHES = 3  # they compile kernels, check them, and fill caches
Row = dict[str, Any]


class Timing(NamedTuple):
    seconds: float
    clips_per_second: float
    network_clips_per_second: float
    first_result: Tensor  # the first step's loss, or the first batch's embeddings
    dtype: torch.dtype


def gaitformer(*arguments: object) -> None:
    """Run a command here, without its output."""
    from gaitformer.cli.main import main

    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        status = main(list(map(str, arguments)))
    sys.stderr.write(errors.getvalue())
    if status:
        raise GaitFormerError(errors.getvalue().strip().rpartition("\n")[2])


def write_store(plan: Plan) -> Path:
    """Synthetic walkers in CASIA-B's layout: 8 training subjects, and on a GPU all 50 test subjects."""
    from gaitformer.data.walkers import draw_person, render_walk

    tree, store, tiny = plan.scratch / "walkers", plan.scratch / "store", plan.size == "tiny"
    if store.exists():
        return store
    walks = list(product(_CONDITIONS[::2], _VIEWS[:2]) if tiny else product(_CONDITIONS, _VIEWS))
    tested = 2 if tiny else 50 if plan.setup.device.type == "cuda" else 4
    for subject in (*range(1, 9), *range(75, 75 + tested)):
        rng = np.random.default_rng(subject)
        frames = render_walk(draw_person(rng), "nm-01", "090", _LENGTH + len(walks), rng)
        for first, (condition, view) in enumerate(walks):
            (folder := tree / f"{subject:03d}" / condition / view).mkdir(parents=True, exist_ok=True)
            (folder / f"{view}.pkl").write_bytes(pickle.dumps(frames[first : first + _LENGTH]))
    gaitformer("prepare", tree, store)
    return store


def training_options(plan: Plan) -> list[str]:
    """The paper's size would take hours on a CPU."""
    if plan.size == "tiny":
        return ["--config=casiab-small", "--model.stages=[[4],[8]]", "--batch.frames=2", "--test_frames=2"]
    return ["--config=casiab" if plan.setup.device.type == "cuda" else "--config=casiab-small"]


def time_command(arguments: Sequence[object], device: torch.device) -> Timing:
    """Run a command, and note each call of its network."""
    training = arguments[0] == "train"
    owner, method = (Stepper, "gradients") if training else (Embedder, "__call__")
    original, times, clips, first = getattr(owner, method), list[float](), list[int](), list[Any]()

    def noted(network: Any, *batch: Any) -> Any:
        times.append(time.perf_counter())
        clips.append(len(tree_leaves(batch)[0]))
        result = original(network, *batch)
        if not first:
            first.extend([network, batch, (result["loss"] if training else result).detach().float().cpu()])
        return result

    start = time.perf_counter()
    with patch.object(owner, method, noted):
        gaitformer(*arguments, "--device", device)
    seconds = time.perf_counter() - start
    network, batch, result = first

    def alone() -> None:
        original(network, *batch)
        if training:
            network.update(LEARNING_RATE)

    flags = (
        repeatable(network.config.deterministic, device, network.model.fused)
        if training
        else full_precision()
    )
    with flags:
        network_seconds = min(seconds_per_call(alone, device, 0.2 * (n > 0)) for n in range(3))
    steady = sum(clips[_WARM_UP_BATCHES:-1]) / (times[-1] - times[_WARM_UP_BATCHES])
    return Timing(seconds, steady, clips[0] / network_seconds, result, network.dtype)


def _arguments(plan: Plan, command: str, options: list[str]) -> list[object]:
    store = write_store(plan)
    if command == "train":
        steps = 6 if plan.size == "tiny" else 100 if plan.setup.device.type == "cuda" else 40
        out = plan.scratch / "".join(["run", *options])
        return [command, *training_options(plan), "--data", store, "--out", out, "--steps", steps, *options]
    if not (weights := sorted(plan.scratch.glob("run*/model.safetensors"))):
        raise GaitFormerError("no `train` has left a run for it")
    data = ["--data", store] if command == "eval" else [store, "--out", plan.scratch / "out.npz"]
    return [command, weights[0].parent, *data, *options]


def _measure(plan: Plan, command: str, options: list[str]) -> list[Row]:
    """The command without options comes first, and is the reference for the others."""
    from gaitformer.inference.embedding import MAX_ERRORS

    timing = time_command(_arguments(plan, command, options), plan.setup.device)
    precision = next(name for name, dtype in DTYPES.items() if dtype == timing.dtype)
    got, saved = {"its first result": timing.first_result}, plan.scratch / f"{command}.pt"
    if not options:
        torch.save(got, saved)
    expected = torch.load(saved)
    limit = ERROR_FLOORS[timing.dtype] if command == "train" else MAX_ERRORS[precision]
    compare(got, expected, expected, limit)
    figures = {name: getattr(timing, name) for name in Timing._fields[:3]}
    return [{"command": " ".join([command, *options]), "precision": precision, **figures}]


def jobs(plan: Plan) -> dict[str, Callable[[], Any]]:
    half = "--precision=fp16" if plan.setup.dtype == torch.float16 else "--precision=bf16"
    variants = [[], ["--fused"], ["--fused", half]]
    return {
        " ".join([command, *options]): partial(_measure, plan, command, options)
        for command in ("train", "eval", "embed")
        for options in variants[: 2 if command == "train" else 3]
    }
