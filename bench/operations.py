"""The single operations, forward + backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import gait_kernels
from bench.work import Contender, Setup, Work, as_contender, forward_backward, is_fused
from gait_kernels.decomposition.reference import decompose
from gait_kernels.horizontal_pool.reference import pool_bands
from gait_kernels.maps import to_maps
from gait_kernels.norm_activation.reference import norm_activate
from gait_kernels.position_add.reference import add_position
from gait_kernels.two_streams.reference import open_streams
from gaitformer.training.agreement import off_the_grid, tied_maps


def _choose(
    contender: Contender, reference: Callable[..., Any], fused: Callable[..., Any]
) -> Callable[..., Any]:
    return as_contender(contender, fused if is_fused(contender) else reference)


def _table(setup: Setup) -> Tensor:
    return setup.random(setup.operations.model.period, setup.operations.model.channels).requires_grad_()


def position_add(setup: Setup, contender: Contender) -> Work:
    frames, table = setup.features(), _table(setup)
    function = _choose(contender, add_position, gait_kernels.add_position)
    forward = partial(function, frames, table, setup.frame_numbers(setup.clips))
    return forward_backward(forward, {"frames": [frames], "table": [table]}, [setup.random(*frames.shape)])


def decomposition(setup: Setup, contender: Contender) -> Work:
    frames = setup.features()
    function = _choose(contender, decompose, gait_kernels.decompose)
    forward = partial(function, frames, setup.frame_numbers(setup.clips), setup.operations.model.period)
    return forward_backward(forward, {"frames": [frames]}, [setup.random(*frames.shape) for _ in range(2)])


def _sdpa(frames: Tensor, queries: Tensor, _: None = None) -> Tensor:
    return F.scaled_dot_product_attention(queries, frames, frames, scale=1.0)


def cross_attention(setup: Setup, contender: Contender, steps: int | None = None) -> Work:
    frames = setup.features(steps)
    queries = (setup.features(setup.operations.model.heads).detach() / 16).requires_grad_()
    forward = partial(_choose(contender, _sdpa, gait_kernels.cross_attend), frames, queries)
    return forward_backward(
        forward, {"frames": [frames], "queries": [queries]}, [setup.random(*queries.shape)]
    )


def two_streams(setup: Setup, contender: Contender) -> Work:
    """All that TPA does to the frames: the position add, the split, and every block's two attentions."""
    model, frames, table = setup.operations.model, setup.features(), _table(setup)
    numbers = setup.frame_numbers(setup.clips)
    shape = (2, model.heads, setup.clips, model.parts, 1, model.channels)
    queries = [(setup.random(*shape) / 16).requires_grad_() for _ in range(model.blocks)]

    def reference() -> tuple[Tensor, ...]:
        streams = open_streams(frames, table, numbers, None, 1, (add_position, decompose, _sdpa))
        return streams.trend, *[streams.attend(u) for u in queries]

    def fused() -> tuple[Tensor, ...]:
        sizes = {"heads": model.heads, "tokens": 1, "blocks": model.blocks}
        streams = gait_kernels.open_streams(frames, table, numbers, None, **sizes)
        return streams.trend, *[streams.attend(u) for u in queries]

    grads = [setup.random(*shape[2:]), *(setup.random(*shape) for _ in queries)]
    leaves = {"frames": [frames], "table": [table], "queries": queries}
    return forward_backward(_choose(contender, reference, fused), leaves, grads)


def _maps_and_norm(setup: Setup, shape: tuple[int, int, int]) -> tuple[Tensor, Any]:
    maps = tied_maps(setup.model_clips * setup.steps, *shape, setup.device)
    norm = setup.place(off_the_grid(maps))
    return maps.to(setup.dtype).requires_grad_(), norm


def norm_activation(setup: Setup, contender: Contender, layer: int | None = None, conv: bool = False) -> Work:
    """At one of the backbone's layers: by default the first that a pool follows."""
    stages, shapes = setup.operations.model.stages, setup.operations.model.map_shapes
    layer = len(stages[0]) - 1 if layer is None else layer
    (channels, *_), following = shapes[layer], shapes[layer + 1]
    maps, norm = _maps_and_norm(setup, shapes[layer])
    weight = setup.random(following[0], channels, 3, 3) / 16 if conv else None
    function = _choose(contender, norm_activate, gait_kernels.norm_activate)
    forward = partial(function, maps, norm, following[1:] != maps.shape[2:], weight)
    grad = to_maps(setup.random(len(maps), *following[1:], following[0] if conv else channels))
    return forward_backward(forward, {"maps": [maps], "norm": [norm.weight, norm.bias]}, [grad])


def horizontal_pool(setup: Setup, contender: Contender) -> Work:
    model = setup.operations.model
    maps, norm = _maps_and_norm(setup, model.map_shapes[-1])
    forward = partial(
        _choose(contender, pool_bands, gait_kernels.pool_bands), maps, setup.steps, model.bands, norm
    )
    grad = setup.random(setup.model_clips, model.parts, setup.steps, model.channels)
    return forward_backward(forward, {"maps": [maps], "norm": [norm.weight, norm.bias]}, [grad])
