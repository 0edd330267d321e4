"""Trains a model on sequences, into a run folder."""

import signal
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from gaitformer.config.schema import Config
from gaitformer.config.settings import unused_settings
from gaitformer.data.partitions import Partition
from gaitformer.errors import InputError, NotFinite, Stopped, TrainingError, is_out_of_memory
from gaitformer.fusion.agreement import check_paths_agree
from gaitformer.fusion.report import describe_path, has_fused_operations, left_alone
from gaitformer.masks.pipeline import Method
from gaitformer.masks.sequence import Sequence
from gaitformer.models.model import GaitModel
from gaitformer.runs.folder import LOGS, TEXT_LOG, TRACE, check_unused
from gaitformer.runs.run import Run, check_partition_free
from gaitformer.runs.seen import Seen
from gaitformer.runtime import distributed
from gaitformer.runtime.console import console, duration, track
from gaitformer.runtime.devices import DTYPES, pick_precision, repeatable, reusing_memory
from gaitformer.runtime.outputs import lock_folder
from gaitformer.runtime.profiling import stage, tracing
from gaitformer.training.batches import draw_batch, stream_batches
from gaitformer.training.checkpoint import Header, read_header, restore_checkpoint, summarise_data
from gaitformer.training.data import Validation, hold_out
from gaitformer.training.monitor import Monitor, TextLog
from gaitformer.training.replay import Replayer
from gaitformer.training.samplers import BatchSampler, build_sampler
from gaitformer.training.saving import Saver
from gaitformer.training.signals import stop_requests
from gaitformer.training.starting import (
    continued_config,
    initial_model,
    load_all_but_classifier,
    read_init,
    seen_after,
)
from gaitformer.training.step import Stepper, learning_rate

_CHECKED_CLIPS = 2


@dataclass(frozen=True)
class Job:
    """How one job runs. Unlike the settings, all of it may change when a run is resumed."""

    out: Path
    fused: bool
    device: torch.device
    compiled: bool = False
    workers: int | None = None
    init: Path | None = None
    resume: bool = False
    overridden: set[str] = field(default_factory=set)  # the settings that the command line gave
    other_people: bool = False  # the data's subjects only share their names with those of `init`
    profile: bool = False
    log: TextLog = field(default_factory=TextLog)


def run_job(
    config: Config,
    sequences: list[Sequence],
    job: Job,
    partition: Partition | None = None,
    method: Method | None = None,
) -> GaitModel:
    """Train on `sequences`, which `method` prepared. Nothing is written until all checks have passed."""
    method = method or Method()
    data = summarise_data(sequences, partition)
    config = replace(
        config, model=replace(config.model, classes=max(1, data.subjects - config.validation.subjects))
    )
    if saved := read_header(job.out) if job.resume else None:
        config = continued_config(saved, config, data, job.overridden, job.out)
        if config.split.partition:
            config = replace(config, split=replace(config.split, partition=Path(config.split.partition).name))
    labels, first = [sequence.label for sequence in sequences], None
    if job.init and not saved:
        first = read_init(job.init)
        seen = seen_after(first, job.init, config, labels, partition, method, job.other_people)
    else:
        seen = (saved and saved.seen) or Seen().then(config, labels, method)
    sequences, validation = hold_out(sequences, config, frozenset(seen.stages[-1].held_out))
    sampler = build_sampler(config, sequences)
    header = Header(saved.step if saved else 0, config, data, seen)
    _check_processes(header, job)

    with ExitStack() as held, repeatable(config.deterministic, job.device, job.fused):
        stepper = _set_up(config, sampler, job, first)
        written = partition if config.split.partition else None
        distributed.on_first(lambda: _claim(held, job.out, saved, written))
        if saved:
            console.print(f"Resuming {job.out} after step {restore_checkpoint(job.out, stepper):,}.")
        elif job.resume:
            console.print(f"{job.out} has no checkpoint yet, so the run starts at step 1.")
        saver = Saver(job.out, stepper, header)
        try:
            _run_steps(sampler, validation, saver, job, partition)
        except (NotFinite, RuntimeError, MemoryError) as error:
            raise _explained(error, saver) from None
    return stepper.model


def _check_processes(header: Header, job: Job) -> None:
    clips = header.config.batch.subjects * header.config.batch.sequences
    if distributed.size() > clips:
        raise InputError(f"{distributed.size()} processes cannot share a batch of {clips} clips")
    views = distributed.gather((header, job.fused))
    if any(view != views[0] for view in views):
        raise InputError(
            "the processes differ in their settings, data or checkpoint; all must see one run folder"
        )


def _set_up(config: Config, sampler: BatchSampler, job: Job, first: Run | None) -> Stepper:
    precision = pick_precision(config.precision, job.device)
    model = initial_model(config, job.fused).to(job.device)
    console.print("\n".join([describe_path(model, precision), *left_alone(model)]))
    console.print(f"Model: {model.description}, {model.count_parameters():,} parameters.")
    if unused := unused_settings(config):
        console.print(f"These settings have no effect, since no chosen part takes them: {', '.join(unused)}.")
    if has_fused_operations(model):
        frames, numbers, _ = draw_batch(sampler, config, 0, job.device, slice(_CHECKED_CLIPS))
        arcface = any(part.name == "arcface" for part in config.loss.parts.values())
        error = check_paths_agree(model, frames, numbers, DTYPES[precision], arcface)
        console.print(f"The fused path agrees with the reference (relative error {error:.1e}).")
    if job.init and first:
        load_all_but_classifier(model, config, first, job.init)
    if job.compiled and getattr(sampler, "fewest_frames", False):
        raise InputError("--compile needs clips of one length: leave it out, or add --batch.fewest_frames 0")
    if job.compiled:
        console.print("torch.compile builds the model during the first step, which can take minutes.")
    return Stepper(model, config, DTYPES[precision], job.compiled)


def _claim(held: ExitStack, folder: Path, saved: Header | None, partition: Partition | None) -> None:
    """Lock the folder until training ends, and make sure that no other job got there first."""
    if saved is None:
        check_unused(folder)
        check_partition_free(folder, partition)
    folder.mkdir(parents=True, exist_ok=True)
    held.enter_context(lock_folder(folder))
    if saved is None:
        check_unused(folder)
    elif read_header(folder) != saved:
        raise InputError(f"another job has just written to {folder}; resume again")


def _run_steps(
    sampler: BatchSampler, validation: Validation | None, saver: Saver, job: Job, partition: Partition | None
) -> None:
    stepper, config, done = saver.stepper, saver.header.config, saver.header.step
    steps = range(done + 1, config.steps + 1)
    workers = (2 if job.device.type == "cuda" else 0) if job.workers is None else job.workers
    with ExitStack() as stack:
        stop_requested = stack.enter_context(stop_requests())
        stack.enter_context(reusing_memory(job.device))
        saver.begin(partition)
        job.log.open(job.out / TEXT_LOG)
        monitor = stack.enter_context(closing(Monitor(job.out / LOGS, config, done)))
        batches = stack.enter_context(closing(stream_batches(sampler, config, steps, job.device, workers)))
        if distributed.size() > 2:
            stepper.settle(draw_batch(sampler, config, 0, job.device))
        traced = None
        if job.profile and steps and distributed.rank() == 0:
            traced = stack.enter_context(tracing(job.out / TRACE, len(steps)))
            console.print(f"A trace of a few steps will be in {job.out / TRACE}. Open it in Perfetto.")
        replayer = Replayer(stepper, console.print, traced=job.profile)
        for step in track(steps, "Training"):
            with stage("batch"):
                batch, lr = next(batches), learning_rate(step, config)
            stepper.seed(step)
            monitor.record(replayer.step(batch, lr))
            if traced:
                traced()
            stop, last = stop_requested(), step == config.steps
            saving = stop or last or step % config.save_every == 0
            validating = validation and (last or step % config.validation.every == 0)
            if saving or validating or step % config.log_every == 0:
                monitor.log(step, lr)
            if saving or validating:
                saver.check_finite(step)
            if validation and validating:
                score = validation.rank1(stepper.model)
                saver.keep_if_best(step, score)
                if score is not None:
                    monitor.plot("validation/rank1", score, step)
                    console.print(f"step {step}  validation rank-1 {score:.1f}  best {saver.best:.1f}")
            if saving:
                saver.save(step)
            if stop and not last:
                name = signal.Signals(stop).name
                raise Stopped(
                    f"{name}: saved step {step:,} of {config.steps:,}; continue with --resume", stop
                )
        console.print(f"Trained {len(steps):,} steps in {duration(monitor.elapsed)}. The run is in {job.out}")


def _explained(error: Exception, saver: Saver) -> Exception:
    config = saver.header.config
    if isinstance(error, NotFinite):
        precision = pick_precision(config.precision, saver.stepper.device)
        remedy = "a lower --optimizer.lr" + (
            "" if precision == "fp32" else f", or --precision fp32 for {precision}"
        )
        return TrainingError(
            f"{error}. The checkpoint of step {saver.header.step:,} is finite; --resume from it with {remedy}"
        )
    if is_out_of_memory(error):
        clips = config.micro_batch or -(-config.batch.subjects * config.batch.sequences // distributed.size())
        return TrainingError(
            f"out of memory with {clips} clips at a time. Add --resume --micro_batch {max(1, clips // 2)}, "
            "which takes fewer at a time and keeps the losses over the whole batch"
        )
    return error
