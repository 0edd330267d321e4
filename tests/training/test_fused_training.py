"""Training through the Triton kernels follows the reference.

Two correct fp32 runs drift apart within ten steps, so each step starts both paths from the same weights.
"""

import pytest
import torch

import gait_kernels
from gaitformer.data.sampling import BatchSampler
from gaitformer.devices import DTYPES
from gaitformer.errors import TrainingError
from gaitformer.training.agreement import check_paths_agree
from gaitformer.training.batches import draw_batch
from gaitformer.training.loop import Job, train
from gaitformer.training.starting import initial_model
from gaitformer.training.step import Stepper
from tests.helpers import read_subjects, relative_error, tiny_config


def assert_every_step_agrees(root, device, config):
    sampler = BatchSampler(read_subjects(root, config.split.train), config.batch)
    fused, reference = (
        Stepper(initial_model(config, f).to(device), config, torch.float32) for f in (True, False)
    )
    start = fused.model.tpa.x_token.clone()
    for step in range(1, config.steps + 1):
        reference.model.load_state_dict(fused.model.state_dict())
        batch = draw_batch(sampler, config, step, device)
        results = []
        for stepper in (fused, reference):
            loss = stepper.losses(*batch)["loss"]
            loss.backward()
            results.append({"loss": loss} | {name: x.grad for name, x in stepper.model.named_parameters()})
        got, expected = results
        assert relative_error(got.pop("loss"), expected.pop("loss")) < 1e-5, f"step {step}"
        # Some gradients are zero but for rounding (a bias before batch norm), hence the share of the total.
        total = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
        for name, gradient in expected.items():
            assert (got[name] - gradient).norm() < 1e-3 * gradient.norm() + 1e-6 * total, (
                f"step {step}, {name}"
            )
        torch.testing.assert_close(dict(fused.model.named_buffers()), dict(reference.model.named_buffers()))
        fused.optimizer.step()
        fused.model.zero_grad()
        reference.model.zero_grad()
    assert not torch.equal(fused.model.tpa.x_token, start)


def test_on_synthetic_walkers(walkers, interpreter, triton_device):
    assert_every_step_agrees(walkers, triton_device, tiny_config(steps=6, model__period=12, batch__frames=4))
    if interpreter:
        kernels = {name for name, _ in interpreter.launches}
        assert kernels >= {"_sum_moments", "_activate", "_activate_backward", "_pool_bands_backward"}
        assert kernels >= {"_prepare_streams", "_attend_streams", "_streams_gradient", "_sum_phases"}


def test_on_casia_b(casia_b, triton_device):
    config = tiny_config(steps=10, batch__frames=30, model__stages=[[8], [16], [32]], model__heads=4)
    assert_every_step_agrees(casia_b, triton_device, config)


@pytest.mark.parametrize("precision", DTYPES)
def test_the_check_before_training_passes_and_changes_nothing(triton_device, precision):
    model = initial_model(tiny_config(), fused=True).to(triton_device)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    frames, numbers = torch.rand(2, 6, 64, 44), 9 * torch.arange(6).repeat(2, 1)
    error = check_paths_agree(model, frames.to(triton_device), numbers.to(triton_device), DTYPES[precision])
    assert 0 < error < 100 * torch.finfo(DTYPES[precision]).eps
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


FAULTS = {
    "output": lambda frames: 1.2 * frames,
    "gradient": lambda frames: frames.detach() + 0.8 * (frames - frames.detach()),
    "nan": lambda frames: frames * torch.nan,
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("operation", ["open_streams", "norm_activate", "pool_bands"])
def test_a_faulty_kernel_stops_training_before_anything_is_written(
    walkers, tmp_path, monkeypatch, operation, fault, precision
):
    right = getattr(gait_kernels, operation)

    def faulty(first, *others, **options):
        if operation == "open_streams":
            return right(FAULTS[fault](first), *others, **options)
        return FAULTS[fault](right(first, *others, **options))

    monkeypatch.setattr(gait_kernels, operation, faulty)
    with pytest.raises(TrainingError, match="disagrees with the reference"):
        train(
            tiny_config(precision=precision),
            read_subjects(walkers, "1-4"),
            Job(tmp_path, True, torch.device("cpu")),
        )
    assert list(tmp_path.iterdir()) == []
