from contextlib import closing, nullcontext

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gaitformer.config.schema import Config, OptimizerConfig
from gaitformer.errors import TrainingError
from gaitformer.runs.run import load_run
from gaitformer.runtime.devices import DTYPES, pick_device
from gaitformer.training import batches
from gaitformer.training.checkpoint import read_header
from gaitformer.training.loop import Job, run_job
from gaitformer.training.monitor import Monitor
from gaitformer.training.samplers import build_sampler
from gaitformer.training.starting import initial_model
from gaitformer.training.step import Stepper, build_optimizer, learning_rate
from tests.helpers import read_subjects, tiny_config
from tests.host_reads import refuse_host_reads

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def sequences(walkers):
    return read_subjects(walkers, "1-4")


def test_the_schedule_warms_up_then_follows_a_cosine():
    rates = [learning_rate(step, Config()) for step in (1, 1000, 2000, 51_000, 100_000)]
    assert rates == pytest.approx([5e-7, 5e-4, 1e-3, 5.005e-4, 1e-6])
    assert learning_rate(1, Config(steps=1)) == 1e-3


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
    run_job(config, sequences, Job(tmp_path, True, pick_device()))
    events = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert {"train/triplet", "train/arcface", "train/learning_rate"} <= set(events.Tags()["scalars"])
    curve = events.Scalars("train/loss")
    assert [point.step for point in curve] == [20, 40, 60]
    assert curve[-1].value < 0.85 * curve[0].value


def test_a_seed_repeats_a_run_with_any_number_of_workers(sequences, tmp_path):
    first, again, other = (
        run_job(
            tiny_config(seed=seed, augment__rotate=0.5),
            sequences,
            Job(tmp_path / name, True, CPU, workers=workers),
        ).head.projection
        for name, seed, workers in (("a", 1, 0), ("b", 1, 3), ("c", 2, 9))
    )
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_training_in_16_bits_moves_the_weights(sequences, tmp_path, precision):
    config = tiny_config(precision=precision, steps=20)  # fp16 skips steps while its loss scale settles
    trained = run_job(config, sequences, Job(tmp_path, True, pick_device())).cpu()
    assert not torch.equal(trained.tpa.h_token, initial_model(config, True).tpa.h_token)


def test_the_class_count_comes_from_the_data(sequences, tmp_path):
    run_job(tiny_config(model__classes=74), sequences, Job(tmp_path, False, CPU))
    assert load_run(tmp_path).config.model.classes == 4


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_weights(sequences, tmp_path, monkeypatch):
    draw = batches.draw_batch

    def poisoned(sampler, config, step, device):
        batch = draw(sampler, config, step, device)
        return batch._replace(frames=batch.frames * (torch.nan if step == 5 else 1))

    monkeypatch.setattr(batches, "draw_batch", poisoned)
    with pytest.raises(
        TrainingError, match=r"not finite at step 5 \(triplet nan.*checkpoint of step 3 is finite"
    ):
        run_job(tiny_config(steps=50, save_every=3, log_every=50), sequences, Job(tmp_path, False, CPU))
    run = load_run(tmp_path)
    assert run.step == read_header(tmp_path).step == 3
    assert all(parameter.isfinite().all() for parameter in run.model.parameters())


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_step_never_waits_for_the_device(sequences, tmp_path, triton_device, precision):
    chances = {f"augment__{name}": 0.5 for name in ("perspective", "flip", "rotate", "erase")}
    config = tiny_config(batch__frames=1, model__blocks=1, **chances)
    drawn = batches.draw_on_host(build_sampler(config, sequences), config, 1, triton_device)
    assert drawn.tensors[0].dtype == torch.uint8
    assert all(tensor.is_pinned() for tensor in drawn.tensors) == (triton_device.type == "cuda")
    stepper = Stepper(initial_model(config, True).to(triton_device), config, DTYPES[precision])
    with closing(Monitor(tmp_path, config)) as monitor:
        for context in (nullcontext(), refuse_host_reads(triton_device)):  # the first step sets things up
            with context:
                monitor.record(stepper.gradients(drawn.finish(triton_device)))
                stepper.update(1e-3)
        with pytest.raises(RuntimeError, match="synchroniz"), refuse_host_reads(triton_device):
            monitor.log(2, 1e-3)


def test_compiled_training_follows_eager(sequences, tmp_path, triton_device):
    """Through inductor, the kernels and the loop."""
    config = tiny_config(
        steps=1, precision="fp32", batch__frames=1, model__blocks=1, model__stages=[[4], [6]]
    )
    losses = []
    for compiled in (False, True):
        run_job(config, sequences, Job(tmp_path / str(compiled), True, triton_device, compiled))
        events = EventAccumulator(str(tmp_path / str(compiled) / "logs")).Reload()
        losses.append(events.Scalars("train/loss")[0].value)
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    eager, compiled = (
        load_run(tmp_path / str(compiled)).model.backbone.state_dict() for compiled in (False, True)
    )
    torch.testing.assert_close(compiled, eager, rtol=0, atol=1e-4)
