"""Residual blocks and networks as others write them."""

import sys
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest
from torch import nn

from gaitformer import Residual, register


def import_timm():
    if not find_spec("timm"):
        pytest.skip("timm is not installed")
    with pytest.MonkeyPatch.context() as patch:
        if not find_spec("torchvision"):  # timm imports it for things that ResNet does not use
            for name in [".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets", ""]:
                stub = MagicMock(FrozenBatchNorm2d=type("Unused", (), {}))
                patch.setitem(sys.modules, f"torchvision{name}", stub)
        import timm

    return timm


def narrow_resnet(name="resnet18", **settings):
    widths = (8, 8, 16, 16) if name == "resnet18" else (4, 4, 8, 8)
    settings = {"num_classes": 5, "channels": widths, "zero_init_last": False} | settings
    return import_timm().create_model(name, **settings)


class Skip(nn.Module):
    """A hand-written block, with a rule."""

    def __init__(self, branch, shortcut, activation, in_place=False):
        super().__init__()
        self.branch, self.shortcut, self.activation, self.in_place = branch, shortcut, activation, in_place

    def forward(self, x):
        y = self.branch(x)
        if self.in_place:
            y += self.shortcut(x)
        else:
            y = y + self.shortcut(x)
        return self.activation(y)


@register("fusion", Skip)
def skip(block):
    return [Residual([block.branch], [block.shortcut], block.in_place), block.activation]


def unit(inputs=4, outputs=4, activation=nn.ReLU):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), activation())
