from gaitformer.configs.files import load_config
from gaitformer.data.tree import find_entries, read_entries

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


def tiny_config(**overrides):
    """Settings that fit the `walkers` fixture. Write `model__tokens=2` for model.tokens."""
    extra = {name.replace("__", "."): str(value) for name, value in overrides.items()}
    return load_config("demo", TINY_SETTINGS | extra)


def read_subjects(root, subjects):
    return read_entries(find_entries(root, subjects, "wanted"))[0]


def relative_error(got, expected):
    return ((got - expected).norm() / expected.norm()).item()
