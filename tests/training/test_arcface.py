import math

import pytest
import torch
import torch.nn.functional as F

from bench.measure import peak_bytes
from gait_kernels.arcface import reference as arcface
from gait_kernels.arcface.reference import add_angular_margin, arcface_loss


def test_arcface_is_equation_9():
    directions, labels = torch.tensor([[[0.6, 0.8, 0]], [[0.28, 0, 0.96]]]), torch.tensor([0, 2])
    logits = [[math.cos(math.acos(0.6) + 0.3), 0.8, 0], [0.28, 0.0, math.cos(math.acos(0.96) + 0.3)]]
    expected = F.cross_entropy(32 * torch.tensor(logits), labels, label_smoothing=0.1)
    torch.testing.assert_close(
        arcface_loss(directions, 5 * torch.eye(3)[None], labels, 32, 0.3, 0.1), expected
    )


@pytest.mark.parametrize(("classes", "scale"), [(7, 32), (2, 0), (1, 8), (40, 1000)])
def test_gradients_are_those_of_the_plain_form(monkeypatch, classes, scale):
    monkeypatch.setattr(arcface, "_CHUNK_ELEMENTS", 2 * 6 * classes)  # 2 of the 5 parts at a time
    directions = F.normalize(torch.randn(6, 5, 4, dtype=torch.float64), dim=2).requires_grad_()
    classifier = torch.randn(5, classes, 4, dtype=torch.float64, requires_grad=True)
    labels = torch.randint(classes, (6,))

    cosines = torch.einsum("npd,pcd->npc", F.normalize(directions, dim=2), F.normalize(classifier, dim=2))
    own = F.one_hot(labels, classes).bool()[:, None]
    logits = scale * torch.where(own, add_angular_margin(cosines, 0.3), cosines)
    expected = F.cross_entropy(logits.flatten(0, 1), labels.repeat_interleave(5), label_smoothing=0.1)

    got = arcface_loss(directions, classifier, labels, scale, 0.3, 0.1)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(3 * x, [directions, classifier]) for x in (got, expected))
    )


def test_20_000_classes_take_one_copy_of_the_logits(monkeypatch):
    monkeypatch.setattr(arcface, "_CHUNK_ELEMENTS", 2**19)  # one part at a time, as at the full size
    directions = torch.randn(16, 31, 16, requires_grad=True)
    classifier = torch.randn(31, 20_000, 16, requires_grad=True)
    logits = 4 * 16 * 31 * 20_000

    def run():
        loss = arcface_loss(directions, classifier, torch.arange(16), 32, 0.3, 0.1)
        torch.autograd.grad(loss, [directions, classifier])

    assert peak_bytes(run, directions.device) < 1.2 * logits + classifier.nbytes


def test_the_margin_is_monotonic_continuous_and_finite_at_both_ends():
    cosines = torch.linspace(-1, 1, 2001, requires_grad=True)
    shifted = add_angular_margin(cosines, 0.3)
    shifted.sum().backward()
    assert shifted.diff().min() > 0 and shifted.diff().max() < 0.02
    assert cosines.grad.isfinite().all()
