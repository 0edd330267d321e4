import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench.measure import peak_bytes
from gaitformer.training.losses import temporal_distances, triplet_loss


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


def test_the_triplets_are_never_all_held():
    embeddings, labels = torch.randn(128, 2, 1, 4, requires_grad=True), torch.arange(128) // 64
    distances = 4 * 2 * 128 * 128  # the triplets would take 32 times this
    assert (
        peak_bytes(lambda: triplet_loss(embeddings, labels, 0.2)[0].backward(), labels.device)
        < 20 * distances
    )
