"""Offsets past int32, and more programs than grid axes 1 and 2 hold.

The tensors are real, but only their ends are written, and the interpreter runs only the last programs.
"""

import math

import pytest
import torch

from bench.launches import intercepting
from gait_kernels import Conv
from gait_kernels.backbone.batch_norm.op import normalization
from gait_kernels.backbone.maps import to_maps, to_pixels
from gait_kernels.backbone.stem.op import operands
from gait_kernels.temporal.decomposition.windows import trend_windows
from tests.kernels.cases import (
    OPERATIONS,
    Norm,
    Shape,
    every_map_operation,
    every_separate_operation,
    is_float,
    make_arguments,
    make_grads,
    needs_products,
    outputs_and_gradients,
)


def needs_room(interpreter):
    if not interpreter and torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free GPU memory")
    return "cpu" if interpreter else "cuda"


def assert_last_part_is_right(name, size, device, interpreter):
    """Run on [N, P, T, C] tensors whose memory is touched only at the end, and check that end."""
    clips, parts, steps, channels = size
    small = make_arguments(
        name, Shape(1, 1, steps, channels, lengths=(max(steps - 1, 1),)), torch.float16, device
    )
    small_grads = make_grads(name, small)

    def enlarge(tensor):
        if not torch.is_tensor(tensor) or (is_float(tensor) and tensor.ndim == 2):
            return tensor
        if not is_float(tensor):
            return tensor.expand(clips, *tensor.shape[1:]).contiguous()
        large = tensor.new_empty(clips, parts, *tensor.shape[2:])
        large[-1, -1] = tensor[0, 0]
        return large

    if interpreter:
        interpreter.last_programs = 4
    fused, _ = OPERATIONS[name]
    got = outputs_and_gradients(fused, list(map(enlarge, small)), list(map(enlarge, small_grads)))
    for result, expected in zip(got, outputs_and_gradients(fused, small, small_grads), strict=True):
        if result.ndim == 4:
            assert torch.equal(result[-1, -1], expected[0, 0])


@every_separate_operation
def test_offsets_past_int32(interpreter, name):
    size = (1100, 256, 30, 256)
    assert math.prod(size) > 2**31
    assert_last_part_is_right(name, size, needs_room(interpreter), interpreter)


@every_separate_operation
def test_more_clips_than_grid_axes_1_and_2_hold(interpreter, name):
    assert_last_part_is_right(name, (66_000, 1, 1, 4), "cpu" if interpreter else "cuda", interpreter)
    if interpreter:
        assert all(len(grid) == 1 for _, grid in interpreter.launches)


def at_the_end(small, axis, size):
    """A tensor of `size` along `axis` whose memory is touched only where `small` lies, at that axis's end."""
    large = small.new_empty(*small.shape[:axis], size, *small.shape[axis + 1 :])
    large.narrow(axis, size - 1, 1).copy_(small)
    return large


@every_map_operation
@pytest.mark.parametrize("frames", [66_000, 2**23 + 9], ids=["past the grid's axes", "past int32"])
def test_the_last_of_many_maps(interpreter, name, frames):
    device = needs_room(interpreter)
    shape = Shape(clips=1, map_steps=1, height=4, width=4, channels=16, norm="frozen", conv=False)
    maps, *others = make_arguments(name, shape, torch.float16, device)
    (grad,) = make_grads(name, [maps, *others])
    if interpreter:
        interpreter.last_programs = 2
    fused, _ = OPERATIONS[name]
    large_maps = to_maps(at_the_end(to_pixels(maps), 0, frames))
    large_grad = (
        at_the_end(grad, 0, frames)
        if name == "horizontal_pool"
        else to_maps(at_the_end(to_pixels(grad), 0, frames))
    )
    with torch.no_grad():
        assert torch.equal(fused(large_maps, *others)[-1], fused(maps, *others)[0])

    from gait_kernels.backbone.horizontal_pool import kernel as horizontal_pool
    from gait_kernels.backbone.norm_activation import kernel as norm_activation

    # The kernels are called one by one, since sums over memory that was never written are not finite.
    coefficients = normalization(maps, Norm(*others[:2], training=False)).coefficients

    def gradient(grad, maps):
        if name == "horizontal_pool":
            return horizontal_pool.backward(grad, to_pixels(maps), None, False, shape.bands)[0]
        return norm_activation.backward(
            to_pixels(grad), to_pixels(maps), coefficients, coefficients[:2], 0.01, 2
        )

    assert torch.equal(gradient(large_grad, large_maps)[-1], gradient(grad, maps)[0])


def test_sums_over_maps_reach_past_int32(interpreter):
    from gait_kernels.backbone.batch_norm import kernel as batch_norm
    from gait_kernels.backbone.norm_activation import kernel as norm_activation

    small = torch.randn(1, 64, 64, 64, device=needs_room(interpreter)).half()
    large, coefficients = at_the_end(small, 0, 2**13 + 1), torch.rand(6, 64, device=small.device)
    if interpreter:
        interpreter.last_programs = 1

    def last_partial_sums(pixels):
        launches = []
        with intercepting(lambda launch: (launch.start(), launches.append(launch))):
            batch_norm.moments(pixels, None, 1)
        return launches[0].arguments[1][-1], norm_activation.backward_sums(
            pixels, coefficients, 0.01, pixels
        )[2][-1]

    torch.testing.assert_close(last_partial_sums(large), last_partial_sums(small), rtol=0, atol=0)


@needs_products
def test_the_stem_reaches_past_int32(interpreter):
    from gait_kernels.backbone.stem import kernel

    device = needs_room(interpreter)
    first = Conv(torch.randn(16, 4, 3, 3, device=device), stride=(1, 2), padding=1)
    small, matrix, layer = operands(torch.randn(1, 4, 256, 64, device=device).half(), first)
    coefficients, grad = torch.rand(6, 16, device=device), torch.randn(1, 256, 32, 16).to(small)
    if interpreter:
        interpreter.last_programs = 8

    def results(count):
        frames = at_the_end(small, 0, count)
        out = kernel.forward(frames, matrix, coefficients, 0.01, layer)[-1].clone()
        sums = kernel.backward_sums(
            frames, matrix, coefficients, 0.01, layer, at_the_end(grad, 0, count), None, None
        )
        return out, sums[-1]

    torch.testing.assert_close(results(2**15 + 1), results(1), rtol=0, atol=0)


def test_the_maximum_over_time_reaches_past_int32(interpreter):
    from gait_kernels.backbone.time_pool import kernel

    small = torch.randn(1, 64, 8, 4, 64, device=needs_room(interpreter)).half()
    norms = (torch.rand(6, 64, device=small.device),)
    if interpreter:
        interpreter.last_programs = 4

    def results(clips):
        pixels = at_the_end(small, 0, clips).flatten(0, 1)
        out, kept = kernel.forward(pixels, pixels, norms, 64, 0.01)
        return [x[-1].clone() for x in (out, *kernel.backward(out, (pixels, pixels), norms, norms, kept, 64))]

    torch.testing.assert_close(results(2**14 + 1), results(1), rtol=0, atol=0)


@needs_products
def test_both_streams_reach_past_int32(interpreter):
    from gait_kernels.temporal.two_streams import kernel

    shape, clips = Shape(1, 1, 32, 512, rows=8), 2**18 + 1  # frames and queries both pass 2^31 elements
    frames, table, numbers, queries, *_ = make_arguments(
        "two_streams", shape, torch.float16, needs_room(interpreter)
    )
    if interpreter:
        interpreter.last_programs = 4

    def results(clips):
        large, u = at_the_end(frames, 0, clips), at_the_end(queries, 2, clips)
        large_numbers, windows = numbers.repeat(clips, 1), trend_windows(numbers, 30).repeat(1, clips, 1)
        centred, means, trend = kernel.prepare(large, table, large_numbers, windows, None, 1)
        del large
        out, p = kernel.attend(centred, means, windows, None, u)
        du, factors = kernel.attend_backward(out, centred, windows, p)
        dx = kernel.frames_gradient(trend, windows, None, (factors,), (out,), (u,))
        return [x.clone() for x in (trend[-1], out[:, :, -1], du[:, :, -1], dx[-1])]

    torch.testing.assert_close(results(clips), results(1), rtol=0, atol=0)
