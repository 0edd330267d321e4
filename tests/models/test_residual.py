"""GaitBase and DeepGaitV2, against the sizes and the outputs of OpenGait's networks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gaitformer.config.files import load_config
from gaitformer.fusion.transform import fold, fuse
from gaitformer.models.complexity import count_model
from gaitformer.models.layers import frame_conv
from gaitformer.runs.run import build_model
from tests.helpers import relative_error
from tests.variants import variant_config

# GaitBase, then DeepGaitV2 in 2D, P3D and 3D. OpenGait's (commit 0efafd4) GMAC are known for two data sets.
PARAMETERS = {
    "casiab": (7_305_408, 7_305_408, 8_339_392, 16_595_136),
    "oumvlp": (28_108_992, 28_108_992, 29_142_976, 37_398_720),
    "gait3d": (19_290_304, 23_718_592, 25_492_160, 41_855_680),
    "grew": (88_922_304, 93_350_592, 95_124_160, 111_487_680),
}
GMAC = {"casiab": (35.35, 35.35, 41.58, 91.40), "gait3d": (35.36, 72.73, 85.19, 203.53)}
# What OpenGait computes from `formula_model`: embedding[part, channel] at [0, 0], [7, 100] and [15, 255],
# the embedding's norm, and part 3's cosine to class 5.
VECTORS = {
    "gaitbase-casiab": (0.86275892, 4.46769526, -1.59653613, 125.91318699, 0.02055389),
    "deepgaitv2-casiab": (-0.35969649, 4.31199387, -2.40278493, 191.65652463, 0.02083226),
}


@pytest.mark.parametrize("data", PARAMETERS)
def test_sizes(data):
    deep = [load_config(f"deepgaitv2-{data}", {"model.mode": mode}) for mode in ("2d", "p3d", "3d")]
    parameters, macs = zip(
        *(count_model(lambda x=x: build_model(x)) for x in [f"gaitbase-{data}", *deep]), strict=True
    )
    assert parameters == PARAMETERS[data]
    assert data not in GMAC or [x / 1e9 for x in macs] == pytest.approx(GMAC[data], abs=0.01)


def formula_model(preset):
    """Each weight is a function of its row-major index in OpenGait's layout of its tensor."""
    model = build_model(preset).double().eval().requires_grad_(False)

    def fill(weight, fan_in):
        i = torch.arange(weight.numel()).view(weight.shape)
        weight.copy_((((i * i + 7 * i) % 10007).double() / 5003 - 1) * (3 / fan_in) ** 0.5)

    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            fill(layer.weight, layer.weight[0].numel())
        elif isinstance(layer, nn.BatchNorm2d):
            i = torch.arange(len(layer.weight), dtype=torch.float64) + 1
            i = i.view(256, 16).T.flatten() if layer is model.head.norm else i
            layer.weight[:], layer.bias[:] = 1 + 0.2 * i.sin(), 0.1 * i.cos()
            layer.running_mean[:], layer.running_var[:] = 0.1 * i.sin(), 1 + 0.3 * i.cos()
    fill(model.head.projection, 512)
    fill(model.head.classifier.mT, 256)
    return model


@pytest.mark.parametrize("preset", VECTORS)
def test_the_embedding_is_opengait_s_on_every_path(preset):
    t, h, w = torch.meshgrid(torch.arange(4), torch.arange(64), torch.arange(44), indexing="ij")
    frames = ((h * h + 3 * w * w + 5 * t * t + h * w + 7 * t * w) % 17)[None] / 16
    model = formula_model(preset).float()
    for prepare in (lambda x: x, fuse, fold):
        e = prepare(model)(frames)
        features = model.head.class_features(e[:, :, None])
        cosine = F.cosine_similarity(features[0, 3], model.head.classifier[3, 5], dim=0)
        got = [x.item() for x in (e[0, 0, 0], e[0, 7, 100], e[0, 15, 255], e.double().norm(), cosine)]
        assert got[:3] + got[4:] == pytest.approx(VECTORS[preset][:3] + VECTORS[preset][4:], abs=1e-5)
        assert got[3] == pytest.approx(VECTORS[preset][3], rel=1e-6)


def test_3d_blocks_are_residual_blocks_of_3d_layers():
    backbone = build_model(variant_config("deepgaitv2-3d")).backbone.double()
    frames = torch.rand(2, 5, 64, 44, dtype=torch.float64)

    def norm(layer, x):
        return F.batch_norm(x, None, None, layer.weight, layer.bias, training=True)

    x = backbone.stages[0](backbone.stem(frames.flatten(0, 1)[:, None])).unflatten(0, (2, 5)).transpose(1, 2)
    for (block,) in backbone.stages[1:]:
        conv1, norm1, _, conv2, norm2 = block.branch
        y = norm(norm1, F.conv3d(x, conv1.weight, stride=(1, 2, 2), padding=1)).relu()
        shortcut = F.conv3d(x, block.shortcut[0].weight[:, :, None], stride=(1, 2, 2))
        x = (norm(norm2, F.conv3d(y, conv2.weight, padding=1)) + norm(block.shortcut[1], shortcut)).relu()
    assert relative_error(backbone(frames), x.transpose(1, 2)) < 1e-10


def test_the_stem_s_pool_halves_the_maps():
    backbone = build_model(variant_config("gaitbase", model__stem_pool=True, model__stem_stride=1)).backbone
    assert backbone(torch.rand(1, 2, 64, 44)).shape == (1, 2, 12, 8, 6)


@pytest.mark.parametrize("channels", [2, 7, 8])
def test_a_narrow_shortcut_has_the_gradients_of_a_strided_convolution(channels):
    layer = frame_conv(channels, 12, 1, 2)
    maps = torch.randn(24, channels, 64, 44).contiguous(memory_format=torch.channels_last).requires_grad_()
    outputs = layer(maps), F.conv2d(maps.double(), layer.weight.double(), stride=2)
    got, exact = (torch.autograd.grad(y.square().sum(), [maps, layer.weight]) for y in outputs)
    assert max(map(relative_error, got, exact)) < 1e-4
