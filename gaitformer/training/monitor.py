"""Reports training to the terminal and to TensorBoard, and stops it once the loss is not finite."""

import time
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from gaitformer.configs.schema import Config
from gaitformer.console import console, duration
from gaitformer.errors import TrainingError


class Monitor:
    """Losses stay on the device until `log` reads them, since each read waits for the GPU."""

    def __init__(self, logs: Path, config: Config) -> None:
        self._writer = SummaryWriter(str(logs))
        self._config = config
        self._pending: list[dict[str, Tensor]] = []
        self._started = self._logged = time.perf_counter()

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def record(self, losses: dict[str, Tensor]) -> None:
        self._pending.append({name: value.detach() for name, value in losses.items()})

    def log(self, step: int, lr: float) -> None:
        history = {
            name: torch.stack([losses[name] for losses in self._pending]).cpu() for name in self._pending[0]
        }
        count = len(self._pending)
        if not all(finite := history["loss"].isfinite().tolist()):
            raise TrainingError(
                f"the loss is not finite at step {step - count + 1 + finite.index(False)}; "
                "try a lower --optimizer.lr, or --precision fp32"
            )
        now = time.perf_counter()
        clips = count * self._config.batch.subjects * self._config.batch.sequences
        scalars = {name: values.mean().item() for name, values in history.items()}
        scalars |= {"learning_rate": lr, "clips_per_second": clips / (now - self._logged)}
        for name, value in scalars.items():
            self._writer.add_scalar(f"train/{name}", value, step)
        terms = "  ".join(f"{name} {scalars[name]:.3f}" for name in ("loss", "triplet", "arcface"))
        console.print(
            f"step {step}/{self._config.steps}  {terms}  {scalars['clips_per_second']:.0f} clips/s  "
            f"ETA {duration(self.elapsed * (self._config.steps - step) / step)}"
        )
        self._pending, self._logged = [], now

    def close(self) -> None:
        self._writer.close()
