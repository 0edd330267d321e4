"""TPA and `fuse` in a model and a training loop of your own: python examples/my_training_loop.py

The task is synthetic: tell a bar that swings every 10 frames from one that swings every 15.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gaitformer


class MyModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(  # `fuse` finds the patterns in a Sequential
            nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.project = nn.Linear(16 * 8, 32)
        self.tpa = gaitformer.TPA(channels=32, blocks=2, period=30, components=10)
        self.classifier = nn.Linear(32, 2)

    def forward(self, clips: Tensor) -> Tensor:
        maps = self.encoder(clips.flatten(0, 1)[:, None])
        features = self.project(maps.flatten(1)).unflatten(0, clips.shape[:2])  # [N, T, C]
        return self.classifier(self.tpa(features[:, None])[:, 0, 0])  # one body part, one token


def swinging_bars(count: int) -> tuple[Tensor, Tensor]:
    labels = torch.randint(2, (count,))
    places = 7.5 + 6 * torch.sin(2 * torch.pi * torch.arange(30) / (10 + 5 * labels[:, None]))
    clips = ((torch.arange(16) - places[:, :, None]).abs() < 2).float()[:, :, None].repeat(1, 1, 2, 1)
    return clips + 0.1 * torch.randn_like(clips), labels


torch.manual_seed(0)
model = gaitformer.fuse(MyModel())
print(gaitformer.explain(model, swinging_bars(2)[0]))

optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for _ in range(80):
    clips, labels = swinging_bars(32)
    F.cross_entropy(model(clips), labels).backward()
    optimizer.step()
    optimizer.zero_grad()

clips, labels = swinging_bars(200)
accuracy = (gaitformer.fold(model)(clips).argmax(dim=1) == labels).float().mean().item()
print(f"Synthetic accuracy: {accuracy:.0%}")
