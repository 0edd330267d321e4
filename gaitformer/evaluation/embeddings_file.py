"""Reads and writes embeddings files: a .npz with `embeddings` [N, parts, dim] and arrays of labels."""

import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gaitformer.errors import InputError, check_format
from gaitformer.masks.sequence import Label, clean_name
from gaitformer.runtime.outputs import EMBEDDINGS, PathLike, writing

FORMAT_VERSION = 1
_FIELDS = ("subjects", "conditions", "views", "paths")
_EXTRAS = ("sampling", "weights", "frames", "trained_on", "digests", "mirrored", "times", "format_version")
_DIGITS = {"conditions": 2, "views": 3}  # as in OU-MVLP, for labels that were saved as numbers


class Embeddings(NamedTuple):
    """Embeddings with their labels, and a record of how they were made."""

    values: Tensor  # [N, parts, dim]
    labels: list[Label]
    sampling: str
    weights: str = ""  # the digest of the model that made them, if known
    frames: list[int] | None = None  # each sequence's length before sampling, if known
    trained_on: list[str] | None = None  # the subjects in `labels` that the model was trained on, if known
    digests: list[str] | None = None  # of each sequence's aligned frames, by which `enroll` knows it
    mirrored: Tensor | None = None  # [N, parts, dim] of the mirror images; NaN where none was embedded
    times: Tensor | None = None  # [N, 2]: a walk's start and end in its video, in seconds; NaN for no video

    def rows(self, indices: list[int]) -> "Embeddings":
        """Return the embeddings of these sequences alone."""
        if indices == list(range(len(self.labels))):
            return self
        return self._replace(
            values=self.values[indices],
            labels=[self.labels[index] for index in indices],
            frames=self.frames and [self.frames[index] for index in indices],
            digests=self.digests and [self.digests[index] for index in indices],
            mirrored=None if self.mirrored is None else self.mirrored[indices],
            times=None if self.times is None else self.times[indices],
        )


def concatenate(sets: list[Embeddings], frames: int) -> Embeddings:
    """Join embeddings that one model made. A sequence whose length is unknown is given `frames`."""
    if len(sets := [x for x in sets if x.labels] or sets[:1]) == 1:
        return sets[0]

    def joined(tensors: list[Tensor | None]) -> Tensor | None:
        if not (shapes := [x.shape[1:] for x in tensors if x is not None]):
            return None
        pairs = zip(sets, tensors, strict=True)
        return torch.cat(
            [torch.full((len(x.labels), *shapes[0]), torch.nan) if y is None else y for x, y in pairs]
        )

    is_known = all(x.trained_on is not None for x in sets)
    return sets[0]._replace(
        values=torch.cat([x.values for x in sets]),
        labels=[label for x in sets for label in x.labels],
        frames=[length for x in sets for length in x.frames or [frames] * len(x.labels)],
        trained_on=sorted({name for x in sets for name in x.trained_on or ()}) if is_known else None,
        digests=[digest for x in sets for digest in x.digests or [""] * len(x.labels)],
        mirrored=joined([x.mirrored for x in sets]),
        times=joined([x.times for x in sets]),
    )


def write_embeddings(path: PathLike, embeddings: Embeddings) -> None:
    arrays: dict[str, Any] = {
        name: np.array([label[index] for label in embeddings.labels], str)
        for index, name in enumerate(_FIELDS)
    }
    arrays |= {"sampling": embeddings.sampling, "weights": embeddings.weights}
    if embeddings.frames is not None:
        arrays["frames"] = np.array(embeddings.frames, np.int64)
    for name, texts in (("trained_on", embeddings.trained_on), ("digests", embeddings.digests)):
        if texts is not None:
            arrays[name] = np.array(texts, str)
    for name, tensor in (("mirrored", embeddings.mirrored), ("times", embeddings.times)):
        if tensor is not None:
            arrays[name] = tensor.numpy()
    with writing(path, EMBEDDINGS) as file:
        np.savez(file, embeddings=embeddings.values.numpy(), format_version=FORMAT_VERSION, **arrays)


def read_embeddings(path: Path, may_be_empty: bool = False) -> Embeddings:
    """Read any model's embeddings file. It needs only `embeddings`, perhaps [N, dim], and `subjects`."""
    arrays = _load(path)
    check_format(path, arrays.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
    if missing := {"embeddings", "subjects"} - arrays.keys():
        raise InputError(f"{path} has no array {min(missing)!r}; expected embeddings, {', '.join(_FIELDS)}")
    values = arrays["embeddings"]
    if values.shape[:1] == (0,) and not may_be_empty:
        raise InputError(f"{path} holds no embeddings")
    if values.ndim not in (2, 3) or 0 in values.shape[1:] or values.dtype.kind not in "fiu":
        raise InputError(
            f"{path}: embeddings must be numbers [N, parts, dim], got {values.dtype} {list(values.shape)}"
        )
    columns = [
        _texts(path, name, arrays.get(name, np.full(len(values), "")), len(values)) for name in _FIELDS
    ]
    labels = [Label(s, condition.lower(), view, p) for s, condition, view, p in zip(*columns, strict=True)]
    seen: set[Label] = set()
    for label in labels:
        if label in seen and (label.path or label.view):
            raise InputError(f"{path} holds {label.path or label.key} twice")
        seen.add(label)
    values = values.astype(np.float64 if values.dtype.itemsize > 4 else np.float32, copy=False)
    frames, trained_on = arrays.get("frames", np.zeros(0)), arrays.get("trained_on")
    return Embeddings(
        torch.from_numpy(values if values.ndim == 3 else values[:, None]),
        labels,
        str(arrays.get("sampling", "not recorded")),
        str(arrays.get("weights", "")),
        frames.tolist() if frames.shape == (len(values),) and frames.dtype.kind in "iu" else None,
        None if trained_on is None else _texts(path, "trained_on", trained_on, trained_on.size),
        _texts(path, "digests", arrays["digests"], len(values)) if "digests" in arrays else None,
        _numbers(path, "mirrored", arrays, values.shape),
        _numbers(path, "times", arrays, (len(values), 2)),
    )


def _numbers(path: Path, name: str, arrays: dict[str, NDArray[Any]], shape: tuple[int, ...]) -> Tensor | None:
    if (array := arrays.get(name)) is None:
        return None
    if array.shape != shape or array.dtype not in (np.float32, np.float64):
        raise InputError(
            f"{path}: {name} must be numbers {list(shape)}, got {array.dtype} {list(array.shape)}"
        )
    return torch.from_numpy(array)


def _load(path: Path) -> dict[str, NDArray[Any]]:
    if not path.is_file():
        raise InputError(f"{path} is not a file; expected a .npz of embeddings")
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            return {name: file[name] for name in ("embeddings", *_FIELDS, *_EXTRAS) if name in file}
    except ValueError as error:  # numpy raises it for an array of objects, and for a damaged header
        advice = "save its labels with np.array(names, dtype=str)"
        raise InputError(f"{path} holds Python objects, or is damaged ({error}); {advice}") from None
    except (EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is truncated, corrupt or not a .npz file ({error})") from None


def _texts(path: Path, name: str, array: NDArray[Any], count: int) -> list[str]:
    if array.shape != (count,) or array.dtype.kind not in "USiu":
        raise InputError(f"{path}: {name} must be {count} strings, got {array.dtype} {list(array.shape)}")
    if array.dtype.kind in "iu":
        return [str(number).zfill(_DIGITS.get(name, 1)) for number in array.tolist()]
    texts = np.char.decode(array, errors="surrogateescape") if array.dtype.kind == "S" else array
    return list(map(clean_name, texts.tolist()))
