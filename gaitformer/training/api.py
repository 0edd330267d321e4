"""`gaitformer.train`: from settings and a data set to a run folder."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaitformer.config.files import dotted_settings, load_config
from gaitformer.config.schema import Config
from gaitformer.errors import InputError, check_exists
from gaitformer.outputs import PathLike
from gaitformer.run_folder import CONFIG, check_run, check_unused, has_begun

if TYPE_CHECKING:
    from gaitformer.runs import Run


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
    overrides = dotted_settings(settings | ({"split.partition": str(partition)} if partition else {}))
    folder, first = Path(out), Path(init) if init else None
    check_exists(Path(data), Path(named) if (named := overrides.get("split.partition")) else None)
    resuming = resume and has_begun(folder)
    if not resuming:
        check_unused(folder)
        if first:
            check_run(first)
        elif config is None:
            raise InputError(f"--config is required{f', since {out} holds no run to resume' * resume}")

    from gaitformer import distributed  # torch takes seconds to import, so wrong paths are refused first
    from gaitformer.runs import load_run
    from gaitformer.training.checkpoint import read_header
    from gaitformer.training.data import load_training_data
    from gaitformer.training.loop import Job, run_job
    from gaitformer.training.monitor import text_log
    from gaitformer.training.starting import began_with_former, check_config

    earlier = None  # the settings of the run that this one continues
    if saved := read_header(folder) if resuming else None:
        earlier = saved.config
    elif first:
        earlier = replace(load_config(first / CONFIG), split=Config().split)
    source = config if config is None or isinstance(config, str | Config) else Path(config)
    load = partial(
        load_config, source or earlier or "", overrides, earlier.model if earlier and first else None
    )
    chosen = load(former=saved is not None and began_with_former(saved.config, load, folder))
    check_exists(Path(chosen.split.partition) if chosen.split.partition else None)
    check_config(chosen)

    with distributed.join(str(device)) as where, text_log() as log:
        sequences, people, split = load_training_data(Path(data), chosen.split, subject_level)
        job = Job(
            folder, fused, where, compile, workers, first, resume, set(overrides), other_people, profile, log
        )
        run_job(replace(chosen, split=split), sequences, job, people)
    return load_run(folder, fused)
