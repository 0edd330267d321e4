"""Where each tensor of an OpenGait checkpoint belongs in our model, for each of the five models."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from gaitformer.models.model import GaitModel

_FRAMES = "forward_block"  # OpenGait keeps the layers that see one frame at a time under this name


class Place(NamedTuple):
    """One tensor of the checkpoint."""

    name: str
    view: Tensor  # of our tensor, with its elements in OpenGait's order
    shape: tuple[int, ...]  # in the checkpoint


Places = Iterator[Place]


def places_in(model: GaitModel) -> dict[str, Place]:
    """Map each tensor's name in the checkpoint to a view of our model. The views cover its state dict."""
    return {place.name: place for place in _MODELS[model.config.architecture](model)}


def _place(name: str, view: Tensor, shape: tuple[int, ...] | None = None) -> Place:
    return Place(name, view.detach(), tuple(view.shape) if shape is None else shape)


def _layer(name: str, layer: nn.Module) -> Places:
    return (_place(f"{name}.{key}", tensor) for key, tensor in layer.state_dict().items())


def _plain_stage(name: str, stage: Any, first: int = 0) -> Places:
    """Name a stage's convolutions. Each is followed by an activation, so they have every second number."""
    for index, conv in enumerate(stage.convs):
        yield from _layer(f"{name}.{first + 2 * index}.conv", conv)


def _gaitset(model: Any) -> Places:
    for number, stage in enumerate(model.backbone.stages, start=1):
        yield from _plain_stage(f"set_block{number}.{_FRAMES}", stage)
    for number, stage in enumerate(list(model.set_stages)[:-1], start=2):
        yield from _plain_stage(f"gl_block{number}", stage)
    yield _place("Head.fc_bin", model.head.projection)


def _gaitpart(model: Any) -> Places:
    first = 0
    for stage in model.backbone.stages:
        yield from _plain_stage(f"Backbone.{_FRAMES}.feature", stage, first)
        first += 2 * len(stage.convs) + 1  # and the pool
    for name, branch in {"conv1d3x1": model.temporal.short, "conv1d3x3": model.temporal.long}.items():
        for number, conv in {0: branch.squeeze, 2: branch.expand}.items():
            for part, weight in enumerate(conv.weight.chunk(model.parts)):  # one grouped convolution here
                yield _place(f"TFA.pooling_func.{name}.{part}.{number}.conv.weight", weight)
    yield _place("Head.fc_bin", model.head.projection)


def _gaitgl(model: Any) -> Places:
    backbone, head = model.backbone, model.head
    for index, conv in enumerate(backbone.stem):
        yield from _layer(f"conv3d.{2 * index}.conv3d", conv)
    yield from _layer("LTA.0.conv3d", backbone.merge)
    levels = [".0", ".1"] if len(backbone.stem) > 1 else [""]
    names = [f"GLConv{name}{level}" for name in ("A0", "A1", "B2") for level in levels]
    for name, layer in zip(names, (x for stage in backbone.stages for x in stage), strict=True):
        yield from _layer(f"{name}.global_conv3d.conv3d", layer.whole)
        yield from _layer(f"{name}.local_conv3d.conv3d", layer.local)
    yield _place("HPP.p", model.pool.exponent)
    yield _place("Head0.fc_bin", head.projection)
    if "head" in model.config.replaced:
        yield from _neck(head)
    else:
        yield from _layer("Bn", head.norm)
        yield _place("Head1.fc_bin", head.classifier.mT)


def _neck(head: Any) -> Places:
    """Place the neck's tensors. OpenGait orders its norm by channel and then by part, and we by part."""
    for name, tensor, shape in _layer("BNNecks.bn1d", head.norm):
        yield _place(name, tensor.view(len(head.projection), -1).T if shape else tensor, shape)
    yield _place("BNNecks.fc_bin", head.classifier.mT)


def _gaitbase(model: Any) -> Places:
    root, stem = f"Backbone.{_FRAMES}", model.backbone.stem
    yield from _layer(f"{root}.conv1.conv", stem[0])
    yield from _layer(f"{root}.bn1", stem[1])
    for number, stage in enumerate(model.backbone.stages, start=1):
        for index, block in enumerate(stage):
            yield from _block(f"{root}.layer{number}.{index}", block, "2d")
    yield _place("FCs.fc_bin", model.head.projection)
    yield from _neck(model.head)


def _deepgaitv2(model: Any) -> Places:
    for index, layer in enumerate(model.backbone.stem):
        yield from _layer(f"layer0.{_FRAMES}.{index}", layer)
    for number, stage in enumerate(model.backbone.stages, start=1):
        mode = "2d" if number == 1 else model.backbone.mode
        for index, block in enumerate(stage):
            layer = f"layer{number}.{_FRAMES}" if mode == "2d" else f"layer{number}"
            yield from _block(f"{layer}.{index}", block, mode)
    yield _place("FCs.fc_bin", model.head.projection)
    yield from _neck(model.head)


def _block(name: str, block: Any, mode: str) -> Places:
    conv1, norm1, _, conv2, norm2 = block.branch
    layers = {"conv1": conv1, "bn1": norm1, "conv2": conv2, "bn2": norm2}
    if mode == "p3d":
        names = [f"conv{number}.{_FRAMES}.{index}" for number in (1, 2) for index in (0, 1)]
        layers = dict(zip(names, layers.values(), strict=True))
        layers |= {"shortcut3d": block.time_conv, "sbn": block.time_norm}
    for key, layer in layers.items():
        yield from _layer(f"{name}.{key}", layer)
    for key, tensor, shape in _layer(f"{name}.downsample", block.shortcut):
        is_1x1x1 = mode != "2d" and tensor.ndim == 4
        yield _place(key, tensor, (*shape, 1) if is_1x1x1 else shape)


_MODELS: dict[str, Callable[[Any], Places]] = {
    "gaitset": _gaitset,
    "gaitpart": _gaitpart,
    "gaitgl": _gaitgl,
    "gaitbase": _gaitbase,
    "deepgaitv2": _deepgaitv2,
}
