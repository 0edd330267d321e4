"""Your own backbone. Its arguments are settings, and `--fused` speeds it up with no code of yours.

gaitformer train --config casiab-small --data data/casia-b --out runs/mine --fused --plugin examples/my_backbone.py --model.backbone mine --model.backbone.width 48
gaitformer eval runs/mine --data data/casia-b --fused --plugin examples/my_backbone.py
"""  # noqa: E501

from torch import Tensor, nn

import gaitformer


@gaitformer.register("backbone", "mine")
class Mine(nn.Module):
    replayable = True  # it changes nothing in Python as it runs, so a GPU may replay it as a CUDA graph

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, width, 5, stride=2, padding=2, bias=False), nn.BatchNorm2d(width), nn.ReLU()),
            nn.MaxPool2d(2),
            *(nn.Conv2d(width, 2 * width, 3, padding=1, bias=False), nn.BatchNorm2d(2 * width), nn.ReLU()),
        )

    def forward(self, frames: Tensor) -> Tensor:
        """Silhouettes [N, T, 64, 44] -> feature maps [N, T, C, H, W]."""
        return self.layers(frames.flatten(0, 1)[:, None]).unflatten(0, frames.shape[:2])
