"""What the sections of a config that choose registered parts have in common."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from gaitformer.registry import REQUIRED, Part


def choice(kind: str, default: str) -> Any:
    """Declare a setting whose value is the name of a registered part of this kind."""
    return field(default=default, metadata={"kind": kind})


@dataclass(frozen=True, kw_only=True)
class Section:
    """A group of settings, some of which belong to the parts that it chooses.

    Each chosen part fills a slot, such as "backbone". `values` has the settings of each slot's part, and is
    completed with their defaults. They read as attributes too: `config.model.blocks`.
    """

    ADDS: ClassVar[str | None] = None  # the kind of part that `section.NAME: number` switches on

    values: dict[str, dict[str, Any]] = field(default_factory=dict)
    added: dict[str, float] = field(default_factory=dict)  # those numbers, by name
    unused: dict[str, Any] = field(default_factory=dict, compare=False)  # given, but of no chosen part

    def __post_init__(self) -> None:
        values = {}
        for slot, part in self.choose().items():
            defaults = {name: x.default for name, x in part.settings.items() if x.default is not REQUIRED}
            values[slot] = json.loads(json.dumps(defaults | self.values.get(slot, {})))
        object.__setattr__(self, "values", values)

    def choose(self) -> dict[str, Part]:
        """The part in each slot."""
        return {name: Part(self.ADDS, name) for name in self.added} if self.ADDS else {}

    @property
    def parts(self) -> dict[str, Part]:
        return {slot: replace(part, values=self.values[slot]) for slot, part in self.choose().items()}

    def owners(self, spelling: str) -> list[tuple[str, str]]:
        """The slot and the argument of each chosen part's setting that can be spelled so."""
        return [
            (slot, argument)
            for slot, part in self.choose().items()
            for argument in part.settings
            if spelling in spellings(slot, part.name, argument)
        ]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "values" not in vars(self) or len(owners := self.owners(name)) != 1:
            raise AttributeError(f"{type(self).__name__} has no setting {name!r}")
        slot, argument = owners[0]
        return self.values[slot][argument]


def spellings(slot: str, part: str, argument: str) -> set[str]:
    """Return a setting's names, such as classifier.margin, arcface.margin, arcface_margin and margin."""
    names = f"{slot}.{argument}", f"{part}.{argument}", f"{part}_{argument}", argument
    return {name.replace("-", "_") for name in names}
