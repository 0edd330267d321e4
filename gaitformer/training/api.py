"""`gaitformer.train`: from settings and a data set to a run folder."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaitformer.config.files import dotted_settings, load_config
from gaitformer.config.schema import Config
from gaitformer.errors import InputError, check_exists
from gaitformer.runs.folder import CONFIG, check_run, check_unused, has_begun
from gaitformer.runtime.outputs import PathLike

if TYPE_CHECKING:
    from gaitformer.runs.run import Run


def train(
    config: PathLike | Config | None = None,
    *,
    data: PathLike,
    out: PathLike,
    fused: bool = False,
    device: str = "auto",
    resume: bool = False,
    init: PathLike | None = None,
    partition: PathLike | None = None,
    subject_level: int | None = None,
    axes: str = "",
    other_people: bool = False,
    compile: bool = False,
    profile: bool = False,
    workers: int | None = None,
    **settings: Any,
) -> "Run":
    """Train a model, as `gaitformer train` does. Under torchrun, every process calls it.

    Args:
        config: A preset's name or a YAML file. With `resume` or `init` it defaults to that run's settings.
        data: A store that `prepare` wrote, or a source that it takes.
        out: The run's folder.
        fused: Train on the fused operations.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        resume: Continue `out` if it has begun.
        init: A run to take the architecture and the weights from, but for its classifier.
        partition: A JSON or CSV file that lists the training and the test subjects.
        subject_level: How deep the people's folders lie in `data`.
        axes: The order of the axes of the arrays in `data`, as in `read_sequence`.
        other_people: The subjects only share their names with those that `init` was trained on.
        compile: Run the model through torch.compile.
        profile: Write a trace of a few steps into the run's folder.
        workers: Threads that draw batches. By default 2 on a GPU and 0 on a CPU.
        **settings: Overrides of the config, such as `steps=500` or `model={"blocks": 2}`.

    Returns:
        The run, with its `.model`, `.config` and `.step`. It also serves as the path of its folder.

    Example:
        run = gaitformer.train("casiab-small", data="data/casia-b", out="runs/small", steps=500, fused=True)
        print(gaitformer.evaluate(run, data="data/casia-b").rank1["NM"])
    """
    if not isinstance(data, str | os.PathLike):
        raise InputError(f"data must be one path, of a store, a folder or an archive; got {data!r}")
    overrides = overrides_of(settings, partition)
    folder, first = Path(out), Path(init) if init else None
    check_exists(Path(data), Path(named) if (named := overrides.get("split.partition")) else None)
    resuming = resume and has_begun(folder)
    if not resuming:
        check_unused(folder)
    chosen = choose_config(config, overrides, folder if resuming else None, first)

    from gaitformer.masks.pipeline import Method  # torch takes seconds to import, so wrong paths come first
    from gaitformer.runs.run import load_run
    from gaitformer.runtime import distributed
    from gaitformer.training.data import load_training_data
    from gaitformer.training.loop import Job, run_job
    from gaitformer.training.monitor import text_log
    from gaitformer.training.starting import check_config

    check_exists(Path(chosen.split.partition) if chosen.split.partition else None)
    check_config(chosen)
    with distributed.join(str(device)) as where, text_log() as log:
        loaded = load_training_data(Path(data), chosen.split, subject_level, Method(axes=axes))
        job = Job(
            folder, fused, where, compile, workers, first, resume, set(overrides), other_people, profile, log
        )
        run_job(replace(chosen, split=loaded.split), loaded.sequences, job, loaded.partition, loaded.method)
    return load_run(folder, fused)


def overrides_of(settings: dict[str, Any], partition: PathLike | None) -> dict[str, Any]:
    """Return a command's settings and its partition file under dotted names."""
    return dotted_settings(settings | ({"split.partition": str(partition)} if partition else {}))


def choose_config(
    config: PathLike | Config | None, overrides: dict[str, Any], resumed: Path | None, init: Path | None
) -> Config:
    """Return the settings that `train` runs with. Without `config`, those of the run that it continues."""
    earlier: Config | None = None
    if resumed:
        from gaitformer.training.checkpoint import read_header

        earlier = saved.config if (saved := read_header(resumed)) else None
    if init and not earlier:
        check_run(init)
        earlier = replace(load_config(init / CONFIG), split=Config().split)
    source = config if config is None or isinstance(config, str | Config) else Path(config)
    if not (source := source or earlier):
        raise InputError("--config is required, since there is no run to resume or to start from")
    return load_config(source, overrides, earlier.model if earlier and init else None)
