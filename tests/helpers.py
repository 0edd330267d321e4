"""Each function imports what it needs, so that the kernel tests run with torch, triton and pytest alone."""

import re
from functools import partial

TINY_SETTINGS = {
    "steps": "4",
    "log_every": "2",
    "test_frames": "6",
    "model.stages": "[[4], [8], [12]]",
    "model.bands": "[2, 1]",
    "model.heads": "2",
    "model.ffn_width": "16",
    "model.embedding_dim": "8",
    "model.classes": "4",
    "split.train": "001-004",
    "split.test": "005-007",
    "batch.subjects": "2",
    "batch.sequences": "2",
    "batch.frames": "6",
}
# Options that make any preset tiny, and leave its split alone.
_SHRUNK = {name: value for name, value in TINY_SETTINGS.items() if not re.match("split|model.classes", name)}
SHRINK = [
    f"--{name}={value}"
    for name, value in (
        _SHRUNK | {"steps": 2, "test_frames": 3, "model.stem_stride": 2, "model.blocks": 1}
    ).items()
]


def tiny_config(**overrides):
    """Settings that fit the `walkers` fixture. Write `model__tokens=2` for model.tokens."""
    from gaitformer.config.files import load_config

    extra = {name.replace("__", "."): str(value) for name, value in overrides.items()}
    return load_config("demo", TINY_SETTINGS | extra)


def read_subjects(root, subjects):
    from gaitformer.config.split import subject_numbers
    from gaitformer.data.source import open_dataset

    wanted = subject_numbers(subjects)
    with open_dataset(root) as dataset:
        return dataset.read(
            [index for index, label in enumerate(dataset.labels) if int(label.subject) in wanted]
        )


def gaitformer(*arguments):
    from gaitformer.cli.main import main

    try:
        return main(list(map(str, arguments)))
    except SystemExit as stop:
        return stop.code


def relative_error(got, expected):
    return ((got - expected).norm() / expected.norm()).item()


def run_cells_here(cells, work, jobs):
    """An ablation's runs without a process for each, which takes longer to start than a tiny run lasts."""
    from gaitformer.runtime.console import exit_status

    return [cell for cell in cells if exit_status(partial(work, cell, 0))]


def break_kernel(monkeypatch, name, faulty):
    """As a wrong kernel would, this spares fp64, in which `fuse` checks its rules on PyTorch's operations."""
    import gait_kernels

    right = getattr(gait_kernels, name)

    def chosen(first, *others, **options):
        return (right if first.itemsize == 8 else partial(faulty, right))(first, *others, **options)

    monkeypatch.setattr(gait_kernels, name, chosen)
