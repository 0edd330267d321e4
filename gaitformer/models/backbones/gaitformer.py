"""GaitFormer (Figure 2), and its spatial encoder (section 3.1)."""

from torch import Tensor, nn

from gait_kernels.batch_norm.reference import BatchNorm
from gait_kernels.maps import SLOPE
from gaitformer.models.layers import PAPER_STAGES, Widths, as_maps, check_stages
from gaitformer.registry import register


@register("architecture", "gaitformer")
class GaitFormer:
    """The paper's model: convolutions on each frame, TPA, and a classifier for ArcFace."""

    backbone, temporal, head = "gaitformer", "tam", "neck"


@register("backbone", "gaitformer")
class FrameEncoder(nn.Module):
    """Convolution, batch norm and LeakyReLU on each frame. The first convolution is 5x5, the others 3x3.

    Args:
        stages: Widths of the convolutions, with a 2x2 max pool between stages.
        stem_stride: Stride of the first convolution.
    """

    reach = 0

    def __init__(self, stages: Widths = PAPER_STAGES, stem_stride: int = 1) -> None:
        super().__init__()
        check_stages(stages, stem_stride)
        self.stages = nn.Sequential()
        channels, size, stride = 1, 5, stem_stride
        for number, widths in enumerate(stages, start=1):
            stage = nn.Sequential()
            for width in widths:
                conv = nn.Conv2d(channels, width, size, stride, padding=size // 2, bias=False)
                stage.append(nn.Sequential(conv, BatchNorm(width), nn.LeakyReLU(SLOPE, inplace=True)))
                channels, size, stride = width, 3, 1
            self.stages.append(stage.append(nn.MaxPool2d(2)) if number < len(stages) else stage)

    def forward(self, frames: Tensor) -> Tensor:
        """[N, T, 64, 44] -> [N, T, C, H, W]."""
        return self.stages(as_maps(frames)).unflatten(0, frames.shape[:2])
