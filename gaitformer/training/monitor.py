"""Reports training to the terminal, a text file and TensorBoard, and notices a loss that is not finite."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from gaitformer.config.schema import Config
from gaitformer.errors import NotFinite
from gaitformer.runtime import distributed
from gaitformer.runtime.console import console, duration, printable_lines


class TextLog:
    """A copy of what a job prints. Lines wait in memory until the run's folder may be written."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._waiting = [f"\n{time.strftime('%Y-%m-%d %H:%M:%S')}"]

    def open(self, path: Path) -> None:
        self._path = path if distributed.rank() == 0 else None
        self.write()

    def write(self, *lines: object) -> None:
        self._waiting += map(str, lines)
        if self._path:
            with (
                suppress(OSError),
                self._path.open("a", encoding="utf-8") as file,
            ):  # a save reports a full disk
                print(printable_lines("\n".join(self._waiting)), file=file)
                self._waiting = []


@contextmanager
def text_log() -> Iterator[TextLog]:
    log = TextLog()
    console.listeners.append(log.write)
    try:
        yield log
    except BaseException as error:
        log.write(f"{type(error).__name__}: {error}")
        raise
    finally:
        console.listeners.remove(log.write)


class Monitor:
    """Logs the losses. They stay on the device until `log` reads them, since a read waits for the GPU."""

    def __init__(self, logs: Path, config: Config, done: int = 0) -> None:
        """Start after `done` steps. TensorBoard hides what an earlier job logged beyond them."""
        first = distributed.rank() == 0
        self._writer = SummaryWriter(str(logs), purge_step=done + 1) if first else None
        self._config, self._done, self._last_loss = config, done, math.nan
        self._terms = [part.name for part in config.loss.parts.values()]
        self._pending: list[dict[str, Tensor]] = []
        self._started = self._logged = time.perf_counter()

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    def record(self, losses: dict[str, Tensor]) -> None:
        self._pending.append({name: value.detach() for name, value in losses.items()})

    def log(self, step: int, lr: float) -> None:
        history = {
            name: torch.stack([losses[name] for losses in self._pending]).float().cpu()
            for name in self._pending[0]
        }
        count = len(self._pending)
        self._check_finite(history, step - count + 1)
        now = time.perf_counter()
        clips = count * self._config.batch.subjects * self._config.batch.sequences
        scalars = {name: values.mean().item() for name, values in history.items()}
        scalars |= {"learning_rate": lr, "clips_per_second": clips / (now - self._logged)}
        for name, value in scalars.items():
            self.plot(f"train/{name}", value, step)
        terms = "  ".join(f"{name} {scalars[name]:.3f}" for name in ("loss", *self._terms))
        console.print(
            f"step {step}/{self._config.steps}  {terms}  {scalars['clips_per_second']:.0f} clips/s  "
            f"ETA {duration(self.elapsed * (self._config.steps - step) / (step - self._done))}"
        )
        self._pending, self._logged = [], now

    def _check_finite(self, history: dict[str, Tensor], first_step: int) -> None:
        for index, loss in enumerate(history["loss"].tolist()):
            if not math.isfinite(loss):
                terms = ", ".join(f"{name} {history[name][index]:.3g}" for name in self._terms)
                before = (
                    f"{self._last_loss:.3g} a step before" if math.isfinite(self._last_loss) else "its first"
                )
                raise NotFinite(f"the loss is not finite at step {first_step + index} ({terms}; {before})")
            self._last_loss = loss

    def plot(self, name: str, value: float, step: int) -> None:
        if self._writer:
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        if self._writer:
            self._writer.close()
