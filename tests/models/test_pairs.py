"""Frame pairs in the model and in the samplers, and the head whose parts have unit length."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from gaitformer.data.sampling import Sampling
from gaitformer.masks.sequence import Label, Sequence
from gaitformer.models.heads import NeckHead, UnitHead
from gaitformer.models.pairs import partner_indices
from gaitformer.runs.run import build_model
from gaitformer.training.batches import draw_batch
from gaitformer.training.samplers import build_sampler
from tests.variants import variant_config

CPU = torch.device("cpu")


def nearest(numbers, gap):
    return [min(numbers, key=lambda x, n=n: (abs(x - n - gap), -x)) for n in numbers]


@given(st.lists(st.integers(0, 5), min_size=1, max_size=12), st.integers(1, 4), st.integers(-9, 99))
def test_a_partner_is_the_frame_nearest_to_the_gap_later(steps, gap, padding):
    numbers = np.cumsum(steps).tolist()
    padded = torch.tensor([[*numbers, padding, padding]])
    for places in (
        partner_indices(torch.tensor([numbers]), gap),
        partner_indices(padded, gap, torch.tensor([len(numbers)]))[:, : len(numbers)],
    ):
        assert [numbers[x] for x in places[0]] == nearest(numbers, gap)


@pytest.mark.parametrize("fused", [False, True])
def test_chunks_padding_and_given_pairs_change_no_embedding(fused):
    model = build_model(variant_config("recipe"), fused).double().eval()
    numbers = torch.tensor([[0, 0, 1, 2, 4, 5, 9, 11]])
    frames = torch.rand(12, 64, 44, dtype=torch.float64)
    expected = model(torch.stack([frames[numbers], frames[None, [2, 2, 4, 4, 5, 9, 11, 11]]], dim=2), numbers)
    padded = F.pad(frames[numbers], (0, 0, 0, 0, 0, 3), value=torch.nan), F.pad(numbers, (0, 3))
    with torch.no_grad():
        torch.testing.assert_close(model(frames[numbers], numbers), expected)
        torch.testing.assert_close(model(*padded, torch.tensor([8])), expected)
        model.chunk_elements = 3 * model.largest_map
        torch.testing.assert_close(model(frames[numbers], numbers), expected)


def test_a_model_without_pairs_refuses_them():
    with pytest.raises(ValueError, match="expected floats"):
        build_model(variant_config("full"))(torch.rand(2, 3, 2, 64, 44))


def test_training_brings_each_frame_s_partner_and_augments_both_alike():
    numbers = np.array([0, 1, 2, 3, 7, 8, 10, 11, 20, 21, 22, 26])
    frames = np.broadcast_to(numbers[:, None, None] + 1, (12, 64, 64)).astype(np.uint8)
    walks = [Sequence(Label(name, "a", "b"), frames, numbers) for name in "xy"]
    config, partners = (
        variant_config("recipe", augment__erase=1),
        dict(zip(numbers, nearest(numbers, 2), strict=True)),
    )
    batch = draw_batch(build_sampler(config, walks), config, 1, CPU)
    shown = (255 * batch.frames.amax(dim=(3, 4))).round() - 1
    assert shown.tolist() == [[[n, partners[n]] for n in clip] for clip in batch.frame_numbers.tolist()]
    erased = batch.frames == 0
    assert erased.any() and torch.equal(erased[:, :, 0], erased[:, :, 1])


@given(st.integers(1, 3000), st.sampled_from([1, 8, 30, 64]), st.integers(1, 3))
def test_sparse_samples_come_with_their_partners(length, frames, gap):
    sampling = Sampling(frames, 30, gap=gap)
    picked = sampling.indices(length)
    assert len(picked) == sampling.count(length) and (np.diff(picked) >= 0).all()
    assert picked[0] >= 0 and picked[-1] < length
    if length <= 1.5 * gap * len(picked):
        assert (picked == Sampling(frames, 30).indices(length)).all()
    elif frames >= 30:
        assert np.isin(picked + gap, picked).mean() > 0.7 and picked[-1] - picked[0] > 0.7 * length


def test_the_unit_head_trains_as_the_neck_and_retrieves_with_its_norm():
    neck, unit, tokens = NeckHead(3, 4, 5, 6), UnitHead(3, 4, 5, 6), torch.randn(7, 3, 1, 4)
    neck.class_features(neck(3 * tokens + 1))
    neck.norm.weight.data.normal_(), neck.norm.bias.data.normal_()
    unit.load_state_dict(neck.state_dict())
    assert torch.equal(unit(tokens), neck(tokens))
    expected = F.normalize(neck.eval().class_features(neck(tokens)), dim=2)
    torch.testing.assert_close(unit.eval()(tokens)[:, :, 0], expected)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(unit(tokens)[:, :, 0], expected)
