"""Trains a model on sequences, into a run folder."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch

from gaitformer.configs.schema import Config
from gaitformer.console import console, duration, track
from gaitformer.data.partitions import Partition
from gaitformer.data.sampling import BatchSampler
from gaitformer.data.sequence import Sequence
from gaitformer.devices import DTYPES, describe_path, pick_precision
from gaitformer.errors import TrainingError
from gaitformer.models.gaitformer import GaitFormer
from gaitformer.runs import LOGS, create_run, save_weights
from gaitformer.training.agreement import check_paths_agree
from gaitformer.training.batches import draw_batch, stream_batches
from gaitformer.training.monitor import Monitor
from gaitformer.training.step import Stepper, learning_rate

_CHECKED_CLIPS = 2


def initial_model(config: Config, fused: bool) -> GaitFormer:
    """The weights that training starts from. They depend on the seed, not on the path or the device."""
    torch.manual_seed(config.seed)
    return GaitFormer(config.model, fused)


def train(
    config: Config, sequences: list[Sequence], out: Path, fused: bool, device: torch.device,
    compiled: bool = False, workers: int | None = None, partition: Partition | None = None,
) -> GaitFormer:  # fmt: skip
    """Nothing is written until the data and, if `fused`, the kernels have passed their checks."""
    sampler = BatchSampler(sequences, config.batch)
    config = replace(config, model=replace(config.model, classes=len(sampler.classes)))
    precision = pick_precision(config.precision, device)
    console.print(describe_path(fused, device, precision))
    model = initial_model(config, fused).to(device)
    if fused:
        frames, numbers, _ = draw_batch(sampler, config, 0, device)
        error = check_paths_agree(model, frames[:_CHECKED_CLIPS], numbers[:_CHECKED_CLIPS], DTYPES[precision])
        console.print(f"The fused path agrees with the reference (relative error {error:.1e}).")

    create_run(out, config, partition)
    torch.backends.cudnn.benchmark = True
    stepper = Stepper(model, config, DTYPES[precision], compiled)
    if compiled:
        console.print("torch.compile builds the model during the first step, which can take minutes.")
    steps = range(1, config.steps + 1)
    workers = (2 if device.type == "cuda" else 0) if workers is None else workers
    batches = stream_batches(sampler, config, steps, device, workers)
    with closing(Monitor(out / LOGS, config)) as monitor, closing(batches):
        for step in track(steps, "Training"):
            lr = learning_rate(step, config.steps, config.optimizer)
            losses = stepper.losses(*next(batches))
            stepper.update(losses["loss"], lr)
            monitor.record(losses)
            saving = step % config.save_every == 0 or step == config.steps
            if saving or step % config.log_every == 0:
                monitor.log(step, lr)
            if saving:
                if not all(tensor.isfinite().all() for tensor in model.state_dict().values()):
                    raise TrainingError(f"the weights are not finite at step {step}, so they were not saved")
                save_weights(out, model, step)
        console.print(f"Trained {config.steps:,} steps in {duration(monitor.elapsed)}. The run is in {out}")
    return model
