"""The table of rules: how the blocks of this project, of timm and of torchvision run fused.

A rule with one parameter lists the block's layers. Any other is a fused `forward`. Each is named by the
method that it stands for. So no library is imported for it, and a method that was replaced has none.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gait_kernels.maximum import maximum
from gaitformer.fusion import tpa
from gaitformer.fusion.layers import log_of
from gaitformer.fusion.operation import Operation
from gaitformer.fusion.steps import Call, FromClips, Residual, ToClips
from gaitformer.models.backbones.deepgaitv2 import over_clips
from gaitformer.models.layers import Steps, as_maps, check_bands
from gaitformer.registry import register

_OURS = "gaitformer.models"
SEQUENTIAL = "torch.nn.modules.container.Sequential.forward"
BANDS, PEAK, TPA = (
    f"{_OURS}.layers.Bands.forward",
    f"{_OURS}.layers.Peak.forward",
    f"{_OURS}.temporal.tpa.TPA.forward",
)
METHODS = "forward", "forward_features", "_forward_impl", "_features"  # those that have rules
_RELU, _TIMING = nn.ReLU(inplace=True), ("frames", "lengths")

# The shape of the input that a rule is checked on, where the usual one would not do
SHAPES: dict[str, Callable[[Any], tuple[int, ...]]] = {
    BANDS: lambda pool: (2, 2, 3, 2 * math.lcm(*pool.counts), 3),
    PEAK: lambda _: (2, 7, 2, 4, 3),
    TPA: lambda module: (2, 2, 7, module.channels),
    f"{_OURS}.layers.PlainStage.forward": lambda stage: (2, 3, 2 * stage.bands, 3),
    f"{_OURS}.model.GaitModel._features": lambda _: (2, 7, 2, 4, 3),
}
register("fusion", TPA)(tpa.forward)


@register("fusion", SEQUENTIAL)
def _sequential(layers: nn.Sequential) -> list[Any]:
    return list(layers)


@register("fusion", BANDS)
def _bands(pool: Any, maps: Tensor) -> Tensor:
    check_bands("bands", pool.counts, maps.shape[3])
    return Operation(maps.flatten(0, 1), bands=(maps.shape[1], pool.counts)).run(log_of(pool))[1]


@register("fusion", PEAK)
def _peak(peak: Any, maps: Tensor, lengths: Tensor | None = None) -> Tensor:
    """Describe the maximum over time, for a chain of layers that ends in it."""
    if lengths is not None:
        return type(peak).forward(peak, maps, lengths)
    return maximum(maps.movedim(2, 4), 1)[:, None].movedim(4, 2)


@register("fusion", f"{_OURS}.model.GaitModel._features")
def _features(model: Any) -> list[Any]:
    """Run the backbone and the pooling, with the backbone's last norm or block inside the pooling."""
    pool, timing = getattr(model, model._pool), ("frame_numbers", "lengths")
    backbone = Call(model.backbone, tuple(x for x in timing if x in model._backbone_takes), required=True)
    if model._max_first():
        return [backbone, Call(model.peak, ("lengths",)), pool, Call(_one_step, ("frame_numbers",))]
    return [backbone, pool, Call(Steps, timing)]


def _one_step(features: Tensor, frame_numbers: Tensor) -> Steps:
    return Steps(features, frame_numbers[:, :1], None)


@register("fusion", f"{_OURS}.backbones.gaitformer.FrameEncoder.forward")
def _frame_encoder(encoder: Any) -> list[Any]:
    return [FromClips(), encoder.as_maps, encoder.stages, ToClips()]


@register("fusion", f"{_OURS}.backbones.gaitbase.ResidualEncoder.forward")
def _residual_encoder(encoder: Any) -> list[Any]:
    return [FromClips(), as_maps, encoder.stem, encoder.stages, ToClips()]


@register("fusion", f"{_OURS}.backbones.deepgaitv2.DeepEncoder.forward")
def _deep_encoder(encoder: Any) -> list[Any]:
    blocks = [block for stage in encoder.stages for block in stage.children()]
    calls = [Call(block, _TIMING if getattr(block, "reach", 0) else ()) for block in blocks]
    return [FromClips(), as_maps, encoder.stem, *calls, ToClips()]


@register("fusion", f"{_OURS}.layers.PlainStage.forward")
def _plain_stage(stage: Any) -> list[Any]:
    return [stage.cut, *[layer for conv in stage.convs for layer in (conv, stage.activation)], stage.join]


@register("fusion", f"{_OURS}.backbones.gaitbase.Block.forward")
def _block(block: Any) -> list[Any]:
    return [Residual([block.branch], [block.shortcut]), _RELU]


def _over_clips(conv: nn.Module) -> Call:
    return Call(partial(over_clips, conv), _TIMING, only_reads=True)


@register("fusion", f"{_OURS}.backbones.deepgaitv2.Block3D.forward")
def _block_3d(block: Any) -> list[Any]:
    conv1, norm1, relu, conv2, norm2 = block.branch
    return [Residual([_over_clips(conv1), norm1, relu, _over_clips(conv2), norm2], [block.shortcut]), _RELU]


@register("fusion", f"{_OURS}.backbones.deepgaitv2.BlockP3D.forward")
def _block_p3d(block: Any) -> list[Any]:
    conv1, norm1, relu, conv2, norm2 = block.branch
    along_time = Residual([_over_clips(block.time_conv), block.time_norm])
    return [Residual([conv1, norm1, relu, along_time, _RELU, conv2, norm2], [block.shortcut]), _RELU]


def _children(block: nn.Module, names: str) -> list[Any]:
    return [getattr(block, name) for name in names.split()]


def _resnet_block(block: Any, branch: str, activation: str) -> list[Any]:
    return [Residual(_children(block, branch), [block.downsample], in_place=True), getattr(block, activation)]


@register("fusion", "timm.models.resnet.BasicBlock.forward")
def _timm_basic(block: nn.Module) -> list[Any]:
    return _resnet_block(block, "conv1 bn1 drop_block act1 aa conv2 bn2 se drop_path", "act2")


@register("fusion", "timm.models.resnet.Bottleneck.forward")
def _timm_bottleneck(block: nn.Module) -> list[Any]:
    return _resnet_block(block, "conv1 bn1 act1 conv2 bn2 drop_block act2 aa conv3 bn3 se drop_path", "act3")


@register("fusion", "timm.models.resnet.ResNet.forward_features")
def _timm_resnet(net: Any) -> list[Any] | None:
    layers = _children(net, "conv1 bn1 act1 maxpool layer1 layer2 layer3 layer4")
    return None if net.grad_checkpointing else layers


@register("fusion", "torchvision.models.resnet.BasicBlock.forward")
def _torchvision_basic(block: nn.Module) -> list[Any]:
    return _resnet_block(block, "conv1 bn1 relu conv2 bn2", "relu")


@register("fusion", "torchvision.models.resnet.Bottleneck.forward")
def _torchvision_bottleneck(block: nn.Module) -> list[Any]:
    return _resnet_block(block, "conv1 bn1 relu conv2 bn2 relu conv3 bn3", "relu")


@register("fusion", "torchvision.models.resnet.ResNet._forward_impl")
def _torchvision_resnet(net: Any) -> list[Any]:
    layers = _children(net, "conv1 bn1 relu maxpool layer1 layer2 layer3 layer4 avgpool")
    return [*layers, partial(torch.flatten, start_dim=1), net.fc]
