"""The pattern of `fuse` for TPA: whether a module is still the TPA that we know, and its fused `forward`."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

import gait_kernels
from gaitformer.fusion.layers import forward_of, has_global_hooks, has_hooks, remembered
from gaitformer.fusion.tam import run_blocks, run_decoder_blocks, stack_weights
from gaitformer.models.layers import Bands, Peak, compute_dtype
from gaitformer.models.temporal.tam import CrossAttention, Stream, TAMBlock
from gaitformer.models.temporal.tpa import TPA

FORWARD, _ADD_POSITIONS = TPA.forward, TPA.add_positions
_NORM, _LINEAR, _ATTEND = nn.LayerNorm.forward, nn.Linear.forward, CrossAttention.attend
# What each module of a block computes, in the order of `modules()`
_STREAM = [Stream.forward, _NORM, CrossAttention.forward, *[_LINEAR] * 4, _NORM]
_STREAM += [nn.Sequential.forward, _LINEAR, nn.GELU.forward, _LINEAR]
_BLOCK = [TAMBlock.forward, *_STREAM, *_STREAM, _LINEAR]

edited_sources: dict[type, bool] = {}  # for each class that has been compared with its fused form


def forward(
    tpa: TPA, features: Tensor, frame_numbers: Tensor | None = None, lengths: Tensor | None = None
) -> Tensor:
    if reason := remembered(tpa, (), lambda: obstacle(tpa)):
        if not torch.compiler.is_compiling():
            warnings.warn(f"TPA runs unfused, since {reason}.", stacklevel=1)
        return FORWARD(tpa, features, frame_numbers, lengths)
    return _fused(tpa, features, frame_numbers, lengths)


def obstacle(tpa: Any) -> str | None:
    """Why the fused form would not compute what `tpa` does. AFPE is called as it is, so it may be edited."""
    if edited_sources.get(TPA) or (type(tpa).forward, type(tpa).add_positions) != (FORWARD, _ADD_POSITIONS):
        return "its code was edited"
    for index, block in enumerate(tpa.blocks):
        layers = list(block.modules())
        if any(has_hooks(layer) for layer in layers) or has_global_hooks():
            return f"block {index} has hooks"
        known = [forward_of(layer) for layer in layers] == (_BLOCK if tpa.decompose else _STREAM)
        if not (known and all(_is_usual(layer, tpa) for layer in layers)):
            return f"block {index} was edited"
    shapes = [[x.shape for x in block.parameters()] for block in tpa.blocks]
    return None if shapes and all(x == shapes[0] for x in shapes) else "its blocks differ in size"


def _is_usual(layer: Any, tpa: TPA) -> bool:
    if isinstance(layer, nn.LayerNorm):
        return layer.eps == 1e-5 and layer.bias is not None and len(layer.normalized_shape) == 1
    if isinstance(layer, CrossAttention):
        return type(layer).attend is _ATTEND and "attend" not in layer.__dict__
    if isinstance(layer, TAMBlock):
        first, second = (
            [x.shape for x in s.parameters()] for s in (layer.full_stream, layer.seasonal_stream)
        )
        return first == second and layer.lateral.bias is not None
    if isinstance(layer, Stream):
        x: Any = layer
        biased = x.attention.query, x.attention.value, x.attention.out, x.ffn[0], x.ffn[2]
        square = all(y.weight.shape == (tpa.channels,) * 2 for y in (*biased[:3], x.attention.key))
        usual = x.attention.heads == tpa.heads and x.ffn[1].approximate == "none"
        return square and usual and x.attention.key.bias is None and all(y.bias is not None for y in biased)
    return True


def _fused(tpa: TPA, features: Tensor, frame_numbers: Tensor | None, lengths: Tensor | None) -> Tensor:
    def derive() -> Any:
        table = tpa.table()
        with torch.autocast(table.device.type, enabled=False):
            return table, stack_weights(tpa.blocks, tpa.heads, table.dtype)

    frame_numbers = tpa.checked_numbers(features, frame_numbers, lengths)
    table, blocks = remembered(tpa, (compute_dtype(tpa.x_token), features.device), derive)
    features = tpa.before_table(features, frame_numbers, table)
    clips = (features, table, frame_numbers, lengths)
    with torch.autocast(features.device.type, enabled=False):
        if tpa.decompose:
            tokens = len(tpa.x_token)
            streams = gait_kernels.open_streams(*clips, heads=tpa.heads, tokens=tokens, blocks=len(blocks))
            x = run_blocks(blocks, torch.stack([tpa.x_token, tpa.h_token]), streams)
        else:
            x = run_decoder_blocks(blocks, tpa.x_token, gait_kernels.add_position(*clips), lengths)
    return x.view(*features.shape[:2], *tpa.x_token.shape)


def check_sources(module: nn.Module) -> None:
    """Notice an edit to the source of TPA or of the pooling: once, compare each with its fused form."""
    for kind, compare in ((TPA, _tpa_differs), (Bands, _bands_differ), (Peak, _peak_differs)):
        if isinstance(module, kind) and kind not in edited_sources:
            with (
                _disable_current_modes(),
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.device("cpu"),
                gait_kernels.without_triton(),
                torch.random.fork_rng(devices=[]),
            ):
                edited_sources[kind] = compare()


def _tpa_differs() -> bool:
    features = torch.randn(2, 2, 6, 4, dtype=torch.float64)
    timing = torch.arange(12).view(2, 6), torch.tensor([6, 4])
    for decompose, position in ((True, "afpe"), (False, "sinusoidal")):
        tpa = TPA(4, heads=2, blocks=2, tokens=2, period=3, position=position, decompose=decompose).double()
        if obstacle(tpa) or _differ(
            lambda x, y=tpa: FORWARD(y, x, *timing), lambda x, y=tpa: _fused(y, x, *timing), features
        ):
            return True
    return False


def _bands_differ() -> bool:
    maps = torch.randn(1, 2, 3, 4, 5, dtype=torch.float64)
    return _differ(Bands([2, 1]), lambda x: gait_kernels.pool_bands(x[0], 2, [2, 1]), maps)


def _peak_differs() -> bool:
    return _differ(
        Peak(), lambda x: x.amax(dim=1, keepdim=True), torch.randn(1, 2, 3, 4, 5, dtype=torch.float64)
    )


def _differ(plain: Callable[..., Tensor], fused: Callable[..., Tensor], x: Tensor) -> bool:
    """In their outputs, or in the gradient of their input."""
    outputs = [function(x.requires_grad_()) for function in (plain, fused)]
    first, second = (
        torch.cat([y.flatten(), torch.autograd.grad(y.sin().sum(), x)[0].flatten()]) for y in outputs
    )
    return first.shape != second.shape or not torch.allclose(first, second, rtol=1e-9, atol=1e-12)
