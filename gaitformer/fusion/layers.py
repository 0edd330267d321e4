"""What `fuse` needs to know of a module: whether anything watches or overrides it, and whether it changed."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import isfunction, unwrap
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils.module_tracker import ModuleTracker

CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict
_PACKAGES = ("torch", "gaitformer", "gait_kernels", "contextlib", "typing_extensions")  # the last two wrap


class Memory:
    """What `fuse` remembers of one module, as its attribute `_fusion`. A copy starts with empty caches."""

    __slots__ = ("derived", "frozen", "grid", "log", "plans", "verdicts")

    def __init__(self, frozen: bool = False, grid: Any = None) -> None:
        self.frozen, self.grid = frozen, grid  # set by `fold`, and for a convolution in int8
        self.plans: dict[Any, Any] = {}
        self.verdicts: dict[Any, str | None] = {}
        self.derived: dict[Any, Any] = {}
        self.log: list[Any] | None = None  # the operations that run, while `explain` asks for them

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, (self.frozen, self.grid)


def memory(module: nn.Module) -> Any:
    return module.__dict__.get("_fusion")


def is_fused(module: nn.Module) -> bool:
    return memory(module) is not None


def is_frozen(module: nn.Module | None) -> bool:
    return module is not None and getattr(memory(module), "frozen", False)


def log_of(module: nn.Module) -> list[Any] | None:
    return None if torch.compiler.is_compiling() or memory(module) is None else memory(module).log


def remembered(module: nn.Module, key: tuple[Any, ...], derive: Callable[[], Any]) -> Any:
    """Return what `derive` makes of the module's weights. Only after `fold` is it kept for later calls."""
    own = memory(module)
    if own is None or not own.frozen or (key not in own.derived and torch.compiler.is_compiling()):
        return derive()
    if key not in own.derived:
        with torch.inference_mode(False), torch.no_grad():
            own.derived[key] = derive()
    return own.derived[key]


def is_installed(value: Any) -> bool:
    """Whether `fuse` gave a module this attribute."""
    ours = (
        isinstance(value, partial) and getattr(value.func, "__module__", "") == "gaitformer.fusion.transform"
    )
    return ours or isinstance(value, Memory)


def is_untouched(module: nn.Module) -> bool:
    """Whether calling the module runs its class's `forward` and nothing else."""
    own = module.__dict__.get("forward")
    wrapped = module._compiled_call_impl is not None or type(module).__call__ is not nn.Module.__call__
    return not (wrapped or has_hooks(module)) and (own is None or is_installed(own))


def has_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def has_global_hooks() -> bool:
    """Whether a hook is set on all modules. The FLOP counter's do not count: it should see what runs."""
    forward = torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks
    backward = torch_module._global_backward_hooks, torch_module._global_backward_pre_hooks
    hooks = [hook for hooks in (*forward, *backward) for hook in hooks.values()]
    return any(not isinstance(getattr(hook, "__self__", None), ModuleTracker) for hook in hooks)


def overrides_methods(module: nn.Module) -> bool:
    """Whether this instance was given a function in place of one of its class's."""
    own = (name for name, value in vars(module).items() if callable(value) and not is_installed(value))
    return any(isfunction(getattr(type(module), name, None)) for name in own)


def is_ours(part: Any) -> bool:
    """Whether all the code of a function, a module or an optimiser is PyTorch's or this project's."""
    functions = [part] if isfunction(part) else _methods(_classes([part]))
    return all(
        getattr(x, "__globals__", {}).get("__name__", "torch").partition(".")[0] in _PACKAGES
        for x in (*functions, *map(unwrap, functions))
    )


def replay_obstacle(*parts: Any, declared: bool = False) -> str | None:
    """Return why one of these modules, functions or optimisers may not be replayed in a CUDA graph, or None.

    Only its author knows whether a part counts or remembers anything in Python. So code that is neither
    PyTorch's nor this project's must declare `replayable = True`, which also covers the modules inside it.
    """
    for given in parts:
        part: Any = given.func if isinstance(given, partial) else given
        is_module, vouched = isinstance(part, nn.Module), declared or getattr(part, "replayable", False)
        if is_module and (has_hooks(part) or has_global_hooks()):
            return "hooks must run at every step"
        if not (vouched or (is_ours(part) and not (is_module and overrides_methods(part)))):
            return f"{getattr(part, '__name__', type(part).__name__)} does not declare replayable = True"
        if is_module and (reason := replay_obstacle(*part.children(), declared=vouched)):
            return reason
    return None


def _classes(objects: Iterable[Any]) -> list[type]:
    kinds = dict.fromkeys(base for x in objects for base in type(x).__mro__)
    return [kind for kind in kinds if kind not in (nn.Module, object)]


def _methods(kinds: list[type]) -> list[Any]:
    return [x for kind in kinds for name, x in vars(kind).items() if isfunction(x) and name != "__init__"]


class Watch:
    """Notices a change to the attributes, hooks, children, classes or code of some modules.

    Tensors count only by their shape, so training changes nothing here.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        kinds = _classes(modules)
        self._views: list[Iterable[Any]] = [
            vars(x).values() for x in (*modules, *kinds)
        ]  # these stay current
        for value in chain.from_iterable(vars(x).values() for x in modules):
            if isinstance(value, dict | list):
                self._views.append(value.values() if isinstance(value, dict) else value)
            elif hasattr(value, "__dict__") and not (callable(value) or isinstance(value, Tensor)):
                self._views.append(vars(value).values())
        self._modules = modules
        self._methods = [x for x in _methods(kinds) if not str(x.__module__).startswith("torch.")]
        named = ((x.__globals__, name) for x in self._methods for name in x.__code__.co_names)
        self._globals = [(scope, name) for scope, name in named if name in scope]
        self._seen = self._look()

    def _look(self) -> list[Any]:
        values = [*chain.from_iterable(self._views), *map(type, self._modules)]
        return values + [x.__code__ for x in self._methods] + [x.get(name) for x, name in self._globals]

    def has_changed(self, exactly: bool = False) -> bool:
        """With `exactly`, a tensor that was replaced by one of the same shape counts too."""
        now, seen = self._look(), self._seen
        if len(now) != len(seen):
            return True
        if not all(map(is_, now, seen)):
            replaced = [(x, y) for x, y in zip(now, seen, strict=True) if x is not y]
            if exactly or not all(isinstance(x, Tensor) and x.shape == _summary(y) for x, y in replaced):
                return True
            self._seen = now
        return False

    def summary(self) -> tuple[Any, ...]:
        """Return a key that is equal for modules that are alike in all but their tensors' values."""
        return tuple(map(_summary, self._look()))


def _summary(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape
    return (
        type(value)
        if isinstance(value, nn.Module | dict | list | set) or is_installed(value)
        else repr(value)
    )


@contextmanager
def restoring(module: nn.Module) -> Iterator[None]:
    """Undo what happens to the running statistics, and to any other buffer, meanwhile."""
    before = [buffer.clone() for buffer in module.buffers()]
    try:
        yield
    finally:
        for buffer, value in zip(module.buffers(), before, strict=True):
            buffer.detach().copy_(value)


def unfused(module: nn.Module, convert: Callable[[Tensor], Tensor] = lambda x: x, child: Any = None) -> Any:
    """Return a plain copy of `module` that has `convert` of each of its tensors: by default, the same one.

    With `child`, the copy has what that makes of each submodule, in place of such a copy of it.
    """

    def copied(value: Any) -> Any:
        if isinstance(value, Tensor):
            return convert(value)
        if type(value) in (dict, OrderedDict):
            return type(value)((name, copied(x)) for name, x in value.items())
        return list(value) if type(value) is list else value

    if isinstance(module, torch.jit.ScriptModule):
        return module
    copy = object.__new__(type(module))
    vars(copy).update({name: copied(x) for name, x in vars(module).items() if not is_installed(x)})
    child = child or partial(unfused, convert=convert)
    copy._modules = {name: x if x is None else child(x) for name, x in module._modules.items()}
    return copy
