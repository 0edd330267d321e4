"""What one run of the benchmark measures: at which sizes, how often, where, and until when."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from bench.work import Setup
from bench.workers import ProcessWorker, Worker
from gaitformer.config.model import ModelConfig
from gaitformer.config.schema import BatchConfig, Config
from gaitformer.config.split import SplitConfig
from gaitformer.devices import DTYPES

Size = Literal["oumvlp", "casiab-small", "tiny"]  # of the whole model

# The `oumvlp` preset, spelled out because reading a preset takes packages that a bare machine lacks.
PAPER = Config(model=ModelConfig(classes=5153), split=SplitConfig("ou-mvlp"), batch=BatchConfig(32, 8))
_TINY_MODEL = ModelConfig(
    stages=[[4], [8]], stem_stride=2, bands=[2, 1], heads=4, blocks=1, ffn_width=96, embedding_dim=48
)
TINY = Config(model=_TINY_MODEL, batch=BatchConfig(8, 4, frames=2))


def make_setup(size: Size, device: torch.device, precision: str, clips: int | None = None) -> Setup:
    operations, whole, usual = PAPER, PAPER, (16, 4)
    if size == "tiny":
        operations, whole, usual = TINY, TINY, (2, 2)
    elif size == "casiab-small":
        from gaitformer.config.files import load_config

        whole, usual = load_config(size), (8, 2)
    if device.type == "cuda" and size != "tiny":  # 256 is the paper's batch for OU-MVLP
        gibibytes = torch.cuda.mem_get_info(device)[1] / 2**30
        usual = 256 if gibibytes > 30 else 64, 256 if gibibytes > 60 else 16
    counts = (clips, clips) if clips else usual
    return Setup(device, DTYPES[precision], *counts, operations.batch.frames, operations, whole)


@dataclass(frozen=True)
class Plan:
    setup: Setup
    size: Size
    repeats: int
    scratch: Path  # a folder for what the pieces hand to each other
    isolated: bool  # whether each piece has a process of its own. Only then do the fields below apply
    patience: float = 600  # seconds, after which a call is taken to hang
    deadline: float = math.inf  # a value of `time.monotonic`
    log: Path | None = None
    environment: dict[str, str] = field(default_factory=dict)

    def start(self, host: Any) -> Worker:
        if not self.isolated:
            return Worker(host)
        return ProcessWorker(host, self.deadline, self.log, self.environment)
