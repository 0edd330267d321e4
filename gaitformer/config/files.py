"""Reads and writes settings: presets, users' YAML files, and overrides from the command line."""

from pathlib import Path
from typing import Any

import yaml

from gaitformer.config.model import ModelConfig
from gaitformer.config.schema import Config
from gaitformer.config.settings import Layer, flatten_config, resolve, unused_settings
from gaitformer.errors import InputError
from gaitformer.opengait.configs.keys import read_keys
from gaitformer.opengait.configs.translation import training_settings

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


def load_config(
    source: str | Path | Config,
    overrides: dict[str, Any] | None = None,
    model: ModelConfig | None = None,
) -> Config:
    """Read a preset or a YAML file, ours or OpenGait's, then apply overrides like {"model.blocks": 4}.

    A file may name a preset as `base`. What neither sets is the paper's recipe for CASIA-B. A path in a file
    is relative to that file. `model` takes the place of a preset's model, before the user's own settings.
    """
    layers = [Layer(_all_settings(source))] if isinstance(source, Config) else _with_bases(source)
    if model:
        presets = [Layer(_section(x.settings, "model", False), True) for x in layers if x.is_preset]
        replacement = Layer(_section(flatten_config(Config(model=model)), "model", True))
        layers = [*presets, replacement, *layers[len(presets) :]]
    overrides = overrides or {}
    if {name.replace("-", "_") for name in overrides} & {"split.partition", "split.test_share", "split.seed"}:
        overrides = (
            dict.fromkeys(["split.partition", "split.train", "split.test"], "") | overrides
        )  # a new split
    return resolve(*layers, Layer(overrides))


def _section(settings: dict[str, Any], name: str, inside: bool) -> dict[str, Any]:
    return {key: x for key, x in settings.items() if key.startswith(f"{name}.") == inside}


def _with_bases(source: str | Path) -> list[Layer]:
    layer = Layer(_read(source), is_preset=source in preset_names())
    if (base := layer.settings.pop("base", None)) is None:
        return [layer]
    if base not in preset_names():
        raise InputError(f"{source}: base must be one of {', '.join(preset_names())}, got {base!r}")
    return [*_with_bases(base), layer]


def _all_settings(config: Config) -> dict[str, Any]:
    return flatten_config(config) | unused_settings(config)


def dump_config(config: Config) -> str:
    """Every setting, as the text of a YAML file."""
    nested: dict[str, Any] = {}
    for name, value in _all_settings(config).items():
        section, _, key = name.partition(".")
        nested[section] = nested.get(section, {}) | {key: value} if key else value
    return yaml.safe_dump(nested, sort_keys=False)


def parse_config(text: str, path: Path) -> Config:
    """Read a config from the text that `dump_config` gave. `path` is for messages."""
    return resolve(Layer(dotted_settings(_load(text, path), path)))


def _read(source: str | Path) -> dict[str, Any]:
    path = _PRESETS / f"{source}.yaml" if source in preset_names() else Path(source)
    if not path.is_file():
        raise InputError(f"{source} is neither a file nor a preset ({', '.join(preset_names())})")
    if keys := read_keys(text := read_settings_file(path), path):
        return training_settings(keys, path)
    return dotted_settings(_load(text, path), path)


def read_settings_file(path: Path) -> bytes:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(f"{path} is over {_MAX_FILE_BYTES >> 10} KiB, too large for a file of settings")
    return path.read_bytes()


def read_yaml(path: Path) -> Any:
    """Read a YAML file as nested dicts and lists, with every value as text."""
    return _load(read_settings_file(path), path)


def _load(text: bytes | str, path: Path) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def dotted_settings(content: Any, path: Path = Path("settings")) -> dict[str, Any]:
    """Flatten nested settings into dotted names. A partition file is relative to the file at `path`."""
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
