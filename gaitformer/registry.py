"""The parts that a config can name: backbones, losses, data sets and so on. Ours register as a user's do."""

import inspect
import pkgutil
import re
import sys
from collections import abc
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module, util
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from gaitformer.errors import InputError, blaming

Thing = TypeVar("Thing")


class Kind(NamedTuple):
    homes: str  # the modules, or packages of modules, that register ours
    given: str = ""  # arguments that we pass to a part that asks for them, and that are not settings
    is_called: bool = False  # a function is the part itself, and does not build it


KINDS = {
    "architecture": Kind("gaitformer.models.backbones"),
    "backbone": Kind("gaitformer.models.backbones"),
    "temporal": Kind("gaitformer.models.temporal", "channels parts period"),
    "head": Kind("gaitformer.models.heads gaitformer.models.backbones", "channels parts classes"),
    "loss": Kind(
        "gaitformer.training.losses", "parts dim classes embeddings labels features classifier", True
    ),
    "augment": Kind("gaitformer.training.augment", "frames rng", True),
    "sampler": Kind(
        "gaitformer.training.samplers gaitformer.training.frame_samplers", "sequences batch period"
    ),
    "optimizer": Kind("gaitformer.training.optimizers gaitformer.training.sgd", "model params lr dtype"),
    "schedule": Kind("gaitformer.training.optimizers gaitformer.training.sgd", "step steps lr", True),
    "dataset": Kind("gaitformer.data.datasets"),
    "segmenter": Kind("gaitformer.video.segmenters", "frames", True),
}
_parts: dict[str, dict[str, Any]] = {kind: {} for kind in KINDS}
fusion_rules: dict[str, Any] = {}  # by `rule_name`
plugins: list[str] = []  # what `load_plugin` has loaded, for other processes to load too


def register(kind: str, name: Any) -> Callable[[Thing], Thing]:
    """Make a class or function a part that configs and the command line can name.

    Its arguments become its settings. docs/extending.md says what each kind of part takes and returns.

    Args:
        kind: "backbone", "temporal", "head", "loss", "augment", "sampler", "optimizer", "schedule", ...
            With "fusion", the function is a rule by which `fuse` runs a block: see docs/python.md.
        name: Letters, digits, "-" and "_". For "fusion", the block's class.

    Example:
        @gaitformer.register("loss", "small")
        def small(embeddings, labels, power: int = 2):  # --loss.small 0.01 --loss.small.power 4
            return embeddings.pow(power).mean()
    """
    if kind == "fusion":
        return partial(_add_rule, rule_name(name))
    if kind not in KINDS:
        raise InputError(f"there is no kind of part called {kind!r}; the kinds are {', '.join(KINDS)}")
    if not re.fullmatch(r"[\w-]+", name) or name in ("auto", "none"):
        raise InputError(f"a part's name has letters, digits, - and _, and is not auto or none; got {name!r}")

    def add(thing: Thing) -> Thing:
        home = getattr(thing, "__module__", "") or ""  # None in code that `exec` runs
        known = _parts[kind] if home.startswith("gaitformer.") else _registered(kind)
        if name in known and known[name].__module__ != home:  # a notebook's cell may run twice
            raise InputError(f"{known[name].__module__} has already registered a {kind} called {name!r}")
        known[name] = thing
        return thing

    return add


def rule_name(block: type | str) -> str:
    return block if isinstance(block, str) else f"{block.__module__}.{block.__qualname__}"


def _add_rule(name: str, rule: Thing) -> Thing:
    if not inspect.isfunction(rule):
        raise InputError(f"the rule for {name} must be a function, not {type(rule).__name__}")
    fusion_rules[name] = rule
    return rule


def _registered(kind: str) -> dict[str, Any]:
    for home in KINDS[kind].homes.split():
        _import_all(home)
    return _parts[kind]


@cache
def _import_all(home: str) -> None:
    for module in pkgutil.iter_modules(getattr(import_module(home), "__path__", []), f"{home}."):
        import_module(module.name)


def names(kind: str) -> list[str]:
    """Return the names of all parts of a kind, in the order in which they were registered."""
    return list(_registered(kind))


def lookup(kind: str, name: str) -> Any:
    if name not in _registered(kind):
        raise InputError(
            f"there is no {kind} called {name!r}. The known ones are {', '.join(sorted(names(kind)))}. "
            "If it is your own, load its file with --plugin FILE.py, or import it in Python"
        )
    return _parts[kind][name]


def load_plugin(source: str) -> None:
    """Import a Python file, or a module by its dotted name, so that its parts are registered."""
    path = Path(source).resolve()
    if not path.is_file():
        dotted = all(map(str.isidentifier, source.split("."))) and path.suffix != ".py"
        sys.path.append(str(Path.cwd()))
        if not (dotted and util.find_spec(source.partition(".")[0]) and util.find_spec(source)):
            raise InputError(f"--plugin {source} is neither a Python file nor a module that can be imported")
        import_module(source)
    elif all(
        getattr(module, "__dict__", {}).get("__file__") != str(path) for module in [*sys.modules.values()]
    ):
        sys.path.append(str(path.parent))  # for the files beside it
        found = path.stem not in sys.modules and path.stem.isidentifier() and util.find_spec(path.stem)
        name = path.stem if found and found.origin == str(path) else f"gaitformer_plugin_{len(plugins)}"
        if not (spec := util.spec_from_file_location(name, path)) or not spec.loader:
            raise InputError(f"--plugin {source} is not a Python file: its name must end in .py")
        sys.modules[name] = util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    plugins.append(str(path) if path.is_file() else source)


class Setting(NamedTuple):
    type: Any
    default: Any  # REQUIRED if there is none
    help: str


REQUIRED = inspect.Parameter.empty


@cache
def arguments(thing: Any) -> dict[str, inspect.Parameter]:
    """The named arguments of a function or class. For `**kwargs`, a class takes those of its base class."""
    found = inspect.signature(thing, eval_str=True).parameters
    named = {name: x for name, x in found.items() if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
    passes_on = inspect.isclass(thing) and any(x.kind == x.VAR_KEYWORD for x in found.values())
    return (arguments(thing.__base__) if passes_on and thing.__base__ is not object else {}) | named


def documented(thing: Any) -> dict[str, str]:
    """Return each argument's help, from the `Args:` of the docstrings of a class and its bases."""
    docs = "\n".join(x.__doc__ or "" for x in reversed(getattr(thing, "__mro__", [thing])))
    return dict(re.findall(r"^ +(\w+): (.+)$", docs, re.MULTILINE))


@cache
def settings_of(thing: Any, given: str = "") -> dict[str, Setting]:
    """The arguments that a config can set.

    They are numbers, text, truth values and lists of those. A config can never name code to import.
    """
    helps, settings = documented(thing), {}
    for name, x in arguments(thing).items():
        kind = x.annotation if x.annotation is not x.empty else type(x.default)
        if x.annotation is x.empty and (x.default is None or x.default is REQUIRED):
            kind = int | float | bool | list | str | None
        if name not in given.split() and _is_plain(kind):
            settings[name] = Setting(kind, x.default, helps.get(name, ""))
    return settings


def _wants_tuple(argument: inspect.Parameter, value: Any) -> bool:
    declared = type(argument.default), argument.annotation, get_origin(argument.annotation)
    return isinstance(value, list) and tuple in declared


def _is_plain(kind: Any) -> bool:
    if get_origin(kind) in (list, tuple, abc.Sequence, Union, UnionType):
        return all(map(_is_plain, get_args(kind)))
    return get_origin(kind) is Literal or kind in (bool, int, float, str, list, tuple, NoneType, ...)


def asked_for(built: Any, offered: str, inputs: int = 0) -> set[str]:
    """Return the arguments that a built part takes when it is called. Refuse one that is not `offered`.

    Its first `inputs` arguments are passed by position, and may have any name.
    """
    is_partial = isinstance(built, partial)
    found = inspect.signature(built if is_partial else getattr(built, "forward", built)).parameters
    _check_offered(list(found.values())[inputs:], offered.split())
    return set(found)


def _check_offered(arguments: Iterable[inspect.Parameter], offered: Collection[str]) -> None:
    for x in arguments:
        if (
            x.default is REQUIRED
            and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
            and x.name not in offered
        ):
            raise InputError(
                f"it asks for {x.name!r}, and can ask only for: {', '.join(offered) or 'nothing'}"
            )


@dataclass(frozen=True)
class Part:
    """A registered part, with values for its settings."""

    kind: str
    name: str
    values: dict[str, Any] = field(default_factory=dict)

    @property
    def thing(self) -> Any:
        return lookup(self.kind, self.name)

    @property
    def settings(self) -> dict[str, Setting]:
        return settings_of(self.thing, KINDS[self.kind].given)

    @property
    def is_ours(self) -> bool:
        return str(self.thing.__module__).startswith("gaitformer.")

    def build(self, **given: Any) -> Any:
        """Build the part with its settings, and with those of `given` that it asks for."""
        named = arguments(self.thing)
        with blaming(f"the {self.kind} {self.name}"):
            _check_offered(named.values(), [*KINDS[self.kind].given.split(), *self.values])
        values = {name: x for name, x in given.items() if name in named} | self.values
        values |= {name: tuple(x) for name, x in self.values.items() if _wants_tuple(named[name], x)}
        waits = KINDS[self.kind].is_called and not inspect.isclass(self.thing)
        return partial(self.thing, **values) if waits else self.thing(**values)
