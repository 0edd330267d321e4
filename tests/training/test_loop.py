import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gaitformer.configs.schema import OptimizerConfig
from gaitformer.devices import pick_device
from gaitformer.errors import TrainingError
from gaitformer.runs import load_run
from gaitformer.training import loop
from gaitformer.training.loop import initial_model, train
from gaitformer.training.step import build_optimizer, learning_rate
from tests.helpers import read_subjects, tiny_config

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def sequences(walkers):
    return read_subjects(walkers, "1-4")


def test_the_schedule_warms_up_then_follows_a_cosine():
    rates = [learning_rate(step, 100_000, OptimizerConfig()) for step in (1, 1000, 2000, 51_000, 100_000)]
    assert rates == pytest.approx([5e-7, 5e-4, 1e-3, 5.005e-4, 1e-6])
    assert learning_rate(1, 1, OptimizerConfig()) == 1e-3


def test_only_matrices_and_convolutions_decay():
    model = initial_model(tiny_config(), fused=False)
    groups = build_optimizer(model, OptimizerConfig()).param_groups
    decay = {parameter: group["weight_decay"] for group in groups for parameter in group["params"]}
    conv, norm, _ = model.backbone.stages[0][0]
    lateral = model.tpa.blocks[0].lateral
    assert {
        decay[x] for x in (conv.weight, lateral.weight, model.head.projection, model.head.classifier)
    } == {0.5}
    assert {decay[x] for x in (norm.weight, lateral.bias, model.tpa.x_token, model.tpa.h_token)} == {0}
    assert len(decay) == len(list(model.parameters()))


def test_the_loss_falls_and_tensorboard_has_the_curves(sequences, tmp_path):
    config = tiny_config(steps=60, log_every=20, batch__subjects=4, batch__sequences=4)
    train(config, sequences, tmp_path, True, pick_device())
    events = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert {"train/triplet", "train/arcface", "train/learning_rate"} <= set(events.Tags()["scalars"])
    curve = events.Scalars("train/loss")
    assert [point.step for point in curve] == [20, 40, 60]
    assert curve[-1].value < 0.85 * curve[0].value


def test_a_seed_repeats_a_run(sequences, tmp_path):
    first, again, other = (
        train(
            tiny_config(seed=seed, augment__rotate=0.5), sequences, tmp_path / name, True, CPU
        ).head.projection
        for name, seed in (("a", 1), ("b", 1), ("c", 2))
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_training_in_16_bits_moves_the_weights(sequences, tmp_path, precision):
    config = tiny_config(precision=precision, steps=20)  # fp16 skips steps while its loss scale settles
    trained = train(config, sequences, tmp_path, True, pick_device()).cpu()
    assert not torch.equal(trained.tpa.h_token, initial_model(config, True).tpa.h_token)


def test_the_class_count_comes_from_the_data(sequences, tmp_path):
    train(tiny_config(model__classes=74), sequences, tmp_path, False, CPU)
    assert load_run(tmp_path).config.model.classes == 4


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_weights(sequences, tmp_path, monkeypatch):
    draw = loop.draw_batch

    def poisoned(sampler, config, step, device):
        frames, *others = draw(sampler, config, step, device)
        return frames * (torch.nan if step == 5 else 1), *others

    monkeypatch.setattr(loop, "draw_batch", poisoned)
    with pytest.raises(TrainingError, match="not finite at step 5"):
        train(tiny_config(steps=50, save_every=3, log_every=50), sequences, tmp_path, False, CPU)
    run = load_run(tmp_path)
    assert run.step == 3
    assert all(parameter.isfinite().all() for parameter in run.model.parameters())
