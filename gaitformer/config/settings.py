"""A config as a flat list of dotted names, and the way from layers of such settings back to a config."""

import json
from dataclasses import MISSING, Field, fields, is_dataclass, replace
from difflib import get_close_matches
from functools import cache
from typing import Any, Literal, NamedTuple, get_args, get_origin

from gaitformer import registry
from gaitformer.config.schema import Config
from gaitformer.config.sections import Section, spellings
from gaitformer.errors import InputError, UnknownSetting
from gaitformer.registry import REQUIRED, Part, Setting

SECTIONS: dict[str, Any] = {x.name: x.type for x in fields(Config) if is_dataclass(x.type)}
_EXPECTED: dict[Any, str] = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class Layer(NamedTuple):
    """The settings of one source, under dotted names. Values are text, as typed, or have their own types."""

    settings: dict[str, Any]
    is_preset: bool = False


class _Given(NamedTuple):
    """A value for a part's setting. Until a part takes it, `slot` is None and `argument` is as spelled."""

    value: Any
    section: str
    argument: str
    slot: str | None = None
    owner: Any = None  # the part that filled the slot when the value was given
    quiet: bool = False


def _own_fields(section: Any) -> list[Field[Any]]:
    return [x for x in fields(section) if not (x.kw_only or is_dataclass(x.type))]


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


@cache
def own_settings() -> dict[str, Setting]:
    """The settings that belong to no registered part."""
    return {
        f"{prefix}{x.name}": Setting(x.type, _default(x), registry.documented(section).get(x.name, ""))
        for prefix, section in {"": Config, **{f"{name}.": x for name, x in SECTIONS.items()}}.items()
        for x in _own_fields(section)
    }


def _choices(section: Any) -> dict[str, str]:
    """The kind of part that each of a section's choosing settings names."""
    return {x.name: x.metadata["kind"] for x in fields(section) if x.metadata}


def known_parts() -> dict[tuple[str, str], list[Part]]:
    """For each section and slot, the registered parts that can fill it. The slot "" takes any number."""
    slots = {(name, slot): kind for name, x in SECTIONS.items() for slot, kind in _choices(x).items()}
    slots |= {(name, ""): x.ADDS for name, x in SECTIONS.items() if getattr(x, "ADDS", None)}
    return {place: [Part(kind, name) for name in registry.names(kind)] for place, kind in slots.items()}


def resolve(*layers: Layer) -> Config:
    """The config in which each layer overrides those before it, and the defaults fill the rest.

    A part's setting stays with the part that it was given for. So choosing another backbone drops the
    settings of the one that it replaces, unless both derive from one class.
    """
    own: dict[str, Any] = {}
    added: dict[str, dict[str, float]] = {name: {} for name in SECTIONS}
    given: list[_Given] = []
    for layer in layers:
        rest = {}
        for spelled, value in layer.settings.items():
            name = (
                spelled.removesuffix(".name") if spelled.removesuffix(".name") in own_settings() else spelled
            )
            section, _, key = name.partition(".")
            adds = getattr(SECTIONS.get(section), "ADDS", None)
            if setting := own_settings().get(plain := name.replace("-", "_")):
                own[plain] = parse_setting(name, setting, value)
            elif name in SECTIONS:
                if value != "":  # it is empty once its last line is commented out
                    raise InputError(f"{name} must hold indented settings as `name: value`")
            elif adds and (part := key.removesuffix(".weight")) in registry.names(adds):
                added[section][part] = parse_setting(name, Setting(float, 0, ""), value)
            else:
                rest[name] = value
        outline = _outline(own, added)
        given += [_bind(outline, name, value, layer.is_preset) for name, value in rest.items()]

    sections = {}
    for name, kind in SECTIONS.items():
        values = {x.name: own[f"{name}.{x.name}"] for x in _own_fields(kind) if f"{name}.{x.name}" in own}
        chosen = getattr(outline, name)
        if isinstance(chosen, Section):
            values |= _part_values(name, chosen, [x for x in given if x.section == name])
        sections[name] = replace(chosen, **values)
    return Config(**{name: x for name, x in own.items() if "." not in name}, **sections)


def _outline(own: dict[str, Any], added: dict[str, dict[str, float]]) -> Config:
    """A config that has its parts chosen, and defaults for all else."""
    sections = {}
    for name, kind in SECTIONS.items():
        chosen = {slot: own[f"{name}.{slot}"] for slot in _choices(kind) if f"{name}.{slot}" in own}
        switched_on = {part: number for part, number in added[name].items() if number}
        sections[name] = kind(**chosen, **({"added": switched_on} if switched_on else {}))
    return Config(**sections)


def _bind(outline: Config, name: str, value: Any, quiet: bool) -> _Given:
    section, _, key = name.partition(".")
    chosen, key = getattr(outline, section, None), key.replace("-", "_")
    owners = chosen.owners(key) if isinstance(chosen, Section) else []
    if len(owners) > 1:
        full = " or ".join(f"{section}.{slot}.{argument}" for slot, argument in owners)
        raise InputError(f"{name} could mean several settings; write {full}")
    if isinstance(chosen, Section) and owners:
        slot, argument = owners[0]
        return _Given(value, section, argument, slot, chosen.choose()[slot].thing)
    slot = key.partition(".")[0]
    if isinstance(chosen, Section) and "." in key and slot in _choices(chosen) and slot in chosen.values:
        part = chosen.choose()[slot]
        has = f"has the settings {', '.join(part.settings)}" if part.settings else "has no settings"
        raise UnknownSetting(name, f"the {part.kind} {part.name} {has}")
    if f"{section}.{key}" not in _all_spellings():
        raise unknown_setting(name)
    return _Given(value, section, key, quiet=quiet)


def unknown_setting(name: str) -> UnknownSetting:
    is_near_own = "." not in name and get_close_matches(name, own_settings(), cutoff=0.8)
    known = list(own_settings()) if is_near_own else _all_spellings()  # listing the parts imports torch
    close = [x for x in known if x.endswith(f".{name}")] or get_close_matches(name, known, n=1)
    hint = f"did you mean {min(close, key=len)!r}?" if close else "`gaitformer train --help-all` lists them."
    if adds := getattr(SECTIONS.get(name.partition(".")[0]), "ADDS", None):
        hint += f" The known ones are {', '.join(registry.names(adds))}, and --plugin loads your own."
    return UnknownSetting(name, hint)


def _all_spellings() -> list[str]:
    names = list(own_settings())
    for (section, slot), parts in known_parts().items():
        for part in parts:
            names += [] if slot else [f"{section}.{part.name}"]
            names += [
                f"{section}.{x}" for y in part.settings for x in spellings(slot or part.name, part.name, y)
            ]
    return sorted(names)


def _part_values(name: str, section: Section, given: list[_Given]) -> dict[str, Any]:
    parts, unused = section.choose(), {}
    values: dict[str, dict[str, Any]] = {slot: {} for slot in parts}
    for x in given:
        if x.slot is None:
            owners = section.owners(x.argument)[:1]
            if not (owners or x.quiet or x.value in ("auto", [], "[]")):
                _refuse_if_essential(x, section)
                unused[x.argument] = x.value
        else:
            part = parts.get(x.slot)
            stays = part and (getattr(section, x.slot, None) == "auto" or _related(part.thing, x.owner))
            owners = [(x.slot, x.argument)] if part and stays and x.argument in part.settings else []
        for slot, argument in owners:
            setting = parts[slot].settings[argument]
            values[slot][argument] = parse_setting(_short(name, section, slot, argument), setting, x.value)
    for slot, part in parts.items():
        for argument, setting in part.settings.items():
            if setting.default is REQUIRED and argument not in values[slot]:
                filled = ", ".join(registry.KINDS[part.kind].given.split()) or "none"
                raise InputError(
                    f"{name}.{slot}.{argument} needs a value. The arguments that we fill in: {filled}"
                )
    return {"values": values, "unused": unused}


def _refuse_if_essential(given: _Given, section: Section) -> None:
    """Refuse a setting that switches on a feature which the chosen part lacks. An unused size may stay."""
    for (name, slot), parts in known_parts().items():
        able = [
            x for x in parts if name == given.section and given.argument in getattr(x.thing, "essential", ())
        ]
        setting = able and able[0].settings[given.argument]
        if setting and parse_setting(given.argument, setting, given.value) not in (setting.default, "none"):
            needed, chosen = " or ".join(x.name for x in able), section.choose()[slot].name
            raise InputError(
                f"{name}.{given.argument} {given.value} needs {name}.{slot} {needed}, not {chosen}"
            )


def _related(first: Any, second: Any) -> bool:
    """Whether two parts are one, or share a base class other than PyTorch's and Python's."""
    shared = set.intersection(*(set(getattr(x, "__mro__", [x])) for x in (first, second)))
    return first is second or any(x.__module__.partition(".")[0] not in ("torch", "builtins") for x in shared)


def parse_setting(name: str, setting: Setting, value: Any) -> Any:
    from jsonargparse import ArgumentError  # a config that is built in Python needs torch alone

    if setting.type is str and not isinstance(value, list):
        return str(value)
    try:
        return _parser(setting.type).parse_object({"value": _decimal(value)}).value
    except ArgumentError:
        raise InputError(f"{name} must be {_expected(setting)}, got {value!r}") from None


def _expected(setting: Setting) -> str:
    if get_origin(setting.type) is Literal:
        return f"one of {', '.join(map(str, get_args(setting.type)))}"
    simple = [text for kind, text in _EXPECTED.items() if setting.type in (kind, kind | None)]
    return simple[0] if simple else f"a value of the type {setting.type}, with lists written as [16,8]"


def _decimal(value: Any) -> Any:
    """Strip leading zeros, so that 010 is ten in every release of jsonargparse."""
    if isinstance(value, list | tuple):
        return list(map(_decimal, value))
    return (value.lstrip("0") or "0") if isinstance(value, str) and value.isdecimal() else value


@cache
def _parser(kind: Any) -> Any:
    from jsonargparse import ArgumentParser

    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=kind, required=type(None) not in get_args(kind))
    return parser


def _usual(part: Part, argument: str, is_one_of_many: bool) -> str:
    return f"{part.name.replace('-', '_')}_{argument}" if is_one_of_many and "_" not in argument else argument


def _short(name: str, section: Section, slot: str, argument: str) -> str:
    """The usual spelling of a part's setting: model.blocks, loss.arcface_scale, model.backbone.heads."""
    short = _usual(section.choose()[slot], argument, bool(section.ADDS))
    is_clear = len(section.owners(short)) == 1 and f"{name}.{short}" not in own_settings()
    return f"{name}.{short}" if is_clear else f"{name}.{slot}.{argument}"


def flatten_config(config: Config) -> dict[str, Any]:
    """Every setting under its dotted name. `resolve` makes the same config of them."""
    flat = {x.name: getattr(config, x.name) for x in _own_fields(config)}
    for name in SECTIONS:
        section = getattr(config, name)
        flat |= {f"{name}.{x.name}": getattr(section, x.name) for x in _own_fields(section)}
        if isinstance(section, Section):
            flat |= {f"{name}.{part}": number for part, number in section.added.items()}
            for slot, values in section.values.items():
                flat |= {_short(name, section, slot, argument): x for argument, x in values.items()}
    return flat


def unused_settings(config: Config) -> dict[str, Any]:
    """Return the settings that the user gave for parts that the config does not choose."""
    return {f"{x}.{key}": y for x in SECTIONS for key, y in getattr(getattr(config, x), "unused", {}).items()}


def differences(before: Config, after: Config) -> dict[str, tuple[Any, Any]]:
    """Both values of each setting that differs. One that a side lacks is "unset" there."""
    old, new = flatten_config(before), flatten_config(after)
    pairs = {name: (old.get(name, "unset"), new.get(name, "unset")) for name in old | new}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def describe_settings(ours: bool = True) -> str:
    """List every setting with its default, for `--help-all`. Without `ours`, only those of plugins."""
    lines = [f"  --{name}  {_described(x)}" for name, x in own_settings().items() if ours]
    for (section, slot), parts in known_parts().items():
        for part in parts:
            # The losses that can fill the classifier's slot are listed under their own names.
            if slot == "classifier" or (part.is_ours and not ours):
                continue
            summary = (part.thing.__doc__ or "").partition("\n")[0]
            option = f"{slot} {part.name}" if slot else f"{part.name} NUMBER"
            lines += ["", f"  --{section}.{option}  {summary}"]
            for argument, x in part.settings.items():
                lines += [f"      --{section}.{_usual(part, argument, not slot)}  {_described(x)}"]
    return "\n".join(lines)


def _described(setting: Setting) -> str:
    default = "required" if setting.default is REQUIRED else f"default: {json.dumps(setting.default)}"
    return f"{setting.help} ({default})"
