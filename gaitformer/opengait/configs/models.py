"""OpenGait's `model_cfg` as our `model.*` settings, for each of the five models."""

import re
from typing import Any

from gaitformer.opengait.configs.keys import Keys

Settings = dict[str, Any]

_DEEP_GAITGL = ("OUMVLP", "GREW")  # the values of `dataset_name` that give GaitGL its deeper network
_GAITGL_ROWS, _DEEPGAITV2_BANDS = 64, 16
_MAX_BLOCKS = 100
_GREY = "silhouettes have one channel"


def model_settings(model: Keys, dataset_name: str) -> Settings:
    readers = {
        "GaitSet": _gaitset,
        "GaitPart": _gaitpart,
        "GaitGL": lambda keys: _gaitgl(keys, deep=dataset_name in _DEEP_GAITGL),
        "Baseline": _gaitbase,
        "DeepGaitV2": _deepgaitv2,
    }
    settings = {"xavier_head": True} | readers[model.one_of("model", *readers, default="Baseline")](model)
    model.refuse_unread()
    return {f"model.{name}": value for name, value in settings.items()}


def _gaitset(model: Keys) -> Settings:
    channels, *widths = model.wholes("in_channels", count=4)
    if channels != 1:
        model.refuse("in_channels", f"it must start with 1: {_GREY}")
    stages = [[width, width] for width in widths]
    return {"architecture": "gaitset", "stages": stages} | _parts(model, widths[-1], branches=2)


def _gaitpart(model: Keys) -> Settings:
    backbone = model.section("backbone_cfg")
    backbone.one_of("type", "Plain")
    backbone.one_of("in_channels", 1, default=1, why=_GREY)
    stages, bands = _plain_stages(backbone)
    return {"architecture": "gaitpart", "stages": stages, "local_bands": bands} | _parts(
        model, stages[-1][-1]
    )


def _plain_stages(backbone: Keys) -> tuple[list[list[int]], list[int]]:
    """The widths in each stage, and the bands of each stage after the first."""
    stages: list[list[int]] = [[]]
    bands: list[set[int]] = [{1}]
    for layer in found if isinstance(found := backbone.value("layers_cfg"), list) else [found]:
        if layer == "M":
            stages.append([])
            bands.append(set())
        elif isinstance(layer, str) and (match := re.fullmatch(r"BC-(\d{1,5})|FC-(\d{1,5})-(\d)", layer)):
            stages[-1].append(int(match[1] or match[2]))
            bands[-1].add(2 ** int(match[3] or 0))
        else:
            backbone.refuse("layers_cfg", "it must be a list of layers such as BC-32, M and FC-64-2")
    if not all(stages):
        backbone.refuse("layers_cfg", "each M needs a convolution before it and after it")
    if any(len(counts) > 1 for counts in bands):
        backbone.refuse("layers_cfg", "the layers between two M must have the same bands, and the first none")
    return stages, [min(counts) for counts in bands[1:]]


def _gaitgl(model: Keys, deep: bool) -> Settings:
    if len(widths := model.wholes("channels")) != 3 + deep:
        names = " or ".join(_DEEP_GAITGL)
        model.refuse(
            "channels", f"GaitGL takes 4 widths if data_cfg.dataset_name is {names}, and otherwise 3"
        )
    first, second, *last = widths
    settings = {
        "architecture": "gaitgl",
        "stages": [[first] * (1 + deep), [second] * (1 + deep), [x for x in last for _ in range(2)]],
        "local_bands": [2, 2] if deep else [8, 8],
        "repeat_whole": True,
        "bands": [_GAITGL_ROWS],
        "embedding_dim": widths[-1],
    }
    if "SeparateBNNecks" not in model:
        return settings | {"head": "shared-norm", "classes": model.whole("class_num")}
    model.ignore("class_num")
    return settings | {"head": "gaitbase"} | _neck(model, _GAITGL_ROWS, widths[-1])


def _gaitbase(model: Keys) -> Settings:
    backbone = model.section("backbone_cfg")
    backbone.one_of("type", "ResNet9", why="with it, Baseline is GaitBase")
    backbone.one_of("block", "BasicBlock")
    backbone.one_of("in_channel", 1, default=1, why=_GREY)
    widths = backbone.wholes("channels", [32, 64, 128, 256], count=4)
    settings: Settings = {
        "architecture": "gaitbase",
        "stages": _residual_stages(backbone, widths, backbone.wholes("layers", [1, 2, 2, 1], count=4)),
        "strides": backbone.wholes("strides", [1, 2, 2, 1], count=4),
        "stem_pool": backbone.flag("maxpool", True),
    } | _parts(model, widths[-1])
    return settings | _neck(model, sum(settings["bands"]), settings["embedding_dim"])


def _deepgaitv2(model: Keys) -> Settings:
    backbone = model.section("Backbone")
    backbone.one_of("in_channels", 1, default=1, why=_GREY)
    widths = backbone.wholes("channels", count=4)
    return {
        "architecture": "deepgaitv2",
        "mode": backbone.one_of("mode", "2d", "p3d", "3d"),
        "stages": _residual_stages(backbone, widths, backbone.wholes("layers", count=4)),
        "bands": [_DEEPGAITV2_BANDS],
        "embedding_dim": widths[2],
        "head": "unit" if model.flag("use_emb2", False) else "auto",
    } | _neck(model, _DEEPGAITV2_BANDS, widths[2])


def _residual_stages(backbone: Keys, widths: list[int], depths: list[int]) -> list[list[int]]:
    if max(depths) > _MAX_BLOCKS:
        backbone.refuse("layers", f"a stage can have at most {_MAX_BLOCKS} blocks")
    return [[width] * depth for width, depth in zip(widths, depths, strict=True)]


def _parts(model: Keys, channels: int, branches: int = 1) -> Settings:
    """The bands, and the linear map of each. Its sizes follow from the rest, so they are only checked."""
    bands, linear = model.wholes("bin_num"), model.section("SeparateFCs")
    _check_sizes(linear, branches * sum(bands), channels)
    linear.fixed(norm=False)
    return {"bands": bands, "embedding_dim": linear.whole("out_channels")}


def _neck(model: Keys, parts: int, channels: int) -> Settings:
    neck = model.section("SeparateBNNecks")
    _check_sizes(neck, parts, channels)
    neck.fixed(norm=True, parallel_BN1d=True)
    return {"classes": neck.whole("class_num")}


def _check_sizes(layer: Keys, parts: int, channels: int) -> None:
    for key, size in {"parts_num": parts, "in_channels": channels}.items():
        if layer.whole(key, size) != size:
            layer.refuse(key, f"the layers before it give {size}")
