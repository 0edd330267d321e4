"""Reads the keys of an OpenGait YAML file by their types, and keeps track of those that were never read."""

import math
import reprlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import yaml

from gaitformer.errors import InputError

_MAX_ALIASES = 20  # merging a few dozen into each other would fill the memory
_REQUIRED: Any = object()


class _Loader(yaml.SafeLoader):
    """Reads as OpenGait does: aliases are followed, and of a repeated key the last value counts."""

    aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.aliases += self.check_event(yaml.AliasEvent)
        if self.aliases > _MAX_ALIASES:
            raise yaml.YAMLError(f"it has more than {_MAX_ALIASES} aliases")
        return super().compose_node(parent, index)


def read_keys(text: bytes, path: Path) -> "Keys | None":
    """Read an OpenGait YAML file. Return None if it has no section such as `model_cfg`."""
    try:
        root = yaml.compose(text, _Loader)
        names = [key.value for key, _ in root.value] if isinstance(root, yaml.MappingNode) else []
        is_opengait = any(isinstance(name, str) and name.endswith("_cfg") for name in names)
        return Keys(yaml.load(text, _Loader)) if is_opengait else None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


class Refusal(InputError):
    """A key's value is malformed, or asks for something that we cannot do."""


class Keys:
    """One mapping of the file. A key that is absent or empty takes the default that its reader gives."""

    def __init__(self, content: dict[Any, Any], prefix: str = "") -> None:
        self._content, self._prefix = {key: x for key, x in content.items() if x is not None}, prefix
        self._empty = content.keys() - self._content.keys()
        self._read: set[Any] = set()
        self._inner: dict[str, Keys] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._content

    def refuse(self, key: str, reason: str) -> NoReturn:
        value = reprlib.repr(self._content[key]) if key in self else "not set"
        raise Refusal(f"{self._prefix}{key} is {value}, but {reason}")

    def ignore(self, keys: str) -> None:
        """Accept these keys, which are separated by spaces, because they change no result."""
        self._read.update(keys.split())

    def refuse_unread(self, inner: bool = True) -> None:
        """Refuse any key that was never read: it may be misspelt, or meant for a changed OpenGait."""
        for key in self._content:
            if key not in self._read:
                raise Refusal(f"{self._prefix}{key} is an unknown key; remove it if it changes nothing")
        for keys in self._inner.values() if inner else ():
            keys.refuse_unread()

    def value(self, key: str, default: Any = _REQUIRED) -> Any:
        self._read.add(key)
        if key not in self and default is _REQUIRED:
            self.refuse(key, "it is required")
        return self._content.get(key, default)

    def section(self, key: str) -> "Keys":
        return self._mapping(key, key, self.value(key, {}))

    def sections(self, key: str, default: Any = _REQUIRED) -> list["Keys"]:
        """Return the mappings under a key, which holds one or a list of them."""
        if not isinstance(found := self.value(key, default), list):
            return [self._mapping(key, key, found)]
        return [self._mapping(key, f"{key}[{index}]", x) for index, x in enumerate(found)]

    def _mapping(self, key: str, name: str, content: Any) -> "Keys":
        if not isinstance(content, dict):
            self.refuse(key, "it must hold indented keys as `name: value`")
        return self._inner.setdefault(name, Keys(content, f"{self._prefix}{name}."))

    def one_of(self, key: str, *supported: Any, default: Any = _REQUIRED, why: str = "") -> Any:
        if (value := self.value(key, default)) not in supported:
            names = ", ".join(str(x).lower() if isinstance(x, bool) else str(x) for x in supported)
            self.refuse(
                key, f"only {names} {'is' if len(supported) == 1 else 'are'} supported{why and ': '}{why}"
            )
        return value

    def fixed(self, **defaults: Any) -> None:
        """Accept these keys only with the values that they have in OpenGait by default."""
        for key, default in defaults.items():
            self.one_of(key, default, default=default)

    def flag(self, key: str, default: bool) -> bool:
        if (value := self.value(key, default)) not in (True, False) or key in self._empty:
            self.refuse(key, "it must be true or false, without quotes")
        return bool(value)

    def text(self, key: str, default: Any = _REQUIRED) -> str:
        if isinstance(value := self.value(key, default), dict | list | set):
            self.refuse(key, "it must be text")
        return str(value)

    def number(self, key: str, default: Any = _REQUIRED, most: float = math.inf) -> float:
        if not 0 <= (number := _number(self.value(key, default))) <= most:
            self.refuse(
                key, "it must be a number" + (f" from 0 to {most}" if most < math.inf else ", 0 or more")
            )
        return number

    def whole(self, key: str, default: Any = _REQUIRED, least: int = 1) -> int:
        if not _is_whole(number := _number(self.value(key, default)), least):
            self.refuse(key, f"it must be a whole number of at least {least}")
        return int(number)

    def wholes(self, key: str, default: Any = _REQUIRED, count: int = 0, least: int = 1) -> list[int]:
        found = self.value(key, default)
        numbers = list(map(_number, found)) if isinstance(found, list) else [math.nan]
        if not all(_is_whole(x, least) for x in numbers) or count not in (0, len(numbers)):
            wanted = f"{count} whole numbers" if count else "whole numbers"
            self.refuse(key, f"it must be a list of {wanted} of at least {least}")
        return list(map(int, numbers))


def _number(value: Any) -> float:
    """Return a value as a finite number, or else NaN. YAML reads 1e-4, which has no point, as text."""
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    return math.nan


def _is_whole(number: float, least: int) -> bool:
    return number >= least and number.is_integer()
