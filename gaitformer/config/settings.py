"""The schema seen as a flat list of dotted names, for help texts and error messages."""

import re
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from typing import Any, NamedTuple, get_args

from gaitformer.config.schema import Config
from gaitformer.errors import InputError

_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number such as 0.001",
    int | None: "a whole number",
    float | None: "a number such as 0.3",
    str: "text such as 001-074",
    list[int]: "a list such as [16,8]",
    list[list[int]]: "a list of lists such as [[32,32],[64]]",
}


class Setting(NamedTuple):
    kind: Any
    expected: str
    help: str


def describe_settings(section: Any = Config, prefix: str = "") -> dict[str, Setting]:
    helps = dict(re.findall(r"^ +(\w+): (.+)$", section.__doc__ or "", re.MULTILINE))
    settings: dict[str, Setting] = {}
    for field in fields(section):
        kind: Any = field.type
        if is_dataclass(kind):
            settings |= describe_settings(kind, f"{field.name}.")
        else:
            expected = _EXPECTED.get(kind) or f"one of {', '.join(get_args(kind))}"
            settings[prefix + field.name] = Setting(kind, expected, helps.get(field.name, ""))
    return settings


def unknown_setting(name: str) -> InputError:
    known = describe_settings()
    close = [full for full in known if full.endswith(f".{name}")] or get_close_matches(name, known, n=1)
    hint = f"did you mean {close[0]!r}?" if close else "`gaitformer train --help` lists them all"
    return InputError(f"unknown setting {name!r}; {hint}")
