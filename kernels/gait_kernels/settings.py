"""Launch settings. `python bench/gpu.py` times the others in `CANDIDATES` and prints the fastest."""

from typing import NamedTuple


class Setting(NamedTuple):
    tile: int  # in 16 bits. Kernels on [N, P, T, C] count channels, and those on feature maps elements
    warps: int


# A family is the kernels that share one setting.
SETTINGS = {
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
    "horizontal_pool": Setting(1024, 4),
}

# Half and twice the tile at the same warps, and at the same work for each thread.
CANDIDATES = {
    family: [
        Setting(tile // 2, warps),
        Setting(tile // 2, warps // 2),
        Setting(tile * 2, warps),
        Setting(tile * 2, warps * 2),
    ]
    for family, (tile, warps) in SETTINGS.items()
}
