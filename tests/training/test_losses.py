import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from gaitformer.training.losses import add_angular_margin, arcface_loss, temporal_distances, triplet_loss


def test_triplet_vector():
    embeddings = torch.tensor([0, 1, 0.1, 3], requires_grad=True)
    loss, active = triplet_loss(embeddings.view(4, 1, 1, 1), torch.tensor([0, 0, 1, 1]), 0.2)
    loss.backward()
    assert (loss.item(), active.item()) == pytest.approx((1.0, 8))
    assert embeddings.grad.tolist() == pytest.approx([0.375, 0.125, -0.75, 0.25])


@given(labels=st.lists(st.integers(0, 3), min_size=2, max_size=10), tokens=st.integers(1, 3))
def test_triplet_loss_equals_the_sum_over_all_triplets(labels, tokens):
    torch.manual_seed(0)
    labels = torch.tensor(labels)
    embeddings = (0.2 * torch.randn(len(labels), 2, tokens, 3, dtype=torch.float64)).requires_grad_()
    distances = (embeddings[:, None] - embeddings).norm(dim=-1).mean(dim=-1)  # [N, N, P]
    same = labels[:, None] == labels
    terms = (distances[:, :, None] - distances[:, None] + 0.2)[same[:, :, None] & ~same[:, None]].relu()
    expected = (terms.sum(dim=0) / (terms > 0).sum(dim=0).clamp(min=1)).mean()

    loss, _ = triplet_loss(embeddings, labels, 0.2)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        torch.autograd.grad(loss, embeddings), torch.autograd.grad(expected, embeddings)
    )


@pytest.mark.parametrize(("points", "expected"), [([0.0, 0, 5, 5], 0), ([1.0, 1, 1, 1], 0.2)])
def test_coinciding_embeddings_have_no_gradient(points, expected):
    embeddings = torch.tensor(points, requires_grad=True)
    loss, _ = triplet_loss(embeddings.view(4, 1, 1, 1), torch.tensor([0, 0, 1, 1]), 0.2)
    loss.backward()
    assert loss.item() == pytest.approx(expected)
    assert embeddings.grad.tolist() == [0, 0, 0, 0]


def test_distances_survive_a_large_offset():
    embeddings = torch.randn(6, 1, 1, 64) + 1000
    exact = torch.cdist(embeddings.double().flatten(1), embeddings.double().flatten(1))
    torch.testing.assert_close(temporal_distances(embeddings)[0], exact.float())


def test_arcface_is_equation_9():
    cosines, labels = torch.tensor([[[0.5, 0.1, -0.3]], [[0.2, 0.0, 0.7]]]), torch.tensor([0, 2])
    logits = [[math.cos(math.acos(0.5) + 0.3), 0.1, -0.3], [0.2, 0.0, math.cos(math.acos(0.7) + 0.3)]]
    expected = F.cross_entropy(32 * torch.tensor(logits), labels, label_smoothing=0.1)
    torch.testing.assert_close(arcface_loss(cosines, labels, 32, 0.3, 0.1), expected)


def test_the_margin_is_monotonic_continuous_and_finite_at_both_ends():
    cosines = torch.linspace(-1, 1, 2001, requires_grad=True)
    shifted = add_angular_margin(cosines, 0.3)
    shifted.sum().backward()
    assert shifted.diff().min() > 0 and shifted.diff().max() < 0.02
    assert cosines.grad.isfinite().all()
