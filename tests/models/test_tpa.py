import math
import sys

import pytest
import torch
import torch.nn.functional as F

from gait_kernels.temporal.two_streams.reference import pool_time
from gaitformer import TPA
from gaitformer.models.temporal.positions import fourier_bases, sinusoid
from gaitformer.models.temporal.tam import TAMBlock
from tests.helpers import relative_error
from tests.processes import run_python

both_paths = pytest.mark.parametrize("fused", [False, True], ids=["reference", "fused"])


def small_tpa(fused, **settings):
    torch.manual_seed(1)
    tpa = TPA(24, fused, **{"heads": 3, "blocks": 2, "period": 7, "components": 2} | settings)
    for name, parameter in tpa.named_parameters():
        if "norm" in name:  # the fused path moves these into other layers
            parameter.data += 0.3 * torch.randn_like(parameter)
    return tpa


def padded_clips(dtype=torch.float32, device="cpu", steps=12):
    features = torch.randn(3, 2, steps, 24, dtype=dtype) + 2
    numbers = torch.randint(4, (3, steps)).cumsum(1)
    features[1, :, 1:], features[2, :, 7:], numbers[2, 7:] = torch.nan, torch.inf, -3
    return features.to(device), numbers.to(device), torch.tensor([steps, 1, 7], device=device)


def output_and_gradients(tpa, features, *others):
    features = features.clone().requires_grad_()
    output = tpa(features, *others)
    return [output, *torch.autograd.grad(output.sin().sum(), [features, *tpa.parameters()])]


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("steps", [12, 40])
def test_the_fused_algebra_is_exact(tokens, steps):
    clips = padded_clips(torch.float64, steps=steps)
    got, expected = (
        output_and_gradients(small_tpa(f, tokens=tokens).double(), *clips) for f in (True, False)
    )
    assert got[0].shape == (3, 2, tokens, 24)
    assert max(map(relative_error, got, expected)) < 1e-12


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, 12),
        ({"tokens": 6}, 12),
        ({}, 40),
        ({"position": "sinusoidal", "blocks": 1}, 12),
        ({"decompose": False, "tokens": 2, "blocks": 1}, 12),
    ],
)
def test_triton_agrees_with_the_fp64_reference(triton_device, settings, steps):
    features, *others = padded_clips(device=triton_device, steps=steps)
    got = output_and_gradients(small_tpa(True, **settings).to(triton_device), features, *others)
    reference = small_tpa(False, **settings).to(triton_device, torch.float64)
    assert max(map(relative_error, got, output_and_gradients(reference, features.double(), *others))) < 2e-5


@pytest.mark.parametrize(
    ("steps", "operators"),
    [(12, ["streams_prepare", "streams_attend"]), (33, ["position_add", "decomposition", "cross_attention"])],
)
def test_fused_tpa_traces_as_one_graph_and_exports(triton_device, steps, operators):
    tpa, clips = small_tpa(True, blocks=1).to(triton_device), padded_clips(device=triton_device, steps=steps)
    compiled = torch.compile(tpa, fullgraph=True, dynamic=False, backend="aot_eager")
    torch.testing.assert_close(output_and_gradients(compiled, *clips), output_and_gradients(tpa, *clips))
    graph = str(torch.export.export(tpa, clips))
    assert all(f"gait_kernels.{name}" in graph for name in operators)


@both_paths
def test_padding_never_reaches_a_result(fused):
    tpa, (features, numbers, lengths) = small_tpa(fused, tokens=2), padded_clips()
    together = tpa(features, numbers, lengths)
    for clip, length in enumerate(lengths):
        alone = tpa(features[clip, None, :, :length], numbers[clip, None, :length])
        torch.testing.assert_close(together[clip], alone[0])


@both_paths
def test_frame_numbers_matter_only_up_to_the_period(fused):
    tpa, features, numbers = small_tpa(fused), torch.randn(1, 2, 10, 24), torch.arange(10)[None]
    torch.testing.assert_close(tpa(features, numbers + 7), tpa(features))
    assert relative_error(tpa(features, numbers + 3), tpa(features)) > 1e-3


def test_a_block_is_equation_5():
    """Against PyTorch's own multi-head attention."""
    block = TAMBlock(12, heads=3, ffn_width=20)
    x, h, trend = torch.randn(3, 1, 4, 2, 12)
    full, seasonal = torch.randn(2, 1, 4, 9, 12)

    def stream(weights, tokens, frames):
        ours, theirs = weights.attention, torch.nn.MultiheadAttention(12, 3, batch_first=True)
        theirs.in_proj_weight.data = torch.cat([ours.query.weight, ours.key.weight, ours.value.weight])
        theirs.in_proj_bias.data = torch.cat([ours.query.bias, torch.zeros(12), ours.value.bias])
        theirs.out_proj = ours.out
        tokens = tokens + theirs(F.layer_norm(tokens[0], [12]), frames[0], frames[0])[0]
        return tokens + weights.ffn(F.layer_norm(tokens, [12]))

    h_next = stream(block.full_stream, x, full)
    x_next = (h_next + block.lateral(trend + stream(block.seasonal_stream, h, seasonal))) / 2
    torch.testing.assert_close(block(x, h, full, seasonal, trend, None), (x_next, h_next))


@pytest.mark.parametrize(("channels", "heads"), [(1, 1), (37, 1), (100, 5), (256, 8)])
def test_any_number_of_channels_fits(channels, heads):
    reference, fused = TPA(channels, blocks=1), TPA(channels, fused=True, blocks=1)
    fused.load_state_dict(reference.state_dict())
    features = torch.randn(2, 7, 5, channels)
    assert reference.heads == heads
    torch.testing.assert_close(fused(features), reference(features))


def test_importing_it_brings_no_data_command_line_or_plotting_library():
    script = (
        "import sys, torch; had = {*sys.modules}; from gaitformer import TPA; print(*{*sys.modules} - had)"
    )
    added = run_python("-c", script).stdout.split()
    packages = {name.partition(".")[0] for name in added} - sys.stdlib_module_names
    assert packages <= {"gaitformer", "gait_kernels", "torch", "nvtx", "sympy", "mpmath"}
    assert not any(
        name.startswith(("gaitformer.data", "gaitformer.cli", "gaitformer.reports.plots")) for name in added
    )


@both_paths
@pytest.mark.parametrize("decompose", [False, True])
def test_without_positions_the_order_within_a_period_does_not_matter(fused, decompose):
    features = torch.randn(1, 2, 7, 24)
    blind, seeing = (small_tpa(fused, position=x, decompose=decompose) for x in ("none", "sinusoidal"))
    torch.testing.assert_close(blind(features.flip(2)), blind(features))
    assert relative_error(seeing(features.flip(2)), seeing(features)) > 1e-3


def test_the_vanilla_decoder_is_one_stream():
    decoder, features = small_tpa(False, position="none", decompose=False), torch.randn(1, 2, 9, 24)
    first, second = decoder.blocks
    expected = second(first(decoder.x_token.expand(1, 2, 1, 24), features, None), features, None)
    torch.testing.assert_close(decoder(features), expected)


def test_the_sinusoid_is_the_transformer_s():
    expected = [f(50 / 10000 ** (c / 5)) for c in (0, 2, 4) for f in (math.sin, math.cos)][:5]
    assert sinusoid(torch.tensor([[50]]), 5, torch.float64)[0, 0].tolist() == pytest.approx(expected)


def test_bases_start_at_one_cycle_per_period():
    angles = torch.outer(torch.arange(30.0), torch.tensor([1.0, 8, 15, 22])).double() * 2 * math.pi / 30
    torch.testing.assert_close(fourier_bases(30, 4), torch.cat([angles.cos(), angles.sin()], dim=1).float())


@pytest.mark.parametrize(("steps", "stretches"), [(30, 1), (30, 4), (2, 5)])
def test_the_trend_is_pooled_to_equal_stretches(steps, stretches):
    frames = torch.randn(2, 3, steps, 4)
    torch.testing.assert_close(
        pool_time(frames, stretches, None), F.adaptive_avg_pool2d(frames, (stretches, 4))
    )


@both_paths
@pytest.mark.parametrize("length", [0, 6])
def test_impossible_lengths_are_refused(fused, length):
    with pytest.raises(RuntimeError, match="lengths must be from 1 to T"):
        small_tpa(fused)(torch.zeros(1, 1, 5, 24), lengths=torch.tensor([length]))


@pytest.mark.parametrize("lengths", [None, torch.tensor([5, 2, 4])])
def test_the_reference_cuts_a_batch_that_a_gpu_s_attention_would_refuse(monkeypatch, lengths):
    tpa, features, sizes = TPA(8, blocks=1), torch.randn(3, 3, 5, 8), []
    expected, sdpa = tpa(features, None, lengths), torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr("gaitformer.models.temporal.tam.MAX_SDPA_BATCH", 4)
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention", lambda *x: sizes.append(len(x[0])) or sdpa(*x)
    )
    torch.testing.assert_close(tpa(features, None, lengths), expected)
    assert sizes == [4, 4, 1] * 2
