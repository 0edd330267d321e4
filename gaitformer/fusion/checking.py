"""Finds a module's rule, and has it checked against that module before it is used."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gait_kernels import without_triton
from gaitformer.fusion.layers import (
    CONTAINERS,
    Watch,
    is_ours,
    is_untouched,
    memory,
    overrides_methods,
)
from gaitformer.fusion.rules import SEQUENTIAL, SHAPES, TPA
from gaitformer.fusion.steps import Call, Flow, as_steps
from gaitformer.fusion.trial import Arguments, difference, shrunk
from gaitformer.registry import fusion_rules, rule_name

DECLINED = "its rule does not apply to it"
# The further arguments that a list of layers can pass on, with their values in a check
_TIMING = {
    "frames": 7,
    "frame_numbers": [[0, 1, 5, 9, 20, 37, 64], [3, 4, 4, 6, 8, 9, 50]],
    "lengths": [7, 4],
}
_one_at_a_time, _noted = threading.Lock(), list[nn.Module]()


def find_rule(module: nn.Module, method: str = "forward") -> tuple[Any, bool, tuple[str, ...]]:
    """Return the name of the method's rule or None, whether it lists layers, and the timing that it takes."""
    if torch.compiler.is_dynamo_compiling():
        return _while_tracing(module, "find_rule", method)
    plain: Any = getattr(type(module), method, None)
    if not hasattr(plain, "__code__"):
        return None, False, ()
    kinds = [x for x in type(module).__mro__ if method == "forward" and getattr(x, method, None) is plain]
    names = [*map(rule_name, kinds), f"{plain.__globals__.get('__name__')}.{plain.__code__.co_qualname}"]
    name = next((x for x in names if x in fusion_rules), None)
    takes = tuple(x for x in plain.__code__.co_varnames[2 : plain.__code__.co_argcount] if x in _TIMING)
    return name, name is not None and fusion_rules[name].__code__.co_argcount == 1, takes


def skeleton(module: nn.Module) -> list[nn.Module]:
    """Return the module, and the containers in it that a list of layers may look into."""
    containers = [x for x in module.children() if isinstance(x, CONTAINERS)]
    return [module, *[x for container in containers for x in skeleton(container)]]


def refusal(module: nn.Module, method: str = "forward", arguments: Arguments = ()) -> str | None:
    """Return why the method's rule may not stand for it, or None if it may. Each state is checked once."""
    if torch.compiler.is_dynamo_compiling():
        for layer, names in zip(module.modules(), _while_tracing(module, "_settings", method), strict=False):
            for name in names:
                _ = getattr(layer, name) == 0  # now torch.compile traces again if it changes
        return _while_tracing(module, "refusal", method, arguments)
    name, lists_layers, _ = find_rule(module, method)
    if name == SEQUENTIAL:
        return None
    for path, layer in [] if lists_layers else [*module.named_modules()][1:]:  # the rule may not call them
        if not is_untouched(layer):
            return f"{path} has hooks, or a forward of its own"
        if overrides_methods(layer) or (name == TPA and path.startswith("blocks") and not is_ours(layer)):
            return f"{path} was edited"
    state = Watch(skeleton(module) if lists_layers else [*module.modules()]).summary()
    key = fusion_rules[name], state, () if name in SHAPES else call_form(arguments), torch.is_grad_enabled()
    verdicts = {} if memory(module) is None else memory(module).verdicts
    if key not in verdicts:
        # A new thread is outside the caller's autocast, inference mode, checkpoint, tracer and so on.
        with _one_at_a_time, without_triton(), ThreadPoolExecutor(1) as thread:
            verdicts[key] = thread.submit(_check, module, method, arguments, torch.is_grad_enabled()).result()
    return verdicts[key]


def call_form(arguments: Arguments) -> Arguments:
    """Return the arguments without their tensors' sizes, which need no check of their own."""
    return tuple((name, len(x) if isinstance(x, tuple) else repr(x)) for name, x in arguments)


def _while_tracing(module: nn.Module, function: str, *arguments: Any) -> Any:
    """Call a function of this file for real while torch.compile traces, and return its result as a constant.

    torch 2.11 cannot pass a module to such a call, and passing its id would tie the graph to one instance.
    """
    from torch._dynamo.comptime import comptime

    comptime(_note_module)
    return _call_on_noted(function, *arguments)


def _note_module(context: Any) -> None:
    _noted.append(context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().value)


def _call_on_noted(function: str, *arguments: Any) -> Any:
    return globals()[function](_noted.pop(), *arguments)


# As torch.compiler.assume_constant_result does, whose imports would add a second to every command's start
vars(_call_on_noted)["_dynamo_marked_constant"] = True


def _settings(module: nn.Module, method: str) -> tuple[tuple[str, ...], ...]:
    """Return the names of the numbers, texts and Nones of each module that a check depends on."""
    scopes = [
        vars(type(x)) | vars(x) for x in ([module] if find_rule(module, method)[1] else module.modules())
    ]
    return tuple(
        tuple(x for x, y in s.items() if x[0] != "_" and isinstance(y, int | float | str | None))
        for s in scopes
    )


def _check(module: nn.Module, method: str, arguments: Arguments, with_gradients: bool) -> str | None:
    name, lists_layers, takes = find_rule(module, method)
    plain, rule, samples = getattr(type(module), method), fusion_rules[name], [[shrunk(arguments), arguments]]
    try:
        if lists_layers and rule(module) is None:
            return DECLINED
        if lists_layers or name in SHAPES:
            first = None, (torch.float64, *(SHAPES[name](module) if name in SHAPES else (14, 3, 6, 4)))
            timing = {x: _TIMING[x] if x == "frames" else torch.tensor(_TIMING[x]) for x in takes}
            timings = [timing, timing | {"lengths": None}] if "lengths" in takes else [timing]
            samples = [[(first, *x.items())] for x in timings]
        with torch.set_grad_enabled(with_gradients):
            rule = partial(_run_listed, rule) if lists_layers else rule
            found = [difference(module, plain, rule, sample, lists_layers) for sample in samples]
    except Exception as error:
        return f"its rule could not be checked ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
    return next((f"its {method} and its rule differ in {what}" for what in found if what), None)


def _run_listed(rule: Callable[..., Any], module: nn.Module, maps: Tensor, **timing: Any) -> Any:
    """Run a list of layers plainly. Like the stand-ins, a layer that the rule makes skips global hooks."""
    steps = as_steps(rule(module), lambda layer: Call(getattr(layer, "forward", layer)))
    return Flow(maps, timing).run(steps).maps
