"""A block as a list of steps. Run one by one, they are the plain block; matching.py joins some of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


class Flow:
    """The feature maps on their way through the steps of one call. It is never seen outside that call."""

    def __init__(self, maps: Any, arguments: dict[str, Any], log: list[Any] | None = None) -> None:
        self.maps, self.arguments, self.log = maps, arguments, log
        self.channels_last: bool | None = None  # the plain maps' layout, if `maps` may have another
        self.must_copy = False  # whether a kernel saved `maps` for its backward, and the plain layer did not
        self.convolved: Tensor | None = None  # the next convolution's output, if an operation has spanned it
        self.twin: Tensor | None = None  # `maps` for a second reader: see gait_kernels.Fork
        self.shortcuts: list[tuple[list[Step], Flow]] = []  # of the residual blocks that have begun

    def settled(self) -> Any:
        """Return the maps exactly as the plain layers would have left them."""
        if self.channels_last is not None:
            last = torch.channels_last if self.maps.ndim == 4 else torch.channels_last_3d
            maps = self.maps.contiguous(memory_format=last if self.channels_last else torch.contiguous_format)
            self.maps, self.channels_last = maps.clone() if self.must_copy else maps, None
        return self.maps

    def run(self, steps: "list[Step]") -> "Flow":
        for step in steps:
            step.run(self)
        return self


class Step:
    def run(self, flow: Flow) -> None:
        raise NotImplementedError


@dataclass
class Call(Step):
    """Calls a module or a function on the maps, and on the block's arguments that `takes` names."""

    layer: Callable[..., Any]
    takes: tuple[str, ...] = ()
    only_reads: bool = False  # it neither changes its input nor lets anyone else see it
    required: bool = False  # the block's rule applies only if this layer has a list of steps too

    def run(self, flow: Flow) -> None:
        flow.maps = self.layer(flow.settled(), *[flow.arguments[name] for name in self.takes])


class FromClips(Step):
    """Notes the sizes of clips [N, T, ...], before their frames become one batch."""

    def run(self, flow: Flow) -> None:
        flow.arguments["clips"], flow.arguments["frames"] = flow.maps.shape[:2]


class ToClips(Step):
    """Splits the batch of frames into clips again: [N T, ...] -> [N, T, ...]."""

    def run(self, flow: Flow) -> None:
        flow.maps = flow.settled().unflatten(0, (flow.arguments["clips"], flow.arguments["frames"]))


@dataclass
class Residual:
    """In a block's list of layers: `branch(x) + shortcut(x)`, where both are lists of layers too.

    Set `in_place` if the block adds with `+=`.
    """

    branch: Iterable[Any]
    shortcut: Iterable[Any] = ()
    in_place: bool = False


@dataclass
class Split(Step):
    """Begins a residual block. If both readers only read, the maps are `shared` as they are."""

    shortcut: list[Step]
    shared: bool = False

    def run(self, flow: Flow) -> None:
        other = Flow(flow.maps if self.shared else flow.settled(), flow.arguments, flow.log)
        other.channels_last = flow.channels_last
        if flow.twin is not None:
            other.maps, flow.twin = flow.twin, None
        flow.shortcuts.append((self.shortcut, other))


@dataclass
class Join(Step):
    """Ends a residual block: runs its shortcut, and adds that."""

    in_place: bool

    def run(self, flow: Flow) -> None:
        steps, other = flow.shortcuts.pop()
        shortcut = other.run(steps).settled()
        flow.maps = flow.settled().add_(shortcut) if self.in_place else flow.settled() + shortcut


def as_steps(layers: Iterable[Any], call: Callable[[Any], Step] = Call) -> list[Step]:
    """Return the steps for a rule's list of modules, functions and `Residual`s. None is skipped."""
    steps: list[Step] = []
    for layer in layers:
        if isinstance(layer, Residual):
            steps += [
                Split(as_steps(layer.shortcut, call)),
                *as_steps(layer.branch, call),
                Join(layer.in_place),
            ]
        elif layer is not None:
            steps.append(layer if isinstance(layer, Step) else call(layer))
    return steps
