"""Launch settings: the tuned ones for a kind of card and a dtype, and otherwise the defaults.

`python bench/gpu.py tune` writes a file of tuned settings. The kernels read tuned.json beside this module,
or the file that the environment variable GAIT_KERNELS_SETTINGS names.
"""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gait_kernels.backend import compute_capability, interpreting

FORMAT_VERSION = 1
VARIABLE = "GAIT_KERNELS_SETTINGS"
SHIPPED = Path(__file__).with_name("tuned.json")
_MOST_WARPS = 16


class Setting(NamedTuple):
    tile: int  # in 16 bits. Kernels on [N, P, T, C] count channels, and the others elements
    warps: int


# A family is the kernels that share one setting.
DEFAULTS = {
    "position_add": Setting(128, 4),
    "position_sums": Setting(64, 4),
    "decomposition": Setting(128, 4),
    "cross_attention": Setting(256, 4),
    "streams_prepare": Setting(128, 4),
    "streams_attend": Setting(256, 4),
    "streams_gradient": Setting(128, 8),
    "moments": Setting(4096, 4),
    "norm_activation": Setting(4096, 4),
    "norm_activation_sums": Setting(2048, 4),
    "residual_sums": Setting(2048, 4),
    "horizontal_pool": Setting(1024, 4),
    "time_pool": Setting(1024, 4),
    "stem_products": Setting(4096, 4),
    "stem": Setting(4096, 4),
    "stem_backward": Setting(4096, 4),
    "narrow_convolution": Setting(64, 4),
    "narrow_weight": Setting(64, 8),
    "tokens": Setting(1024, 4),
    "arcface": Setting(2048, 4),
}
# The interpreter's time goes by the number of tiles, so there these families take tiles so many times larger.
# It adds a tile's rows one after another, so tiles that are summed must stay short to be accurate.
INTERPRETER_FACTORS = {
    "stem": 64,
    "stem_products": 64,
    "stem_backward": 32,
    "moments": 2,
    "norm_activation": 8,
}


def setting(family: str, like: Tensor) -> Setting:
    """Return the launch setting for a kernel of `family`, on the device and in the dtype of `like`."""
    chosen = tuned().get(target(like.device, like.dtype), {}).get(family) or DEFAULTS[family]
    if family in INTERPRETER_FACTORS and like.is_cpu and interpreting():
        return chosen._replace(tile=chosen.tile * INTERPRETER_FACTORS[family])
    return chosen


@cache
def target(device: torch.device, dtype: torch.dtype) -> str:
    """What settings are tuned for, such as "sm_90 bfloat16"."""
    capability = compute_capability(device)
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{card if capability is None else f'sm_{capability}'} {str(dtype).removeprefix('torch.')}"


def read_tuned() -> dict[str, Any]:
    """The content of the file of tuned settings, checked."""
    path = Path(os.environ.get(VARIABLE) or SHIPPED)
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] != FORMAT_VERSION:
            raise ValueError(f"it has format {content['format_version']!r}, not {FORMAT_VERSION}")
        for own in content["targets"].values():
            for family, values in own["settings"].items():
                if family not in DEFAULTS:
                    raise ValueError(f"no family of kernels is called {family!r}")
                if not is_allowed(family, Setting(**values)):
                    raise ValueError(
                        f"{family} needs powers of two: 1 to {_MOST_WARPS} warps, "
                        f"and a tile of at least {DEFAULTS[family].tile // 4}"
                    )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot read the launch settings in {path}: {error}") from None
    return content


@cache
def tuned() -> dict[str, dict[str, Setting]]:
    """Each target's settings by family. The file is read once."""
    return {
        name: {family: Setting(**values) for family, values in own["settings"].items()}
        for name, own in read_tuned()["targets"].items()
    }


def is_allowed(family: str, chosen: Setting) -> bool:
    """Whether a setting can run. A tile must keep the 16 columns that `tl.dot` needs."""
    powers_of_two = all(type(n) is int and n > 0 and n.bit_count() == 1 for n in chosen)
    return powers_of_two and chosen.tile >= DEFAULTS[family].tile // 4 and chosen.warps <= _MOST_WARPS
