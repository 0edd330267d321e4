"""Your own loss: a centre loss, which pulls each person's embeddings towards a learned point.

gaitformer train --config casiab-small --data data/casia-b --out runs/centre --fused --plugin examples/my_loss.py --loss.centre 0.01 --loss.centre.power 1
"""  # noqa: E501

import torch
from torch import Tensor, nn

import gaitformer


@gaitformer.register("loss", "centre")
class CentreLoss(nn.Module):
    replayable = True  # it changes nothing in Python as it runs, so a GPU may replay it as a CUDA graph

    def __init__(self, classes: int, dim: int, power: float = 2.0) -> None:
        super().__init__()  # `classes` and `dim` are filled in for you; `power` is a setting
        self.centres, self.power = nn.Parameter(torch.zeros(classes, 1, dim)), power

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """embeddings [N, parts, dim], labels [N] -> one number."""
        return (embeddings - self.centres[labels]).norm(dim=2).pow(self.power).mean()
