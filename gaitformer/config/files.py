"""Reads and writes settings: presets, users' YAML files, and overrides from the command line."""

import json
from dataclasses import asdict, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args

import yaml
from jsonargparse import ArgumentError, ArgumentParser

from gaitformer.config.schema import Config
from gaitformer.config.settings import describe_settings, unknown_setting
from gaitformer.errors import InputError

_PRESETS = Path(__file__).with_name("presets")
_MAX_FILE_BYTES = 2**16


class _TextLoader(yaml.BaseLoader):
    """Leaves each value as text for its setting's type to read: YAML would take subject 063 for octal 51."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in mapping if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{repeated[0]!r} is given twice")
        return mapping

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("aliases are not supported")  # a few nested ones would fill the memory
        return super().compose_node(parent, index)


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.yaml"))


def load_config(source: str | Path, overrides: dict[str, str] | None = None) -> Config:
    """Read a preset or a YAML file, then apply overrides such as {"model.blocks": "4"}.

    A file may name a preset as `base`. What neither sets is the paper's recipe for CASIA-B. A path in a file
    is relative to that file.
    """
    return override(Config(), _with_bases(source) | (overrides or {}))


def _with_bases(source: str | Path) -> dict[str, Any]:
    settings = _read(source)
    if (base := settings.pop("base", None)) is None:
        return settings
    if base not in preset_names():
        raise InputError(f"{source}: base must be one of {', '.join(preset_names())}, got {base!r}")
    return _with_bases(base) | settings


def override(config: Config, settings: dict[str, Any]) -> Config:
    """`config` with other values, each given as text under its dotted name."""
    settings = dict(settings)
    known = describe_settings()
    for section in {name.rpartition(".")[0] for name in known} - {""}:
        if settings.pop(section, "") != "":  # it is empty once its last line is commented out
            raise InputError(f"{section} must hold indented settings as `name: value`")
    if unknown := settings.keys() - known.keys():
        raise unknown_setting(min(unknown))

    values = asdict(config)
    for name, text in settings.items():
        section, _, key = name.rpartition(".")
        try:
            verbatim = known[name].expected.startswith("text") and isinstance(text, str)
            (values[section] if section else values)[key] = (
                text if verbatim else _parser(known[name].kind).parse_object({"value": _decimal(text)}).value
            )
        except ArgumentError:
            raise InputError(f"{name} must be {known[name].expected}, got {text!r}") from None
    return Config(**{field.name: _construct(field.type, values[field.name]) for field in fields(Config)})


def _decimal(value: Any) -> Any:
    """010 is ten. Releases of jsonargparse differ on whole numbers with leading zeros."""
    if isinstance(value, list):
        return list(map(_decimal, value))
    return (value.lstrip("0") or "0") if isinstance(value, str) and value.isdecimal() else value


@cache
def _parser(kind: Any) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=kind, required=type(None) not in get_args(kind))
    return parser


def _construct(kind: Any, value: Any) -> Any:
    return kind(**value) if is_dataclass(kind) and isinstance(kind, type) else value


def dump_config(config: Config) -> str:
    return yaml.safe_dump(asdict(config), sort_keys=False)


def parse_config(text: str, path: Path) -> Config:
    """What `dump_config` gave, as kept in the file at `path`."""
    return override(Config(), dotted_settings(_load(text, path), path))


def flatten_config(config: Config) -> dict[str, Any]:
    return _flatten(asdict(config))


def config_texts(config: Config) -> dict[str, str]:
    """Every setting, as the command line takes it."""
    return {name: x if isinstance(x, str) else json.dumps(x) for name, x in flatten_config(config).items()}


def _read(source: str | Path) -> dict[str, Any]:
    path = _PRESETS / f"{source}.yaml" if source in preset_names() else Path(source)
    if not path.is_file():
        raise InputError(f"{source} is neither a file nor a preset ({', '.join(preset_names())})")
    return dotted_settings(read_yaml(path), path)


def read_yaml(path: Path) -> Any:
    """Mappings, lists and text."""
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(f"{path} is over {_MAX_FILE_BYTES >> 10} KiB, too large for a file of settings")
    return _load(path.read_bytes(), path)


def _load(text: bytes | str, path: Path) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def dotted_settings(content: Any, path: Path) -> dict[str, Any]:
    """A mapping from the file at `path`, under dotted names."""
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold settings as `name: value`")
    settings = _flatten(content)
    if (partition := settings.get("split.partition")) and isinstance(partition, str):
        settings["split.partition"] = str(path.parent / partition)
    return settings


def _flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        added = _flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
        if repeated := flat.keys() & added.keys():
            raise InputError(f"{min(repeated)!r} is given twice")
        flat |= added
    return flat
