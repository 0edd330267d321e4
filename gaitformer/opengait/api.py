"""`gaitformer.import_opengait`: from a checkpoint and its YAML file to a run folder."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gaitformer.config.files import read_settings_file
from gaitformer.config.settings import Layer, resolve
from gaitformer.errors import InputError, check_exists
from gaitformer.opengait.configs.keys import read_keys
from gaitformer.opengait.configs.translation import translate
from gaitformer.runs.folder import check_unused
from gaitformer.runtime.console import console
from gaitformer.runtime.outputs import PathLike, lock_folder

if TYPE_CHECKING:
    from gaitformer.runs.run import Run


def import_opengait(
    checkpoint: PathLike, *, config: PathLike, out: PathLike, partition: PathLike | None = None
) -> "Run":
    """Turn a checkpoint of OpenGait into a run, as `gaitformer import` does. Nothing in the file is run.

    Args:
        checkpoint: A .pt file of GaitSet, GaitPart, GaitGL, GaitBase or DeepGaitV2.
        config: The OpenGait YAML file that it was trained with.
        out: The run's folder.
        partition: The partition file that it was trained with, if that is not where `config` says.

    Returns:
        The run, with its `.model`, `.config` and `.step`. It also serves as the path of its folder.

    Example:
        run = gaitformer.import_opengait("GaitBase-60000.pt", config="gaitbase.yaml", out="runs/gaitbase")
        print(gaitformer.evaluate(run, data="CASIA-B-pkl").rank1["NM"])
    """
    source, yaml, folder = Path(checkpoint), Path(config), Path(out)
    check_exists(source, yaml, given := Path(partition) if partition else None)
    check_unused(folder)
    if not (keys := read_keys(read_settings_file(yaml), yaml)):
        raise InputError(f"{yaml} is not an OpenGait config: it has no section such as model_cfg")
    settings, data, refused = translate(keys, yaml)

    # torch takes seconds to import, so wrong paths and keys are refused first.
    from gaitformer.opengait.subjects import training_subjects
    from gaitformer.opengait.weights import load_weights, read_checkpoint
    from gaitformer.runs import run as runs

    subjects = training_subjects(data, given, settings.get("model.classes", 0))
    chosen = replace(resolve(Layer(settings)), split=subjects.split)
    state, step = read_checkpoint(source)
    load_weights(model := runs.build_model(chosen), state, source, yaml)

    runs.check_partition_free(folder, subjects.partition)
    folder.mkdir(parents=True, exist_ok=True)
    with lock_folder(folder):
        check_unused(folder)
        runs.save_weights(folder, model, step, subjects.seen)
        if subjects.partition:
            runs.save_partition(folder, subjects.partition)
        runs.save_config(folder, chosen)
    console.print(f"Imported {model.description}: {model.count_parameters():,} parameters, at step {step:,}.")
    console.print(subjects.summary)
    for line in refused:
        console.print(f"Left out of the run's training settings, which only --init uses: {line}.")
    console.print(f"The run is in {folder}")
    return runs.load_run(folder)
