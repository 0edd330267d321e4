"""Compares a rule with the plain method, on copies of the module in fp64 on the CPU.

Weights and inputs are random, so that no zero can hide a difference. For a rule that lists layers, stand-ins
take the layers' place: that check is quick, runs no layer's code, and compares the calls one by one.
"""

import random
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gaitformer.fusion.layers import CONTAINERS, Watch, unfused

# A call's arguments: a name or None for each, and its value. A tuple (dtype, *shape) stands for a tensor.
Arguments = tuple[tuple[str | None, Any], ...]
Method = Callable[..., Any]

_RANDOM_VALUES = 4099  # a prime. A large weight repeats them, which is quicker than drawing it all


def difference(
    module: nn.Module, plain: Method, rule: Method, samples: list[Arguments], stand_ins: bool
) -> str | None:
    """Return what `plain` and `rule` differ in, or None, on the first of `samples` that `plain` takes."""
    for sample in samples:
        with nullcontext() if sample is samples[-1] else suppress(Exception):
            expected = _observe(module, stand_ins, plain, sample)
            break
    got = _observe(module, stand_ins, rule, sample)
    for what, values in expected.items():
        if len(values) != len(got[what]) or not all(map(_agree, values, got[what])):
            if what == "their calls":
                own, ruled = Counter(values), Counter(got[what])
                return f"{what}: {[*own - ruled]} against {[*ruled - own]}"
            return what
    return None


def shrunk(sample: Arguments) -> Arguments:
    """Return the same arguments with feature maps of at most 3 items and 9 pixels a side."""

    def shrink(dtype: torch.dtype, items: int, channels: int, *size: int) -> tuple[Any, ...]:
        return dtype, min(items, 3), channels, *(min(x, 9) for x in size)

    return tuple((name, shrink(*x) if isinstance(x, tuple) and len(x) > 4 else x) for name, x in sample)


def _agree(x: Any, y: Any) -> bool:
    if isinstance(x, Tensor) and isinstance(y, Tensor):
        return (x.shape, x.dtype) == (y.shape, y.dtype) and torch.allclose(x, y, rtol=1e-8, atol=1e-9)
    return type(x) is type(y) and x == y


def _observe(module: nn.Module, stand_ins: bool, method: Method, sample: Arguments) -> dict[str, list[Any]]:
    """Call `method` on a copy of `module`, and return all that it does."""
    generator, tensors = torch.Generator().manual_seed(0), dict[int, Tensor]()

    def random_like(x: Tensor) -> Tensor:
        if id(x) not in tensors:
            tensors[id(x)] = _weight(x, generator) if x.is_floating_point() else x.to("cpu", copy=True)
        return tensors[id(x)]

    copy = unfused(module, random_like, partial(_StandIn, numbers=count()) if stand_ins else None)
    leaves = [_input(generator, *x) if isinstance(x, tuple) else x for _, x in sample]
    inputs = [x.clone() if isinstance(x, Tensor) else x for x in leaves]  # `method` may change them
    named = {name: x for (name, _), x in zip(sample, inputs, strict=True) if name}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        with _Calls() as calls:
            output = method(copy, *inputs[: len(inputs) - len(named)], **named)
        drawn = [torch.get_rng_state(), random.getstate(), repr(np.random.get_state())]
    random.setstate(python_state)
    np.random.set_state(numpy_state)

    own = [x for x in (*leaves, *tensors.values()) if isinstance(x, Tensor)]
    loss = sum(x.sin().sum() for x in tree_leaves(output) if isinstance(x, Tensor) and x.requires_grad)
    wanted = [x for x in own if x.requires_grad]
    observed = {
        "their calls": sorted(calls.names) if stand_ins else [],
        "the output": [
            type(output),
            *(x.detach() if isinstance(x, Tensor) else x for x in tree_leaves(output)),
        ],
        "the gradients": [*torch.autograd.grad(loss, wanted, allow_unused=True)]
        if isinstance(loss, Tensor)
        else [],
        "the buffers or the input": [*(x for x in own if not x.requires_grad), *inputs],
        "the attributes that they set": [Watch([*copy.modules()]).summary()],
        "the random numbers that they draw": drawn,
    }
    del output, loss
    kept = {id(x) for reference in calls.results if (x := reference()) is not None} - {*map(id, own + inputs)}
    return observed | {"the tensors that they keep": [bool(kept)]}


def _weight(like: Tensor, generator: torch.Generator) -> Tensor:
    """Draw a random weight. Vectors, such as a variance, lie around 1; matrices keep their input's scale."""
    size = like.numel()
    values = torch.rand(min(size, _RANDOM_VALUES), generator=generator, dtype=torch.float64)
    values = values + 0.5 if like.ndim < 2 else (values - 0.5) * (12 / max(1, like.shape[1:].numel())) ** 0.5
    repeated = values.repeat(-(-size // _RANDOM_VALUES))[:size].view(like.shape)
    return repeated.detach().requires_grad_(like.requires_grad)


def _input(generator: torch.Generator, dtype: torch.dtype, *shape: int) -> Tensor:
    if not dtype.is_floating_point:
        return torch.ones(shape, dtype=dtype)
    return torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()


class _Calls(TorchFunctionMode):
    """Notes the names of the PyTorch functions that are called, and holds their results weakly."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.results: list[weakref.ref[Tensor]] = []

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self.results.append(weakref.ref(result))
        if function.__name__ not in ("__get__", "size", "dim", "__len__"):
            self.names.append(function.__name__.replace("relu_", "relu"))
        return result


class _StandIn(nn.Sequential):
    """Has a layer's class and settings, but computes a function that no other stand-in does."""

    def __init__(self, layer: nn.Module, numbers: Iterator[int]) -> None:
        super().__init__()
        self.layers, self.number, self.training = (layer,), next(numbers), layer.training
        for name, child in layer._modules.items() if isinstance(layer, CONTAINERS) else ():
            self._modules[name] = child if child is None else _StandIn(child, numbers)

    __class__ = property(lambda self: type(self.layers[0]))  # type: ignore[assignment]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)  # past the global hooks of a FLOP counter, which make calls too

    def __getattr__(self, name: str) -> Any:
        value = self._modules[name] if name in self._modules else getattr(self.layers[0], name)
        if not isinstance(value, _StandIn | int | float | str | tuple | None):
            raise AttributeError(f"it uses a layer's {name}")
        return value

    def __bool__(self) -> bool:
        return bool(self.layers[0])

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        others = sum(torch.as_tensor(y).sum() for y in (*args, *kwargs.values()) if y is not None)
        return (x.cumsum(x.ndim // 2) + self.number + others).sin()
