"""Carries a Chain through anyone's `forward`, as a tensor that is computed on first use.

So `fuse` needs no trace of that code. It runs as it is, with its branches and side effects, and whatever the
patterns do not know simply gets the computed tensor.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gaitformer.fusion.chain import FUNCTION_RULES, Chain, add, begin

# These need no values.
_SHAPE_QUERIES = {Tensor.size, Tensor.dim, *(getattr(Tensor, x).__get__ for x in ("shape", "ndim", "dtype"))}
_VIEWS = {Tensor.view, Tensor.reshape, Tensor.unflatten}
_ADDS_IN_PLACE = {Tensor.add_, Tensor.__iadd__}
_ADDS = {torch.add, Tensor.add, Tensor.__add__, *_ADDS_IN_PLACE}


def _mode(device: str = "cuda") -> tuple[Any, ...]:
    """What decides how a layer computes, besides its input. The last item shows checkpointing."""
    cast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    return torch.is_grad_enabled(), cast, torch._C._autograd._top_saved_tensors_default_hooks(False)


class _Cell:
    """One result, which several Pending views may share."""

    def __init__(self, chain: Chain) -> None:
        self.device, self.mode = chain.source.device.type, _mode(chain.source.device.type)
        self.result: Tensor | None = None
        self.result_version = 0
        self.hold(chain)

    def hold(self, chain: Chain) -> None:
        self.chain, self.versions = chain, _source_versions(chain)

    def check_sources(self) -> None:
        if _source_versions(self.chain) != self.versions:
            raise RuntimeError(
                "fuse cannot follow this model: it changes a layer's input in place after the call"
            )

    @contextmanager
    def as_when_made(self) -> Iterator[None]:
        self.check_sources()
        grad, cast, _ = self.mode
        with torch.set_grad_enabled(grad), torch.autocast(self.device, cast, enabled=cast is not None):
            yield

    def value(self) -> Tensor:
        if self.result is None or self.chain.spare is not None:
            with self.as_when_made():
                self.result = self.chain.value()
            self.result_version = _version(self.result)
        return self.result


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _source_versions(chain: Chain) -> list[int]:
    return [_version(x.source) for x in (chain, chain.shortcut) if x]


class Pending(Tensor):
    """Looks like a chain's result, or like a view of it that splits the first axis."""

    cell: _Cell

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        first: Any = args[0] if args else None
        kwargs = kwargs or {}
        if function in _SHAPE_QUERIES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        chain, rule = chain_of(first), FUNCTION_RULES.get(function)
        if chain and rule and is_whole(first) and (longer := rule(chain, *args[1:], **kwargs)):
            return follow(first, longer, kwargs.get("inplace") or function.__name__.endswith("_"))
        adds = function in _ADDS and len(args) == 2 and not kwargs
        if adds and (total := _add(args[0], args[1], function in _ADDS_IN_PLACE)) is not None:
            return total
        if chain and function in _VIEWS:
            view = function(torch.empty(first.shape, dtype=first.dtype, device="meta"), *args[1:], **kwargs)
            if view.shape[-3:] == chain.shape[1:] and view.dtype == first.dtype:
                return _pending(first.cell, view.shape)
        return function(*settle(args), **settle(kwargs))

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        return function(*settle(args), **settle(kwargs or {}))


def is_whole(x: Pending) -> bool:
    """Whether it stands for its chain's result, and not for a view of that."""
    return x.shape == x.cell.chain.shape


def _add(first: Any, second: Any, in_place: bool) -> Pending | None:
    """The sum, if one of the two comes straight from a norm. The other is then its shortcut."""
    chains = []
    for x in (first, second):
        chain = chain_of(x)
        if not (chain and is_whole(x)):
            chain = begin(settle(x))
            dense = chain and (chain.source.is_contiguous() or chain.source.movedim(1, -1).is_contiguous())
            chain = chain if dense else None  # otherwise PyTorch's choice of the sum's layout is intricate
        if not chain:
            return None
        chains.append(chain)
    layout = chains[0].channels_last
    if longer := add(chains[0], chains[1], layout):
        if not in_place:
            return follow(first, longer)
        first.cell.hold(longer)
        return _pending(first.cell, first.shape)  # `+=` rebinds its name to this, which knows the shortcut
    longer = None if in_place else add(chains[1], chains[0], layout)
    return follow(second, longer) if longer else None


def _pending(cell: _Cell, shape: torch.Size) -> Pending:
    return _Link.apply(cell, shape, *cell.chain.tensors())


class _Link(torch.autograd.Function):
    """Makes a Pending. Its backward runs only where a custom autograd Function took that as its input."""

    @staticmethod
    def forward(ctx: Any, cell: _Cell, shape: torch.Size, source: Tensor, *others: Tensor) -> Pending:
        ctx.cell, dtype = cell, cell.chain.dtype
        pending = Tensor._make_wrapper_subclass(Pending, shape, dtype=dtype, device=source.device)
        pending.cell = cell
        return pending

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        cell = ctx.cell
        needed, tensors = ctx.needs_input_grad[2:], cell.chain.tensors()
        if _version(cell.value()) != cell.result_version or len(needed) != len(tensors):
            raise RuntimeError("fuse cannot follow a custom autograd Function whose input changes in place")
        inputs = [x.detach().requires_grad_(wanted) for x, wanted in zip(tensors, needed, strict=True)]
        with cell.as_when_made():
            again = cell.chain.again(iter(inputs)).value()
        again.backward(grad.reshape(again.shape))
        return None, None, *(x.grad for x in inputs)


def chain_of(x: Any) -> Chain | None:
    """The chain behind `x`, if that can still take more layers."""
    is_open = isinstance(x, Pending) and x.cell.result is None and x.cell.mode == _mode(x.cell.device)
    if not (is_open and may_defer()):
        return None
    x.cell.check_sources()
    return x.cell.chain


def follow(x: Any, chain: Chain, in_place: bool = False) -> Pending:
    """The result of a layer that made `chain` of `x`."""
    if in_place:
        x.cell.hold(chain)
        return x
    cell = _Cell(chain)
    if (own := chain.norm) and own.training:
        # A norm that is called twice must see its batches in order.
        _run_norms(lambda norm: norm is not own and norm.module is own.module)
        _thread.unrun.append(cell)
    return _pending(cell, chain.shape)


def settle(tree: Any) -> Any:
    """`tree`, with every Pending in it computed."""

    def computed(x: Pending) -> Tensor:
        with torch.set_grad_enabled(x.cell.mode[0]):
            result = x.cell.value()
            return result if result.shape == x.shape else result.view(x.shape)

    return tree_map_only(Pending, computed, tree) if _holds_pending(tree) else tree


def _holds_pending(tree: Any) -> bool:
    items = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list | tuple) else ()
    return isinstance(tree, Pending) or any(map(_holds_pending, items))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modes: tuple[Any, ...] | None = None  # those of the innermost `forward`, if it may defer
        self.unrun: list[_Cell] = []  # their norms have yet to update their running statistics


_thread = _Thread()


def may_defer() -> bool:
    return _thread.modes is not None and _thread.modes == (_mode("cpu"), _mode())


@contextmanager
def deferring(allowed: bool) -> Iterator[None]:
    """Around a `forward`. If `allowed`, the layers that it calls may return Pending."""
    outer, is_outermost = _thread.modes, not may_defer()
    _thread.modes = (_mode("cpu"), _mode()) if allowed else None
    try:
        yield
        _run_norms(lambda _: is_outermost)
    except BaseException:
        _thread.unrun = []
        raise
    finally:
        _thread.modes = outer


def _run_norms(wanted: Callable[[Any], bool]) -> None:
    def is_unrun(cell: _Cell) -> bool:
        return bool(cell.chain.norm and not cell.chain.norm.has_run)

    for cell in reversed(_thread.unrun):  # the longest chain of each norm
        if is_unrun(cell) and wanted(cell.chain.norm):
            cell.value()
    _thread.unrun = list(filter(is_unrun, _thread.unrun))
