"""Each Triton kernel on its own: its bytes, MACs and time."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from bench import operations
from bench.cases import Case, build_work
from bench.measure import check_fused
from bench.timing import seconds_per_call
from bench.work import Setup
from gait_kernels.clips import STEP_TILE
from gait_kernels.launch import Launch, observe


@dataclass(frozen=True)
class KernelRow:
    work: str
    kernel: str
    family: str
    bytes: int
    macs: int
    ms: float  # NaN where it was only counted


def kernel_cases(setup: Setup) -> Iterator[Case]:
    """Between them they launch every kernel, at each distinct layer of the backbone."""
    shapes = setup.operations.model.map_shapes
    distinct = {(shape, shape[1:] != shapes[n + 1][1:]): n for n, shape in enumerate(shapes[:-1])}
    for (shape, pool), layer in distinct.items():
        title = "x".join(map(str, shape)) + ", pool" * pool
        yield Case(title, partial(operations.norm_activation, layer=layer, conv=True))
    yield Case("x".join(map(str, shapes[-1])) + ", bands", operations.horizontal_pool)
    yield Case("both streams", operations.two_streams)
    yield Case("position add", operations.position_add)
    yield Case("decomposition", operations.decomposition)
    yield Case("cross-attention", operations.cross_attention)
    long = max(3 * setup.steps, STEP_TILE + 1)
    yield Case(f"cross-attention, T = {long}", partial(operations.cross_attention, steps=long))


def launch_bytes(launch: Launch) -> int:
    """Each kernel reads or writes each of its tensors once."""
    return sum(tensor.nbytes for tensor in tree_leaves(launch.arguments) if isinstance(tensor, Tensor))


def watch(
    case: Case, run: Callable[[], Any], clock: Callable[[Launch], float]
) -> tuple[list[KernelRow], Any]:
    """A row for each distinct launch of `run`, and what that returns. `clock` starts it, if anything does."""
    rows: dict[tuple[str, int], KernelRow] = {}

    def observer(launch: Launch) -> None:
        size = launch_bytes(launch)
        rows[launch.kernel, size] = KernelRow(
            case.title, launch.kernel, launch.family, size, launch.macs, clock(launch)
        )

    with observe(observer):
        result = run()
    return list(rows.values()), result


def replay_ms(device: torch.device, launch: Launch) -> float:
    first = seconds_per_call(launch.start, device, at_least=0)  # this one compiles
    if math.isnan(first):
        return first
    return 1000 * statistics.median(seconds_per_call(launch.start, device, at_least=0.003) for _ in range(3))


def time_kernels(case: Case, setup: Setup) -> list[dict[str, Any]]:
    check_fused(case, setup)
    rows, _ = watch(case, build_work(case, setup, "fused").run, partial(replay_ms, setup.device))
    return list(map(asdict, rows))
