"""The five networks as functions of a state dict with OpenGait's names and layouts. None uses our models.

Each takes one clip [1, 1, T, 64, 44], and returns its embedding [1, C, parts] and its logits or None.
"""

import math

import torch
import torch.nn.functional as F


class Weights(dict):
    """A state dict in float64 that makes each tensor when it is first used, by a formula or at random."""

    def __init__(self, formula=False):
        self.formula, self.generator = formula, torch.Generator().manual_seed(0)

    def matrix(self, name, shape, fan_in):
        if name not in self:
            i = torch.arange(math.prod(shape))
            i = i if self.formula else torch.randint(10007, i.shape, generator=self.generator)
            self[name] = ((((i * i + 7 * i) % 10007).double() / 5003 - 1) * (3 / fan_in) ** 0.5).view(shape)
        return self[name]

    def conv(self, name, x, width, kernel, stride=1, padded=True):
        """Of [N, C, T, H, W]. A kernel with two sizes takes each frame alone."""
        weight = self.matrix(f"{name}.weight", (width, x.shape[1], *kernel), x.shape[1] * math.prod(kernel))
        weight = weight[:, :, None] if len(kernel) == 2 else weight
        stride = (1, stride, stride) if isinstance(stride, int) else stride
        return F.conv3d(x, weight, None, stride, [size // 2 * padded for size in weight.shape[2:]])

    def norm(self, name, x):
        i = torch.arange(x.shape[1], dtype=torch.float64) + 1 + (0 if self.formula else len(self))
        first = {"running_mean": 0.1 * i.sin(), "running_var": 1 + 0.3 * i.cos()}
        first |= {"weight": 1 + 0.2 * i.sin(), "bias": 0.1 * i.cos()}
        self.setdefault(f"{name}.num_batches_tracked", torch.tensor(7))
        return F.batch_norm(x, *(self.setdefault(f"{name}.{key}", value) for key, value in first.items()))

    def linear(self, name, x, width, unit=False):
        """Of [N, C, parts], with a matrix for each part."""
        matrices = self.matrix(f"{name}.fc_bin", (x.shape[2], x.shape[1], width), x.shape[1])
        return torch.einsum("ncp,pcd->ndp", x, F.normalize(matrices, dim=1) if unit else matrices)


def _halved(x):
    return F.max_pool3d(x, (1, 2, 2))


def _in_bands(function, x, count):
    return torch.cat([function(band) for band in x.chunk(count, dim=3)], dim=3)


def _strips(x, counts):
    """[..., H, W] -> [..., parts]."""
    bands = [band for count in counts for band in x.chunk(count, dim=-2)]
    return torch.stack([band.mean(dim=(-2, -1)) + band.amax(dim=(-2, -1)) for band in bands], dim=-1)


def gaitset(w, x, cfg):
    def stage(name, x, number, first=3):
        width = cfg["in_channels"][number]
        x = F.leaky_relu(w.conv(f"{name}.0.conv", x, width, (first, first)))
        x = F.leaky_relu(w.conv(f"{name}.2.conv", x, width, (3, 3)))
        return x if number == 3 else _halved(x)

    x = stage("set_block1.forward_block", x, 1, first=5)
    whole = x.amax(dim=2, keepdim=True)
    for number in (2, 3):
        x = stage(f"set_block{number}.forward_block", x, number)
        whole = stage(f"gl_block{number}", whole, number) + x.amax(dim=2, keepdim=True)
    parts = torch.cat([_strips(y.amax(dim=2), cfg["bin_num"]) for y in (x, whole)], dim=2)
    return w.linear("Head", parts, cfg["SeparateFCs"]["out_channels"]), None


def gaitpart(w, x, cfg):
    number = 0
    for layer in cfg["backbone_cfg"]["layers_cfg"]:
        if layer == "M":
            x, number = _halved(x), number + 1
            continue
        width, halvings = map(int, f"{layer}-0".split("-")[1:3])
        name, kernel = f"Backbone.forward_block.feature.{number}.conv", (3, 3) if number else (5, 5)
        x = F.leaky_relu(
            _in_bands(lambda y, a=(name, width, kernel): w.conv(a[0], y, *a[1:]), x, 2**halvings)
        )
        number += 2

    def branch(name, series, window, second):
        channels = series.shape[1]
        squeeze = w.matrix(f"{name}.0.conv.weight", (channels // 4, channels, 3), channels)
        expand = w.matrix(f"{name}.2.conv.weight", (channels, channels // 4, second), 1)
        gate = F.conv1d(F.leaky_relu(F.conv1d(series, squeeze, padding=1)), expand, padding="same").sigmoid()
        zeros, lows = (F.pad(series, [window // 2] * 2, value=v).unfold(2, window, 1) for v in (0, -math.inf))
        return gate * (zeros.mean(dim=3) + lows.amax(dim=3))

    root = "TFA.pooling_func.conv1d3x"
    parts = [
        (branch(f"{root}1.{part}", series, 3, 1) + branch(f"{root}3.{part}", series, 5, 3)).amax(dim=2)
        for part, series in enumerate(_strips(x, cfg["bin_num"]).unbind(dim=3))
    ]
    return w.linear("Head", torch.stack(parts, dim=2), cfg["SeparateFCs"]["out_channels"]), None


def gaitgl(w, x, cfg):
    widths, deep = cfg["channels"], len(cfg["channels"]) == 4
    x = torch.cat([x] * {1: 3, 2: 2}.get(x.shape[2], 1), dim=2)
    for number in (0, 2) if deep else (0,):
        x = F.leaky_relu(w.conv(f"conv3d.{number}.conv3d", x, widths[0], (3, 3, 3)))
    x = F.leaky_relu(w.conv("LTA.0.conv3d", x, widths[0], (3, 1, 1), (3, 1, 1), padded=False))

    def global_and_local(name, x, width):
        whole = w.conv(f"{name}.global_conv3d.conv3d", x, width, (3, 3, 3))
        local = _in_bands(
            lambda y: w.conv(f"{name}.local_conv3d.conv3d", y, width, (3, 3, 3)), x, 2 if deep else 8
        )
        if name in ("GLConvB2", "GLConvB2.1"):
            return F.leaky_relu(torch.cat([whole, local], dim=3))
        return F.leaky_relu(whole) + F.leaky_relu(local)

    for name, width in (("A0", widths[1]), ("A1", widths[2]), ("B2", widths[-1])):
        for level in (".0", ".1") if deep else ("",):
            x = global_and_local(f"GLConv{name}{level}", x, width)
        x = _halved(x) if name == "A0" else x
    p = w.setdefault("HPP.p", torch.tensor([5.25], dtype=torch.float64))
    rows = x.amax(dim=2).clamp(min=1e-6).pow(p).mean(dim=3).pow(1 / p)
    embedding = w.linear("Head0", rows, widths[-1])
    if "SeparateBNNecks" in cfg:
        return embedding, _neck(w, embedding, cfg)[1]
    embedding = w.norm("Bn", embedding)
    return embedding, w.linear("Head1", embedding, cfg["class_num"])


def _neck(w, embedding, cfg):
    unit = F.normalize(w.norm("BNNecks.bn1d", embedding.flatten(1)).view(embedding.shape), dim=1)
    return unit, w.linear("BNNecks", unit, cfg["SeparateBNNecks"]["class_num"], unit=True)


def _stage(w, name, x, width, depth, stride, mode="2d"):
    for index in range(depth):
        block, kernel, step = f"{name}.{index}", (3,) * (2 + (mode == "3d")), 1 if index else stride
        layers = ["conv1", "bn1", "conv2", "bn2"]
        if mode == "p3d":
            layers = [f"conv{number}.forward_block.{place}" for number in (1, 2) for place in (0, 1)]
        conv1, norm1, conv2, norm2 = (f"{block}.{layer}" for layer in layers)
        y = w.norm(norm1, w.conv(conv1, x, width, kernel, step)).relu()
        if mode == "p3d":
            y = (y + w.norm(f"{block}.sbn", w.conv(f"{block}.shortcut3d", y, width, (3, 1, 1)))).relu()
        y = w.norm(norm2, w.conv(conv2, y, width, kernel))
        if step > 1 or x.shape[1] != width:
            x = w.conv(f"{block}.downsample.0", x, width, (1,) * (2 + (mode != "2d")), step)
            x = w.norm(f"{block}.downsample.1", x)
        x = (x + y).relu()
    return x


def gaitbase(w, x, cfg):
    root, sizes = "Backbone.forward_block", cfg["backbone_cfg"]
    x = w.norm(f"{root}.bn1", w.conv(f"{root}.conv1.conv", x, sizes["channels"][0], (3, 3))).relu()
    if sizes.get("maxpool", True):
        x = F.max_pool3d(x, (1, 3, 3), (1, 2, 2), (0, 1, 1))
    for number, stage in enumerate(zip(sizes["channels"], sizes["layers"], sizes["strides"], strict=True), 1):
        x = _stage(w, f"{root}.layer{number}", x, *stage)
    embedding = w.linear("FCs", _strips(x.amax(dim=2), cfg["bin_num"]), cfg["SeparateFCs"]["out_channels"])
    return embedding, _neck(w, embedding, cfg)[1]


def deepgaitv2(w, x, cfg):
    sizes = cfg["Backbone"]
    x = w.conv("layer0.forward_block.0", x, sizes["channels"][0], (3, 3))
    x = w.norm("layer0.forward_block.1", x).relu()
    for number, stage in enumerate(zip(sizes["channels"], sizes["layers"], (1, 2, 2, 1), strict=True), 1):
        mode = "2d" if number == 1 else sizes["mode"]
        x = _stage(w, f"layer{number}" + ".forward_block" * (mode == "2d"), x, *stage, mode)
    embedding = w.linear("FCs", _strips(x.amax(dim=2), [16]), sizes["channels"][2])
    unit, logits = _neck(w, embedding, cfg)
    return unit if cfg.get("use_emb2") else embedding, logits


def forward(w, frames, cfg):
    """For frames [T, 64, 44] in 0..1 and a `model_cfg`."""
    networks = {"GaitSet": gaitset, "GaitPart": gaitpart, "GaitGL": gaitgl, "DeepGaitV2": deepgaitv2}
    return networks.get(cfg["model"], gaitbase)(w, frames.double()[None, None], cfg)
