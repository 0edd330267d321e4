"""`fuse` and `fold`, and the method that they give each module that has a rule."""

import warnings
from copy import deepcopy
from functools import partial
from operator import index
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from gaitformer.fusion.chain import is_ordinary
from gaitformer.fusion.checking import DECLINED, call_form, find_rule, refusal, skeleton
from gaitformer.fusion.layers import Memory, Watch, has_global_hooks, is_installed, log_of, memory, unfused
from gaitformer.fusion.matching import inline, match
from gaitformer.fusion.report import survey
from gaitformer.fusion.rules import METHODS, SHAPES
from gaitformer.fusion.steps import Call, Flow, as_steps
from gaitformer.fusion.trial import Arguments
from gaitformer.models.model import GaitModel
from gaitformer.models.temporal.tpa import TPA as PlainTPA
from gaitformer.registry import fusion_rules

Module = TypeVar("Module", bound=nn.Module)

_CACHED_ELEMENTS = 2**22  # chunks of this size stay in a CPU's cache
_LARGEST_KEPT_BYTES = 2**25 - 2**16


def fuse(module: Module, verbose: bool = False) -> Module:
    """Make a module run on the fused operations: its `nn.Sequential`s, and its blocks that have a rule.

    TPA, our models' blocks, and the ResNets of timm and torchvision have rules, and
    `register("fusion", MyBlock)` adds one. Each rule is checked against its block at the first call, and
    again after any change. All other code runs as written. The state dict does not change.

    Args:
        module: It is changed in place. On a GPU it is fastest with channels-last feature maps.
        verbose: Print what can be fused. `explain` says exactly what a given input runs.

    Returns:
        `module`.

    Example:
        model = gaitformer.fuse(timm.create_model("resnet18").to(memory_format=torch.channels_last))
    """
    for layer in module.modules():
        if not isinstance(layer, torch.jit.ScriptModule):
            _install(layer)
        if isinstance(layer, GaitModel) and layer.reach == 0:
            layer.cpu_chunk_elements = _CACHED_ELEMENTS
            # Once glibc has freed a block of this size, it keeps up to twice that for the next chunk. Until
            # then it hands each chunk's memory back to the system, which must clear every page again.
            torch.empty(_LARGEST_KEPT_BYTES, dtype=torch.uint8, device="cpu")
    if verbose:
        print("\n".join(f"{name or 'the module'}: {fate}" for name, fate in survey(module).items()))
    return module


def _install(module: nn.Module) -> None:
    own = vars(module)
    own.setdefault("_fusion", Memory())
    if module._modules:
        own["__prepare_scriptable__"] = partial(_for_scripting, module)
    for method in METHODS:
        if find_rule(module, method)[0] and (method not in own or is_installed(own[method])):
            own[method] = partial(_call, module, method)
            own[method].__wrapped__ = partial(getattr(type(module), method), module)  # for inspect.signature
            own["_replicate_for_data_parallel"] = partial(_replicate, module)


def _for_scripting(module: nn.Module) -> nn.Module:
    return unfused(module)


def _replicate(module: nn.Module) -> nn.Module:
    """Copy a module for nn.DataParallel, whose own copy would call the original's methods."""
    _install(replica := type(module)._replicate_for_data_parallel(module))
    return replica


def frozen_copy(module: Module) -> Module:
    """Return a copy in evaluation mode. It shares a gait model's classifier, which is large and unused."""
    shared = {id(x): x for x in module.loss_parameters()} if isinstance(module, GaitModel) else {}
    copy, unused = deepcopy(module, dict(shared)).eval(), set(shared)
    for parameter in copy.parameters():
        parameter.requires_grad_(parameter.requires_grad and id(parameter) in unused)
    return copy


def plain_copy(module: Module) -> Module:
    """Return a `frozen_copy` that is not fused."""
    copy = frozen_copy(module)
    for layer in copy.modules():
        for name in [name for name, value in vars(layer).items() if is_installed(value)]:
            del vars(layer)[name]
    return copy


def fold(module: Module) -> Module:
    """Return a fused copy of `module` for inference. Call `fold` again after any change to the module.

    Each batch norm is folded into the convolution before it, and TPA's weights are rearranged, once and not
    at every call.

    Example:
        embeddings = gaitformer.fold(model)(frames)  # [N, T, 64, 44] -> [N, P, D]
    """
    copy = fuse(frozen_copy(module))
    for own in filter(None, map(memory, copy.modules())):
        own.frozen = True
    return copy


class _Plan(NamedTuple):
    route: Any = None  # a list of steps, a fused `forward`, or None for the plain method
    takes: tuple[str, ...] = ()  # the names of the method's further arguments


def _call(module: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """Stands for a method that has a rule. The module's own hooks run around this, as usual."""
    route, takes = _Plan()
    if args and is_ordinary(args[0]) and _may_fuse():
        named = [*((None, x) for x in args), *kwargs.items()]
        route, takes = _plan(module, method, tuple((name, _summary(x)) for name, x in named))
    if not isinstance(route, list):
        return (getattr(type(module), method) if route is None else route)(module, *args, **kwargs)
    timing = {"frames": 1, "lengths": None, **dict(zip(takes, args[1:], strict=False)), **kwargs}
    return Flow(args[0], timing, log_of(module)).run(route).settled()


def _may_fuse() -> bool:
    """Whether fusing is safe now: not under tracing, torch.func, forward-mode or global hooks."""
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return not (transformed or torch.jit.is_tracing() or has_global_hooks())


def _summary(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.dtype, *x.shape
    return x if x is None or isinstance(x, (int, float, str)) else ...


def _plan(module: nn.Module, method: str, arguments: Arguments) -> _Plan:
    """Return the plan for such a call. It is kept until a module that it depends on changes."""
    if torch.compiler.is_dynamo_compiling():
        return _new_plan(module, method, arguments, [])
    plans, key = memory(module).plans, (method, torch.is_grad_enabled(), call_form(arguments))
    owner, watch, plan = plans.get(key, (None, None, None))
    if owner is not module or watch.has_changed():  # nn.DataParallel's replicas share one Memory
        plan = _new_plan(module, method, arguments, watched := list[nn.Module]())
        plans[key] = module, Watch(watched), plan
    return plan


def _new_plan(module: nn.Module, method: str, arguments: Arguments, watched: list[nn.Module]) -> _Plan:
    name, lists_layers, takes = find_rule(module, method)
    watched += skeleton(module) if lists_layers else [*module.modules()]
    if lists_layers or name in SHAPES:  # these are checked on samples of their own, and take nothing else
        if len(arguments) > 1 + len(takes) or any(x not in (None, *takes) for x, _ in arguments):
            return _Plan()
        arguments = ()
    sized = tuple((x, (y[0], *map(index, y[1:])) if isinstance(y, tuple) else y) for x, y in arguments)
    reason = DECLINED if name is None else refusal(module, method, sized)
    if reason not in (None, DECLINED) and not torch.compiler.is_dynamo_compiling():
        title = "TPA" if isinstance(module, PlainTPA) else type(module).__name__
        warnings.warn(f"{title} runs unfused, since {reason}.", stacklevel=1)
    if reason is not None or not lists_layers:
        return _Plan(fusion_rules[name] if reason is None else None)
    steps = inline(as_steps(fusion_rules[name](module)), watched)
    return _Plan() if any(isinstance(x, Call) and x.required for x in steps) else _Plan(match(steps), takes)


class TPA(PlainTPA):
    """Temporal Periodic Alignment, for a model of your own: features [N, P, T, C] -> [N, P, K, C].

    Args:
        channels: Width of the features (C).
        fused: Run on the fused operations, as after `fuse`. The state dict is the same.
        **sizes: heads (the largest number up to 8 that divides C), blocks (6), ffn_width (2 C), tokens (K,
            1), period (30), components (1), position ("afpe") and decompose (True).

    Example:
        pooled = gaitformer.TPA(64, fused=True)(features)  # in place of features.amax(dim=2, keepdim=True)
    """

    def __init__(self, channels: int, fused: bool = False, **sizes: Any) -> None:
        super().__init__(channels, **sizes)
        if fused:
            fuse(self)
