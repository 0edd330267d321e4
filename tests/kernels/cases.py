"""The operations behind one interface, their inputs, and the tolerance."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch

import gait_kernels
from gait_kernels import Conv, Fork
from gait_kernels.arcface.reference import arcface_loss
from gait_kernels.backbone.horizontal_pool.reference import pool_bands
from gait_kernels.backbone.maps import to_maps
from gait_kernels.backbone.norm_activation.reference import norm_activate_both
from gait_kernels.backbone.norm_add.reference import norm_add_activate, norm_add_fork
from gait_kernels.backbone.stem.reference import stem_activate
from gait_kernels.backbone.time_pool.reference import norm_add_peak
from gait_kernels.temporal.cross_attention.reference import cross_attend
from gait_kernels.temporal.decomposition.reference import decompose
from gait_kernels.temporal.position_add.reference import add_position
from gait_kernels.temporal.tokens import op as tokens
from gait_kernels.temporal.tokens import reference as tokens_reference
from gait_kernels.temporal.two_streams.reference import open_streams


def two_blocks(open_them, frames, table, numbers, first, second, lengths):
    """The streams are separate outputs, or the full one's offset would hide the seasonal one's error."""
    streams = open_them(
        frames, table, numbers, lengths, heads=first.shape[1], tokens=first.shape[4], blocks=2
    )
    return streams.trend, *streams.attend(first), *streams.attend(second)


class Norm:
    """A norm of these very tensors, so that gradients reach them."""

    def __init__(self, weight, bias, training):
        ramp = torch.linspace(0, 1, len(weight), device=weight.device).to(weight.dtype)
        self.weight, self.bias, self.training, self.momentum, self.eps = weight, bias, training, 0.1, 1e-5
        self.running_mean, self.running_var, self.num_batches_tracked = (
            ramp - 0.5,
            ramp + 0.5,
            ramp.new_zeros(()),
        )


def next_layer(conv, bias, shape):
    if conv is None:
        return Fork() if shape.two_readers else None
    return Conv(conv, bias, *shape.geometry)


def with_norm(operation, maps, weight, bias, conv, conv_bias, shape):
    conv = next_layer(conv, conv_bias, shape)
    outputs = operation(maps, Norm(weight, bias, shape.norm == "training"), shape.pool, conv, shape.slope)
    return outputs if shape.two_readers else outputs[1]


def with_shortcut(operation, maps, weight, bias, shortcut, own_weight, own_bias, shape):
    training = shape.norm == "training"
    own_norm = None if own_weight is None else Norm(own_weight, own_bias, training)
    return operation(maps, Norm(weight, bias, training), shortcut, own_norm, shape.slope)


def as_block_end(once, twice, *arguments):
    return with_shortcut(twice if arguments[-1].two_readers else once, *arguments)


def over_time(operation, *arguments):
    return with_shortcut(lambda maps, *rest: operation(maps, arguments[-1].map_steps, *rest), *arguments)


def as_stem(operation, first, first_bias, weight, bias, conv, frames, shape):
    """The frames are given as whole sixteenths, so that no gradient is asked for them.

    The norm cancels the first bias's gradient. Adding the bias to the result gives it a size to compare with.
    """
    norm, layer = Norm(weight, bias, shape.norm == "training"), Conv(first, first_bias, *shape.stem_geometry)
    conv = next_layer(conv, None, shape)
    activated, last = operation(frames.to(first.dtype) / 16, layer, norm, shape.pool, conv, shape.slope)
    outputs = (activated, last) if shape.two_readers else (last,)
    return outputs if first_bias is None else (*outputs, 30 * first_bias[None])


def token_steps(module, update, bias, residual, trend, lateral, lateral_bias):
    return (
        *module.add_norm(update, bias, residual),
        *module.merge_streams(update, bias, residual, trend, lateral, lateral_bias),
        module.bias_gelu(update, bias),
        module.product(update.mT, update, bias[:, :, None].to(update.dtype)),
        module.product(update, update.mT),
    )


def margin_loss(operation, features, classifier, labels, scale):
    return operation(features, classifier, labels, scale, 0.3, 0.1).view(1, 1)


def pooling(operation, maps, weight, bias, steps, bands, training, slope):
    return operation(maps, steps, bands, None if weight is None else Norm(weight, bias, training), slope)


SEPARATE = {
    "position_add": (gait_kernels.add_position, add_position),
    "decomposition": (gait_kernels.decompose, decompose),
    "cross_attention": (gait_kernels.cross_attend, cross_attend),
}
ON_CLIPS = SEPARATE | {
    "two_streams": (
        partial(two_blocks, gait_kernels.open_streams),
        partial(two_blocks, lambda *arguments, heads, tokens, blocks: open_streams(*arguments, tokens)),
    )
}
ON_MAPS = {
    "norm_activation": (
        partial(with_norm, gait_kernels.norm_activate_both),
        partial(with_norm, norm_activate_both),
    ),
    "horizontal_pool": (partial(pooling, gait_kernels.pool_bands), partial(pooling, pool_bands)),
}
OTHERS = {
    "norm_add": (
        partial(as_block_end, gait_kernels.norm_add_activate, gait_kernels.norm_add_fork),
        partial(as_block_end, norm_add_activate, norm_add_fork),
    ),
    "time_pool": (partial(over_time, gait_kernels.norm_add_peak), partial(over_time, norm_add_peak)),
    "stem": (partial(as_stem, gait_kernels.stem_activate), partial(as_stem, stem_activate)),
    "tokens": (partial(token_steps, tokens), partial(token_steps, tokens_reference)),
    "arcface": (partial(margin_loss, gait_kernels.arcface_loss), partial(margin_loss, arcface_loss)),
}
OPERATIONS = ON_CLIPS | ON_MAPS | OTHERS
every_operation = pytest.mark.parametrize("name", OPERATIONS)
every_separate_operation = pytest.mark.parametrize("name", SEPARATE)
every_clip_operation = pytest.mark.parametrize("name", ON_CLIPS)
every_map_operation = pytest.mark.parametrize("name", ON_MAPS)

# A few roundings of the result in fp32, and one in 16 bits.
FLOORS = {torch.float32: 1e-6, torch.float16: 2**-11, torch.bfloat16: 2**-8}
GPU = torch.cuda.is_available()
needs_products = pytest.mark.skipif(
    GPU and not gait_kernels.uses_triton(torch.device("cuda"), products=True),
    reason="this card runs TPA's products in PyTorch",
)


def shapes_and_dtypes(shapes):
    """Every pair, but for bf16 in the interpreter: that runs in fp32, so one shape covers the casts."""
    pairs = [(s, d) for s in shapes for d in FLOORS if GPU or d != torch.bfloat16 or s == list(shapes)[2]]
    return pytest.mark.parametrize(("shape", "dtype"), pairs, ids=str)


@dataclass(frozen=True)
class Shape:
    clips: int = 2
    parts: int = 2
    steps: int = 30
    channels: int = 24
    rows: int = 8
    period: int = 30
    lengths: tuple | None = None
    max_gap: int = 5
    offset: float = 0.0
    tokens: int = 1
    # Feature maps have `clips` times `map_steps` frames.
    map_steps: int = 2
    height: int = 4
    width: int = 6
    depth: int | None = None  # of 3D maps
    pool: int = 2
    conv: bool = True
    outputs: int = 6  # that convolution's
    geometry: tuple = (1, 1)  # its stride and padding, and perhaps its dilation and groups
    conv_bias: bool = False
    two_readers: bool = False
    shortcut_norm: bool = True
    stem: tuple = (1, 5, 5)  # the first convolution's input channels and kernel size
    stem_geometry: tuple = (1, 2)
    classes: int = 7
    scale: float = 32.0
    bands: tuple = (2, 1)
    norm: str | None = "training"
    slope: float = 0.01
    levels: int | None = None  # so few distinct values that most maxima are tied


def make_arguments(name, shape, dtype=torch.float32, device="cpu"):
    if name in ON_CLIPS:
        arguments = cast(clip_arguments(name, shape), dtype)
    else:
        makers = {"tokens": token_arguments, "arcface": arcface_arguments}
        arguments = makers.get(name, partial(map_arguments, name))(shape, dtype)
    return [argument.to(device) if torch.is_tensor(argument) else argument for argument in arguments]


def clip_arguments(name, shape):
    """Frame numbers repeat and skip. Padding holds NaN, and frame numbers that are out of order."""
    frames = torch.randn(shape.clips, shape.parts, shape.steps, shape.channels) + shape.offset
    numbers = torch.randint(shape.max_gap + 1, (shape.clips, shape.steps)).cumsum(1)
    lengths = None if shape.lengths is None else torch.tensor(shape.lengths)
    for clip, length in enumerate(shape.lengths or ()):
        frames[clip, :, length:] = torch.nan
        numbers[clip, length:] = torch.randint(-(10**9), 10**9, (shape.steps - length,))
    table = torch.randn(shape.period, shape.channels)
    queries = 2 * torch.randn(shape.clips, shape.parts, shape.rows, shape.channels) / shape.channels**0.5
    if name == "two_streams":
        size = (2, 2, shape.rows, shape.clips, shape.parts, shape.tokens, shape.channels)
        return frames, table, numbers, *(2 * torch.randn(size) / shape.channels**0.5), lengths
    return {
        "position_add": (frames, table, numbers, lengths),
        "decomposition": (frames, numbers, shape.period, lengths),
        "cross_attention": (frames, queries, lengths),
    }[name]


def map_arguments(name, shape, dtype):
    """As under autocast, the norm stays in fp32. Its weights have both signs."""
    depth = [shape.depth] if shape.depth else []
    size = (shape.clips * shape.map_steps, *depth, shape.height, shape.width, shape.channels)
    pixels = torch.randn(size) if shape.levels is None else torch.randint(shape.levels, size).float()
    maps, wide = to_maps(pixels + shape.offset).to(dtype), torch.promote_types(dtype, torch.float32)
    weight, bias = torch.randn(2, shape.channels, dtype=wide)
    if name == "horizontal_pool":
        norm = (weight, bias) if shape.norm else (None, None)
        return maps, *norm, shape.map_steps, shape.bands, shape.norm == "training", shape.slope
    if name in ("norm_add", "time_pool"):
        own_norm = torch.randn(2, shape.channels, dtype=wide) if shape.shortcut_norm else (None, None)
        return (
            maps,
            weight,
            bias,
            torch.randn_like(maps) if shape.levels is None else maps.flip(2),
            *own_norm,
            shape,
        )
    inputs = shape.channels // Conv(None, None, *shape.geometry).groups
    conv = (
        (torch.randn(shape.outputs, inputs, *[3] * (maps.ndim - 2)) / inputs**0.5).to(dtype)
        if shape.conv
        else None
    )
    if name == "norm_activation":
        return (
            maps,
            weight,
            bias,
            conv,
            torch.randn(shape.outputs).to(dtype) if shape.conv_bias else None,
            shape,
        )
    first = torch.randn(shape.channels, *shape.stem).div(4).to(dtype)
    frames = to_maps(torch.randint(shape.levels or 17, (*size[:-1], shape.stem[0])) + int(16 * shape.offset))
    first_bias = torch.randn(shape.channels).to(dtype) if shape.conv_bias else None
    return first, first_bias, weight, bias, conv, frames, shape


def token_arguments(shape, dtype):
    """As under autocast, the residual tokens and the biases stay in fp32."""
    count, channels, wide = (
        shape.clips * shape.parts,
        shape.channels,
        torch.promote_types(dtype, torch.float32),
    )
    update, residual = torch.randn(2, 2, count, channels, dtype=wide)
    trend, lateral = torch.randn(count, channels), torch.randn(channels, channels) / channels**0.5
    biases = torch.randn(3, channels, dtype=wide)
    return (
        update.to(dtype),
        biases[:2],
        residual + shape.offset,
        trend.to(dtype),
        lateral.to(dtype),
        biases[2],
    )


def arcface_arguments(shape, dtype):
    """The first feature points nearly at its own class, and the last one nearly away from it."""
    features = torch.randn(shape.clips, shape.parts, shape.channels)
    classifier = torch.randn(shape.parts, shape.classes, shape.channels) / 50
    labels = torch.randint(shape.classes, (shape.clips,))
    features[0, 0] += 200 * classifier[0, labels[0]]
    features[-1, -1] -= 500 * classifier[-1, labels[-1]]
    return features.to(dtype), classifier.to(dtype), labels, shape.scale


def is_float(argument):
    return torch.is_tensor(argument) and argument.is_floating_point()


def cast(arguments, dtype):
    return [argument.to(dtype) if is_float(argument) else argument for argument in arguments]


def to_cpu(arguments):
    return [argument.cpu() if torch.is_tensor(argument) else argument for argument in arguments]


def leaves(arguments):
    return [argument.detach().requires_grad_() if is_float(argument) else argument for argument in arguments]


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def random_like(tensor):
    """Drawn on the CPU, so that a GPU is tested on the very numbers that pass without one."""
    return torch.randn_like(tensor, device="cpu").to(tensor.device)


def make_grads(name, arguments):
    """Random gradients for the outputs. Where an output is padded, its gradient there is NaN."""
    frames, lengths = arguments[0], arguments[-1]
    if name not in SEPARATE:
        outputs = as_tuple(OPERATIONS[name][1](*arguments))
        return list(map(random_like, outputs))
    if name == "cross_attention":
        return [random_like(arguments[1])]
    grads = [random_like(frames) for _ in range(2 if name == "decomposition" else 1)]
    if name == "position_add" and lengths is not None:
        grads[0][frames.isnan()] = torch.nan
    return grads


def outputs_and_gradients(function, arguments, grads):
    arguments = leaves(arguments)
    outputs = as_tuple(function(*arguments))
    gradients = torch.autograd.grad(outputs, list(filter(is_float, arguments)), grads)
    return [output.detach() for output in outputs] + list(gradients)


def assert_matches_reference(name, arguments, grads=None, function=None):
    """Against fp64, each result may err twice as much as PyTorch does in that dtype, plus a floor.

    PyTorch's error is the larger of its error on this device and on the CPU. On tensors this small, either
    may round luckily, and a GPU is then held to no tighter a bound than the interpreter is.
    """
    fused, reference = OPERATIONS[name]
    grads = grads or make_grads(name, arguments)
    got = outputs_and_gradients(function or fused, arguments, grads)
    own = outputs_and_gradients(reference, arguments, grads)
    on_cpu = outputs_and_gradients(reference, *map(to_cpu, (arguments, grads))) if GPU else own
    # On an H200, this crashed in cuDNN for maps of a single pixel.
    exact = outputs_and_gradients(reference, *(cast(to_cpu(x), torch.float64) for x in (arguments, grads)))
    for index, (result, baseline, other, truth) in enumerate(zip(got, own, on_cpu, exact, strict=True)):
        assert (result.dtype, result.shape) == (baseline.dtype, baseline.shape)
        error = (result.cpu() - truth).norm()
        allowed = 2 * max((x.cpu() - truth).norm() for x in (baseline, other))
        allowed += FLOORS[arguments[0].dtype] * truth.norm()
        assert error <= allowed, f"{name}, result {index}: error {error:.3g}, allowed {allowed:.3g}"
