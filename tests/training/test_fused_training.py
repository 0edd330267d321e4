"""Training through the Triton kernels follows the reference.

Two correct fp32 runs drift apart within ten steps, so each step starts both paths from the same weights.
"""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

import gait_kernels
from gaitformer import fuse
from gaitformer.errors import Disagreement
from gaitformer.fusion.agreement import check_paths_agree
from gaitformer.runtime.devices import DTYPES
from gaitformer.training.loop import Job, run_job
from gaitformer.training.starting import initial_model
from gaitformer.training.step import Stepper
from tests.fusion.blocks import Skip
from tests.helpers import (
    SHRINK,
    TINY_SETTINGS,
    break_kernel,
    gaitformer,
    read_subjects,
    relative_error,
    tiny_config,
)
from tests.kernels.cases import FLOORS


@pytest.fixture
def train_fused(monkeypatch, tmp_path, capsys, interpreter, triton_device):
    """Runs `gaitformer train --fused`, and beside each of its steps the reference's on the same batch."""
    gradients, weights = Stepper.gradients, []

    def compared(fused, batch):
        step = f"step {len(weights) + 1}"
        weights.append(fused.model.tpa.x_token.clone())
        reference = Stepper(initial_model(fused.config, False).to(fused.device), fused.config, fused.dtype)
        reference.model.load_state_dict(fused.model.state_dict())
        losses, expected = gradients(fused, batch), gradients(reference, batch)
        assert relative_error(losses["loss"], expected["loss"]) < 1e-5, step
        # Some gradients are zero but for rounding (a bias before batch norm), hence the share of the total.
        total = torch.cat([x.grad.flatten() for x in reference.model.parameters()]).norm()
        for name, own in reference.model.named_parameters():
            error = (fused.model.get_parameter(name).grad - own.grad).norm()
            assert error < 1e-3 * own.grad.norm() + 1e-6 * total, f"{step}, {name}"
        torch.testing.assert_close(dict(fused.model.named_buffers()), dict(reference.model.named_buffers()))
        return losses

    def run(data, steps, **settings):
        settings = TINY_SETTINGS | {"steps": steps, "precision": "fp32"} | settings
        options = [f"--{name.replace('__', '.')}={value}" for name, value in settings.items()]
        monkeypatch.setattr(Stepper, "gradients", compared)
        monkeypatch.setattr("gaitformer.runtime.graphs.has_graphs", lambda _: False)
        assert (
            gaitformer("train", "--config=demo", "--data", data, "--out", tmp_path, "--fused", *options) == 0
        )
        assert "Path: fused, Triton kernels" in capsys.readouterr().out
        assert len(weights) == steps and not torch.equal(weights[0], weights[-1])
        if interpreter:
            launches = Counter(name for name, _ in interpreter.launches)
            kernels = ["_sum_moments", "_activate", "_activate_backward", "_pool_bands_backward"]
            kernels += ["_prepare_streams", "_attend_streams", "_streams_gradient", "_sum_phases"]
            kernels += ["_stem", "_stem_backward", "_add_norm", "_bias_gelu", "_arcface"]
            assert all(launches[name] > steps for name in kernels)  # the check before training launches too

    return run


def test_on_synthetic_walkers(train_fused, walkers):
    train_fused(walkers, 6, model__period=12, batch__frames=4)


def test_on_casia_b(casia_b, train_fused):
    train_fused(
        casia_b,
        10 if torch.cuda.is_available() else 3,
        batch__frames=30,
        model__stages=[[8], [16], [32]],
        model__heads=4,
    )


@pytest.mark.parametrize("preset", ["casiab", "casiab-plus"])
def test_a_preset_on_casia_b(preset, casia_b, triton_device, monkeypatch, tmp_path, capsys):
    """A GPU trains the preset as it is, in 16 bits. The interpreter takes three tiny steps in fp32."""
    gradients, errors, on_gpu = Stepper.gradients, [], triton_device.type == "cuda"

    def results(stepper, batch):
        losses, model = gradients(stepper, batch), stepper.model
        found = {
            name: [x.grad for x in getattr(model, name).parameters()] for name in ("backbone", "tpa", "head")
        }
        found |= {
            "statistics": [x for x in model.buffers() if x.is_floating_point()],
            "loss": [losses["loss"].detach()],
        }
        return losses, {
            name: torch.cat([x.flatten() for x in group]).double() for name, group in found.items()
        }

    def plain_results(fused, batch, dtype):
        wide = torch.promote_types(dtype, torch.float32)
        model = initial_model(fused.config, False).to(fused.device, wide)
        model.load_state_dict(fused.model.state_dict())
        return results(Stepper(model, fused.config, dtype), batch._replace(frames=batch.frames.to(wide)))[1]

    def compared(fused, batch):
        wider = torch.float32 if fused.dtype.itemsize == 2 else torch.float64
        own, exact = (plain_results(fused, batch, dtype) for dtype in (fused.dtype, wider))
        losses, got = results(fused, batch)
        errors.append(
            {x: (relative_error(got[x], exact[x]), relative_error(own[x], exact[x])) for x in exact}
        )
        for name, (error, plain_error) in errors[-1].items():
            assert error <= 2 * plain_error + FLOORS[fused.dtype], f"step {len(errors)}, {name}"
        return losses

    if on_gpu and (torch.cuda.mem_get_info()[1] < 60 * 2**30 or not torch.cuda.is_bf16_supported(False)):
        pytest.skip("needs bf16, and 60 GiB for the plain model in fp32")
    monkeypatch.setattr(Stepper, "gradients", compared)
    monkeypatch.setattr("gaitformer.runtime.graphs.has_graphs", lambda _: False)
    options = ["--steps=10"] if on_gpu else [*SHRINK, "--model.stem_stride=1", "--steps=3"]
    assert (
        gaitformer("train", "--config", preset, "--data", casia_b, "--out", tmp_path, "--fused", *options)
        == 0
    )
    assert "Path: fused, Triton kernels" in capsys.readouterr().out and len(errors) == (10 if on_gpu else 3)
    with capsys.disabled():
        worst = {name: max((x[name] for x in errors), key=lambda x: x[0]) for name in errors[0]}
        print(f"\n{preset}, the largest error fused and that step's plain one: {worst}")


@pytest.mark.parametrize("precision", DTYPES)
def test_the_check_before_training_passes_and_changes_nothing(triton_device, precision):
    model = initial_model(tiny_config(), fused=True).to(triton_device)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    frames, numbers = torch.rand(2, 6, 64, 44), 9 * torch.arange(6).repeat(2, 1)
    error = check_paths_agree(
        model, frames.to(triton_device), numbers.to(triton_device), DTYPES[precision], True
    )
    assert 0 < error < 100 * torch.finfo(DTYPES[precision]).eps
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


class Residual(nn.Module):
    """A ResNet's stem and two blocks, the second of which has a norm on its shortcut."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(1, 4, 7, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        )
        self.flat = Skip(nn.Sequential(nn.Tanh(), nn.BatchNorm2d(4)), nn.Identity(), nn.ReLU())
        self.deep = Skip(nn.Sequential(nn.Tanh(), nn.BatchNorm3d(4)), nn.BatchNorm3d(4), nn.ReLU())

    def forward(self, frames, _):
        return self.deep(self.flat(self.stem(frames.flatten(0, 1)[:, None]))[None].transpose(1, 2))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_check_covers_residual_blocks(triton_device, monkeypatch, precision):
    model, frames = fuse(Residual().to(triton_device)), torch.rand(2, 2, 64, 44, device=triton_device)
    model.temporal, right = None, gait_kernels.norm_add_activate
    assert (
        0
        < check_paths_agree(model, frames, None, DTYPES[precision])
        < 100 * torch.finfo(DTYPES[precision]).eps
    )

    def faulty(maps, norm, shortcut, own_norm, slope):
        return right(
            maps, norm, shortcut if own_norm is None else FAULTS["gradient"](shortcut), own_norm, slope
        )

    monkeypatch.setattr(gait_kernels, "norm_add_activate", faulty)
    with pytest.raises(Disagreement, match=r"gradient of deep\.branch\.1's shortcut"):
        check_paths_agree(model, frames, None, DTYPES[precision])


def test_the_check_passes_a_stem_whose_gradient_its_norm_cancels(triton_device):
    model = initial_model(tiny_config(model__temporal="max", model__stages=[[4]]), fused=True)
    model.backbone.stages[0][0][0] = nn.Conv2d(1, 4, 1, stride=4)
    frames, numbers = torch.rand(2, 2, 64, 44, device=triton_device), torch.arange(2).repeat(2, 1)
    assert check_paths_agree(model.to(triton_device), frames, numbers.to(triton_device), torch.float32) < 1e-4


@pytest.mark.parametrize(("capability", "named"), [(90, True), (80, False)])
def test_on_hopper_a_disagreement_names_the_switch_for_wgmma(monkeypatch, capability, named):
    right, model = gait_kernels.stem_activate, initial_model(tiny_config(), fused=True)
    monkeypatch.setattr(gait_kernels, "stem_activate", lambda *x: tree_map(FAULTS["output"], right(*x)))
    monkeypatch.setattr("gaitformer.fusion.agreement.compute_capability", lambda _: capability)
    monkeypatch.delenv("DISABLE_MMA_V3", raising=False)
    with pytest.raises(Disagreement) as raised:
        check_paths_agree(model, torch.rand(2, 2, 64, 44), torch.arange(2).repeat(2, 1), torch.float32)
    assert ("set DISABLE_MMA_V3=1" in str(raised.value)) == named


FAULTS = {
    "output": lambda frames: 1.2 * frames,
    "gradient": lambda frames: frames.detach() + 0.8 * (frames - frames.detach()),
    "nan": lambda frames: frames * torch.nan,
}


@pytest.mark.parametrize(("fault", "precision"), [("output", "bf16"), ("gradient", "bf16"), ("nan", "fp32")])
@pytest.mark.parametrize(
    "operation",
    ["open_streams", "stem_activate", "norm_activate_both", "pool_bands", "merge_streams", "arcface_loss"],
)
def test_a_faulty_kernel_stops_training_before_anything_is_written(
    walkers, tmp_path, monkeypatch, operation, fault, precision
):
    def faulty(right, first, *others, **options):
        if operation == "open_streams":
            return right(FAULTS[fault](first), *others, **options)
        return tree_map(FAULTS[fault], right(first, *others, **options))

    break_kernel(monkeypatch, operation, faulty)
    with pytest.raises(Disagreement, match="disagrees with the reference"):
        run_job(
            tiny_config(precision=precision),
            read_subjects(walkers, "1-4"),
            Job(tmp_path, True, torch.device("cpu")),
        )
    assert list(tmp_path.iterdir()) == []
