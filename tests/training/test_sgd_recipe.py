"""GaitBase's and DeepGaitV2's recipes: the optimiser, the schedule, the loss and the samplers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gaitformer.config.files import load_config
from gaitformer.data.sampling import Sampling
from gaitformer.errors import InputError
from gaitformer.masks.sequence import Label, Sequence
from gaitformer.training.samplers import build_sampler
from gaitformer.training.step import build_optimizer, learning_rate
from tests.helpers import SHRINK, gaitformer


def test_the_rate_and_the_updates_are_those_of_pytorch_s_sgd_and_multisteplr():
    config = load_config("gaitbase-casiab", {"optimizer.milestones": "[2,4]"})
    ours, theirs = torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)
    optimizer = build_optimizer(ours, config.optimizer)
    expected = torch.optim.SGD(theirs.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.MultiStepLR(expected, [2, 4], 0.1)
    for step in range(1, 7):
        optimizer.param_groups[0]["lr"] = learning_rate(step, config)
        ours.weight.grad, theirs.weight.grad = torch.full((2,), step / 2), torch.full((2,), step / 2)
        optimizer.step(), expected.step(), schedule.step()
        torch.testing.assert_close(ours.weight, theirs.weight, rtol=0, atol=1e-7)


def test_a_first_step_that_overflows_leaves_no_momentum(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda x: torch.full_like(x, torch.nan))
    layer, scaler = torch.nn.Linear(1, 1, bias=False), torch.amp.GradScaler("cpu")
    optimizer = build_optimizer(layer, load_config("gaitbase-casiab").optimizer)
    start = layer.weight.item()
    for x in (torch.inf, 2.0):
        scaler.scale(layer(torch.tensor([x])).sum()).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    assert layer.weight.item() == pytest.approx(start - 0.1 * (2 + 5e-4 * start), abs=1e-6)


def test_the_classification_loss_is_cross_entropy_on_16_cosines():
    loss = load_config("gaitbase-casiab").loss.parts["classifier"].build()
    features, classifier, labels = torch.randn(5, 3, 4), torch.randn(3, 6, 4), torch.tensor([0, 5, 2, 2, 1])
    logits = 16 * torch.einsum("npd,pcd->ncp", F.normalize(features, dim=2), F.normalize(classifier, dim=2))
    expected = F.cross_entropy(logits, labels[:, None].expand(5, 3), label_smoothing=0.1)
    torch.testing.assert_close(loss(features, classifier, labels), expected)


def draws(preset, length, **settings):
    """Of each of 30 batches, the frames' places in their walks [N, T], and their numbers."""
    frames = np.arange(length, dtype=np.uint8)[:, None, None] * np.ones((64, 64), np.uint8)
    walks = [Sequence(Label(name, "nm", "090"), frames, np.arange(length)) for name in "ab"]
    config = load_config(preset, {"batch.subjects": "2", "batch.sequences": "2"} | settings)
    clips = [build_sampler(config, walks).draw(np.random.default_rng(seed))[0] for seed in range(30)]
    return [(x.frames[:, :, 0, 0].long(), x.frame_numbers) for x in clips]


def test_gaitbase_draws_any_frames_and_repeats_them_only_in_a_short_walk():
    places = torch.cat([x for x, _ in draws("gaitbase-casiab", 250)])
    assert (places.diff() > 0).all() and places.unique().numel() == 250
    assert (places[:, -1] - places[:, 0]).max() > 240
    assert all(x.shape == (4, 30) and (x.diff() >= 0).all() for x, _ in draws("gaitbase-casiab", 7))


def test_the_length_of_clips_varies_by_batch():
    batches = draws("gaitbase-gait3d", 20, **{"batch.frames": "12"})
    assert {x.shape[1] for x, _ in batches} == {10, 11, 12}
    with pytest.raises(InputError, match="fewest_frames must be from 0 to 9"):
        draws("gaitbase-gait3d", 20, **{"batch.frames": "9"})


def test_such_clips_train_but_are_not_compiled_anew_for_each_length(walkers, tmp_path, capsys):
    small = [
        *SHRINK,
        "--batch.fewest_frames=2",
        "--split.dataset=casia-b",
        "--split.train=1-2",
        "--split.test=3",
    ]
    command = ["train", "--config", "gaitbase-gait3d", "--data", walkers, "--out", tmp_path, *small]
    assert gaitformer(*command, "--compile") != 0 and "clips of one length" in capsys.readouterr().err
    assert gaitformer(*command, "--fused") == 0


@pytest.mark.parametrize("length", [1, 13, 33, 34, 100])
def test_deepgaitv2_keeps_30_of_34_frames_in_a_row_and_loops_a_short_walk(length):
    places, numbers = map(torch.cat, zip(*draws("deepgaitv2-casiab", length), strict=True))
    assert numbers.shape[1] == 30 and (numbers.diff() > 0).all() and places.equal(numbers % length)
    assert (numbers[:, -1] - numbers[:, 0]).max() == 33 and places.unique().numel() == length


def test_testing_takes_the_first_720_frames():
    sampling = Sampling.of(load_config("gaitbase-casiab"))
    assert sampling.indices(1000).tolist() == list(range(720)) and sampling.count(1000) == 720
    assert sampling.indices(5).tolist() == list(range(5))
    assert Sampling(2, 30, limit=8).indices(100).tolist() == [2, 6]
    assert str(sampling) != str(Sampling(0, 30))  # so embeddings of the two are never mixed
