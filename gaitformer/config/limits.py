"""The check that a number among the settings lies within its limits."""

import math
from typing import Any

from gaitformer.errors import InputError


def require(section: Any, prefix: str, names: str, low: float, high: float = math.inf) -> None:
    """Raise InputError unless each of `names` (separated by spaces) in `section` is within the limits."""
    for name in names.split():
        value = section[name] if isinstance(section, dict) else getattr(section, name)
        if not (low <= value <= high and math.isfinite(value)):
            limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise InputError(f"{prefix}{name} must be {limits}, got {value}")
