"""Reads an ablation grid: a YAML file that names each variant, with the settings that it changes."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gaitformer.config.files import dotted_settings, load_config, read_yaml
from gaitformer.config.schema import Config
from gaitformer.config.settings import unused_settings
from gaitformer.errors import InputError
from gaitformer.runtime.outputs import PathLike

_GRIDS = Path(__file__).parent / "grids"
_NAME = re.compile(r"\w([\w .+=-]{0,62}[\w+])?")  # it becomes a folder


@dataclass(frozen=True)
class Variant:
    name: str
    config: Config


def grid_names() -> list[str]:
    return sorted(path.stem for path in _GRIDS.glob("*.yaml"))


def read_grid(source: str, base: PathLike | Config, common: dict[str, Any]) -> list[Variant]:
    """Read a built-in grid or a file, and build every variant's config, so that a mistake shows at once.

    A variant starts from the preset or file `base`, then takes the `common` settings, then its own.
    """
    path = _GRIDS / f"{source}.yaml" if source in grid_names() else Path(source)
    if not path.is_file():
        raise InputError(f"{source} is neither a file nor a grid ({', '.join(grid_names())})")
    content = read_yaml(path)
    if not isinstance(content, dict) or not all(isinstance(x, dict) or x == "" for x in content.values()):
        raise InputError(f"{path} must hold variants, each as `name: {{setting: value, ...}}`")
    if len({name.casefold() for name in content}) < len(content) or not content:
        raise InputError(f"{path} must name at least one variant, and no two that differ only in case")
    start = base if isinstance(base, Config) else str(base)
    load_config(start, common)
    return [_variant(name, own or {}, path, start, common) for name, own in content.items()]


def _variant(name: str, own: object, path: Path, base: str | Config, common: dict[str, Any]) -> Variant:
    from gaitformer.training.starting import check_config  # the command's help needs no torch

    try:
        if not _NAME.fullmatch(name) or name.casefold().startswith("results."):
            raise InputError("a name has up to 64 letters, digits, spaces and -+=._, and is not results.*")
        given = dotted_settings(own, path)
        if "seed" in given:
            raise InputError("seeds are given with --seeds")
        config = load_config(base, common | given)
        if idle := given.keys() & unused_settings(config).keys():
            raise InputError(f"{min(idle)} has no effect, since none of this model's parts takes it")
        check_config(config)
    except InputError as error:
        raise InputError(f"{path}: variant {name!r}: {error}") from None
    return Variant(name, config)
