"""From an array of any numbers (probabilities, logits, labels) to grey levels from 0 to 255."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gaitformer.data.files import NotAWalk

MAX_LABELS = 32
_SAMPLED = 2**16


def sample_of(array: NDArray[Any]) -> NDArray[np.float64]:
    """Some of an array's values, the same on every call."""
    if array.size <= _SAMPLED:
        return array.astype(np.float64).ravel()
    return array.flat[np.random.default_rng(0).integers(array.size, size=_SAMPLED)].astype(np.float64)


def check_numbers(array: NDArray[Any]) -> None:
    if array.dtype.kind not in "biuf" or (array.dtype.kind == "f" and not np.isfinite(array).all()):
        raise NotAWalk(f"holds {array.dtype} values that are not all finite numbers")


def are_logits(array: NDArray[Any]) -> bool:
    """The background is below zero and the person above. Noise around a background of zero is neither."""
    if array.dtype.kind not in "if" or not (low := float(array.min())) < 0 < (high := float(array.max())):
        return False
    values = sample_of(array)
    dark = values[values <= (low + high) / 2]
    return bool(4 * np.count_nonzero(dark < 0) >= 3 * dark.size)


def to_levels(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Logits become 0 and 255, labels stay distinct, and anything else is stretched over 0 to 255."""
    if array.dtype.kind == "b" or array.dtype == np.uint8:
        return array.astype(np.uint8, copy=False)
    low, high = float(array.min()), float(array.max())
    whole = array.dtype.kind != "f" or not ((sample_of(array) % 1).any() or high <= 1 or high % 1)
    if whole and low >= 0 and high <= 255:
        return array.astype(np.uint8)
    if whole and (low >= -1 or not are_logits(array)) and len(np.unique(sample_of(array))) <= MAX_LABELS:
        labels = np.unique(array)  # such as -1 for the background, or 65535 for "void"
        if len(labels) <= MAX_LABELS:
            return labels.searchsorted(array).astype(np.uint8)
    if array.dtype.kind == "f" and low < -1 and abs(high) < 0.01:  # the logarithms of probabilities
        return to_levels(np.exp(array))
    if are_logits(array):
        return (array > 0) * np.uint8(255)
    return np.rint((array.astype(np.float32) - low) * (255 / ((high - low) or 1))).astype(np.uint8)
