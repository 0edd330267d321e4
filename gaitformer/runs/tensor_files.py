"""Versioned safetensors files, for weights and checkpoints. Nothing in them can run."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from gaitformer.errors import InputError
from gaitformer.runtime.outputs import write_atomically


def write_tensors(path: Path, tensors: dict[str, Tensor], version: str, metadata: dict[str, str]) -> None:
    dense = {name: tensor.contiguous() for name, tensor in tensors.items()}
    write_atomically(path, save(dense, metadata | {"format_version": version}))


def read_tensors(path: Path, version: str, load: bool = True) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors on the CPU, if `load`, and the metadata, which has a `step`."""
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            found = metadata.get("format_version")
            if found not in (None, version):
                raise InputError(
                    f"{path} has format {found!r}, and this release reads format {version}: upgrade"
                )
            if found is None or not metadata.get("step", "").isdecimal():
                raise InputError(f"{path} was not written by `gaitformer train`")
            return {name: file.get_tensor(name) for name in names if load}, metadata
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or corrupt ({error})") from None


def first_misfit(expected: dict[str, Tensor], found: dict[str, Tensor]) -> str | None:
    """The first name that only one side has, or that has two shapes."""
    shapes = [{(name, tensor.shape) for name, tensor in side.items()} for side in (expected, found)]
    return min(shapes[0] ^ shapes[1], default=[None])[0]
