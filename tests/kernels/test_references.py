"""The references against their definitions, written out as loops."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gait_kernels.temporal.cross_attention.reference import cross_attend
from gait_kernels.temporal.decomposition.reference import decompose
from gait_kernels.temporal.decomposition.windows import trend_windows
from gait_kernels.temporal.position_add.reference import add_position


def test_position_add_gathers_by_frame_number():
    table = torch.tensor([[10.0], [20.0], [30.0]])
    out = add_position(torch.ones(1, 1, 5, 1), table, torch.tensor([[0, 2, 3, 7, 8]]), torch.tensor([4]))
    assert out.flatten().tolist() == [11, 31, 11, 21, 0]


@given(
    gaps=st.lists(st.integers(0, 12), min_size=1, max_size=40),
    period=st.integers(1, 35),
    pad=st.integers(0, 3),
)
def test_trend_is_the_mean_over_one_period(gaps, period, pad):
    numbers = torch.tensor(gaps).cumsum(0).tolist()
    values = torch.randn(len(numbers), dtype=torch.float64)
    expected = []
    for n in numbers:
        start = max(numbers[0], min(n - period // 2, numbers[-1] + 1 - period))
        expected.append(values[[start <= m < start + period for m in numbers]].mean().item())

    frames = torch.cat([values, torch.full((pad,), torch.nan)]).view(1, 1, -1, 1)
    lengths = torch.tensor([len(numbers)]) if pad else None
    trend, seasonal = decompose(frames, torch.tensor([numbers + [-5] * pad]), period, lengths)
    assert trend.flatten().tolist() == pytest.approx(expected + [0] * pad)
    torch.testing.assert_close(trend + seasonal, frames.nan_to_num())


def test_a_sine_of_the_period_has_no_trend_even_at_the_ends():
    numbers = torch.arange(77)
    sine = torch.sin(2 * math.pi * numbers.double() / 30 + 1).view(1, 1, -1, 1)
    trend, _ = decompose(sine, numbers[None], 30)
    assert trend.abs().max() < 1e-14


def test_a_clip_within_one_period_gets_its_mean():
    frames = torch.randn(1, 2, 30, 3)
    trend, _ = decompose(frames, torch.arange(30)[None], 30)
    torch.testing.assert_close(trend, frames.mean(dim=2, keepdim=True).expand_as(frames))


def test_frame_numbers_out_of_order_are_refused():
    with pytest.raises(RuntimeError, match="never decrease"):
        decompose(torch.zeros(1, 1, 3, 1), torch.tensor([[0, 2, 1]]), 30)


def test_attention_is_sdpa_with_the_frames_as_keys_and_values():
    frames, queries = torch.randn(2, 3, 9, 5), torch.randn(2, 3, 4, 5)
    frames[1, :, 6:] = torch.nan
    out = cross_attend(frames, queries, torch.tensor([9, 6]))
    for clip, length in enumerate((9, 6)):
        x = frames[clip, :, :length]
        expected = torch.nn.functional.scaled_dot_product_attention(queries[clip], x, x, scale=1.0)
        torch.testing.assert_close(out[clip], expected)


def test_a_long_clip_s_running_sums_give_the_matrix_s_trend(monkeypatch):
    frames, numbers = torch.randn(2, 2, 600, 3) + 100, torch.randint(3, (2, 600)).cumsum(1)
    lengths = torch.tensor([600, 70])
    got = decompose(frames, numbers, 30, lengths)
    monkeypatch.setattr("gait_kernels.temporal.decomposition.reference.MAX_MATRIX_STEPS", 600)
    expected = [part.float() for part in decompose(frames.double(), numbers, 30, lengths)]
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("lengths", [None, torch.tensor([40, 1, 17])])
def test_compiled_windows_are_the_same_and_need_no_searchsorted(lengths):
    """Inductor's searchsorted fails on a GPU for one clip, or for the default frame numbers."""
    numbers, graphs = torch.randint(4, (3, 40)).cumsum(1), []
    compiled = torch.compile(trend_windows, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    torch.testing.assert_close(compiled(numbers, 30, lengths), trend_windows(numbers, 30, lengths))
    assert "searchsorted" not in graphs[0].code
