"""Trains the `casiab` preset with the fused path for as long as there is time, and scores it."""

import json
import os
import subprocess
import sys
import time
from contextlib import closing
from operator import call
from pathlib import Path

from bench.commands import gaitformer, time_command, training_options, write_store
from bench.plan import Plan
from bench.record import Recorder
from bench.workers import Failed

_SCORING_SECONDS = 60
_MARGIN = 0.85  # saves and start-up are not in the measured rate


def open_store(plan: Plan, data: Path | None) -> Path:
    """`data` as a store. A rehearsal may have none, and takes synthetic walkers."""
    from gaitformer.data.store import is_store

    if data is None:
        return write_store(plan)
    if not is_store(data) and not (plan.scratch / "prepared").exists():
        gaitformer("prepare", data, plan.scratch / "prepared")
    return data if is_store(data) else plan.scratch / "prepared"


def _steps_that_fit(plan: Plan, store: Path) -> int:
    """The learning rate's schedule needs the number beforehand, so a short run measures the rate."""
    from gaitformer.config.files import load_config

    tiny, preset = plan.size == "tiny", load_config("casiab")
    options = [*training_options(plan), "--fused", "--data", store, "--out", plan.scratch / "short"]
    with closing(plan.start(call)) as worker:
        arguments = ["train", *options, "--steps", 6 if tiny else 60]
        timing = worker.call(2 * plan.patience, "__call__", time_command, arguments, plan.setup.device)
    clips = _MARGIN * timing.clips_per_second * (plan.deadline - time.monotonic() - _SCORING_SECONDS)
    return max(
        1, min(20 if tiny else preset.steps, int(clips / preset.batch.subjects / preset.batch.sequences))
    )


def _command(plan: Plan, until: float, *arguments: object) -> None:
    """At the time `until` it gets SIGTERM, on which training saves."""
    assert plan.log is not None
    command = [
        sys.executable,
        "-m",
        "gaitformer",
        *map(str, arguments),
        "--fused",
        f"--device={plan.setup.device}",
    ]
    with plan.log.open("ab") as log:
        process = subprocess.Popen(command, env=os.environ | plan.environment, stdout=log, stderr=log)
    try:
        if process.wait(max(0, until - time.monotonic())):
            raise Failed(f"`gaitformer {arguments[0]}` failed; the log says why")
    except subprocess.TimeoutExpired:
        process.terminate()
        try:
            process.wait(15)
        except subprocess.TimeoutExpired:
            raise Failed(f"`gaitformer {arguments[0]}` hung, and was stopped") from None
    finally:
        process.kill()


def train_and_score(
    plan: Plan, record: Recorder, data: Path | None, run: Path | None, steps: int | None
) -> None:
    """A `run` that exists is continued, to `steps` or to the number that it began with."""
    from gaitformer.training.checkpoint import read_header

    store, run, results = (
        open_store(plan, data),
        run or plan.scratch / "trained",
        plan.scratch / "scores.json",
    )
    saved = read_header(run)
    steps = steps or (saved.config.steps if saved else _steps_that_fit(plan, store))
    start, options = time.monotonic(), [*training_options(plan), "--data", store, "--out", run, "--resume"]
    _command(plan, plan.deadline - _SCORING_SECONDS, "train", *options, "--steps", steps)
    seconds = time.monotonic() - start
    _command(plan, plan.deadline, "eval", run, "--data", store, "--json", results)
    if not results.exists():
        raise Failed("`gaitformer eval` ran out of time")
    scores = json.loads(results.read_bytes())
    record.add(
        "training", {"synthetic": data is None, "planned_steps": steps, "seconds": seconds, "scores": scores}
    )
