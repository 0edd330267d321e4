"""The settings of the network, and the sizes that follow from them. The defaults are the paper's."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gaitformer.config.limits import require
from gaitformer.errors import InputError

FRAME_HEIGHT, FRAME_WIDTH = 64, 44


class Architecture(NamedTuple):
    title: str
    temporal: tuple[str, ...]  # the modules that fit it, its own first
    classifier: str | None  # its own classification loss


ARCHITECTURES = {
    "gaitformer": Architecture("GaitFormer", ("tam", "decoder", "max"), "arcface"),
    "gaitset": Architecture("GaitSet", ("max",), None),
    "gaitpart": Architecture("GaitPart", ("micro-motion", "tam", "decoder", "max"), None),
    "gaitgl": Architecture("GaitGL", ("max", "tam", "decoder"), "cross-entropy"),
}
_WORDS = {
    "tam": "TAM",
    "decoder": "a vanilla decoder",
    "max": "the maximum over time",
    "micro-motion": "micro-motion capture",
    "afpe": "AFPE",
    "sinusoidal": "sinusoidal positions",
    "none": "no position encoding",
}


@dataclass(frozen=True)
class ModelConfig:
    """The network.

    Args:
        architecture: gaitformer, or a baseline: gaitset, gaitpart or gaitgl.
        temporal: What aggregates the frames: tam, decoder, max or micro-motion. auto is the model's own.
        position: afpe, sinusoidal or none. auto is afpe with tam, and none otherwise.
        stages: Widths of the backbone's convolutions, with a 2x2 pool between stages.
        stem_stride: Stride of the first convolution.
        local_bands: For GaitPart and GaitGL, the bands of local convolutions in each stage but the first.
        bands: The numbers of horizontal bands that the height is cut into.
        heads: Attention heads.
        blocks: TAM blocks.
        ffn_width: Hidden width of TAM's feed-forward layers.
        tokens: Tokens per part (K).
        period: Frames in one gait cycle.
        components: Fourier components of AFPE (T_d).
        embedding_dim: Width of each part's embedding.
        classes: Size of the classifier. Training sets it to the number of subjects that it finds.
    """

    architecture: Literal["gaitformer", "gaitset", "gaitpart", "gaitgl"] = "gaitformer"
    temporal: Literal["auto", "tam", "decoder", "max", "micro-motion"] = "auto"
    position: Literal["auto", "afpe", "sinusoidal", "none"] = "auto"
    stages: list[list[int]] = field(default_factory=lambda: [[32, 32], [64, 64], [128, 128, 256, 256]])
    stem_stride: int = 1
    local_bands: list[int] = field(default_factory=list)
    bands: list[int] = field(default_factory=lambda: [16, 8, 4, 2, 1])
    heads: int = 8
    blocks: int = 6
    ffn_width: int = 512
    tokens: int = 1
    period: int = 30
    components: int = 1
    embedding_dim: int = 256
    classes: int = 74

    def __post_init__(self) -> None:
        require(self, "model.", "stem_stride heads blocks ffn_width tokens period embedding_dim classes", 1)
        require(self, "model.", "components", 1, self.period)
        self._check_backbone()
        self._check_temporal()

    def _check_backbone(self) -> None:
        if not self.stages or any(not widths or min(widths) < 1 for widths in self.stages):
            raise InputError(f"model.stages must be lists of positive widths, got {self.stages}")
        if self.architecture in ("gaitset", "gaitgl") and len(self.stages) < 2:
            raise InputError(f"model.stages needs at least 2 stages for {self.title}, got {self.stages}")
        heights, widths = zip(*self._stage_sizes(), strict=True)
        if widths[-1] == 0:
            raise InputError("model.stages and model.stem_stride shrink a frame to nothing")
        rows = heights[-1] * (2 if self.architecture == "gaitgl" else 1)
        if not self.bands or any(count < 1 or rows % count for count in self.bands):
            raise InputError(f"model.bands must each divide the backbone's {rows} rows, got {self.bands}")
        if self.local_bands and self.architecture not in ("gaitpart", "gaitgl"):
            raise InputError(f"model.local_bands must be [] for {self.title}, got {self.local_bands}")
        if len(self.stage_bands) != len(heights[1:]) or any(
            count < 1 or height % count for count, height in zip(self.stage_bands, heights[1:], strict=True)
        ):
            raise InputError(
                f"model.local_bands must divide the rows of the stages after the first, {list(heights[1:])}, "
                f"got {self.local_bands}"
            )

    def _check_temporal(self) -> None:
        fitting = ARCHITECTURES[self.architecture].temporal
        if self.temporal_module not in fitting:
            raise InputError(
                f"model.temporal must be {' or '.join(fitting)} for {self.title}, got {self.temporal}"
            )
        if self.has_tpa and self.channels % self.heads:
            raise InputError(f"model.heads ({self.heads}) must divide the last width ({self.channels})")
        if not self.has_tpa and (self.tokens > 1 or self.position_encoding != "none"):
            name = "tokens" if self.tokens > 1 else "position"
            raise InputError(
                f"model.{name} {getattr(self, name)} needs model.temporal tam or decoder, "
                f"not {self.temporal_module}"
            )

    @property
    def title(self) -> str:
        return ARCHITECTURES[self.architecture].title

    @property
    def temporal_module(self) -> str:
        return ARCHITECTURES[self.architecture].temporal[0] if self.temporal == "auto" else self.temporal

    @property
    def position_encoding(self) -> str:
        return (
            self.position if self.position != "auto" else "afpe" if self.temporal_module == "tam" else "none"
        )

    @property
    def has_tpa(self) -> bool:
        """TPA, or an ablation of it that attends."""
        return self.temporal_module in ("tam", "decoder")

    @property
    def has_fused_operations(self) -> bool:
        return self.has_tpa or self.architecture != "gaitgl"

    @property
    def description(self) -> str:
        position = f" and {_WORDS[self.position_encoding]}" if self.has_tpa else ""
        return f"{self.title} with {_WORDS[self.temporal_module]}{position}"

    @property
    def stage_bands(self) -> list[int]:
        return self.local_bands or [1] * (len(self.stages) - 1)

    @property
    def channels(self) -> int:
        return self.stages[-1][-1]

    def _stage_sizes(self) -> list[tuple[int, int]]:
        """GaitGL merges frames in place of the first pool."""
        height, width = (math.ceil(size / self.stem_stride) for size in (FRAME_HEIGHT, FRAME_WIDTH))
        pools = (max(0, n - (self.architecture == "gaitgl")) for n in range(len(self.stages)))
        return [(height >> n, width >> n) for n in pools]

    @property
    def map_shapes(self) -> list[tuple[int, int, int]]:
        """Channels, height and width of each convolution's output."""
        sized = zip(self.stages, self._stage_sizes(), strict=True)
        return [(channels, *size) for widths, size in sized for channels in widths]

    @property
    def largest_map(self) -> int:
        return max([channels * height * width for channels, height, width in self.map_shapes])

    @property
    def parts(self) -> int:
        return sum(self.bands) * (2 if self.architecture == "gaitset" else 1)
