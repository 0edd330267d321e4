"""Every model and ablation trains, and its fused path follows its reference."""

import json
import re

import pytest
import torch
import torch.nn.functional as F

from gaitformer import train
from gaitformer.config.files import preset_names
from gaitformer.errors import Disagreement
from gaitformer.fusion.agreement import check_paths_agree
from gaitformer.runs.run import load_run
from gaitformer.training.batches import draw_batch
from gaitformer.training.loop import Job, run_job
from gaitformer.training.losses import CrossEntropy
from gaitformer.training.samplers import build_sampler
from gaitformer.training.starting import initial_model
from gaitformer.training.step import Stepper
from tests.helpers import SHRINK, break_kernel, gaitformer, read_subjects, relative_error
from tests.training.test_step import gradient_of
from tests.variants import VARIANTS, variant_config

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def sequences(walkers):
    return read_subjects(walkers, "1-4")


def first_step(config, sequences, fused, dtype=torch.float64, device=CPU):
    batch = draw_batch(build_sampler(config, sequences), config, 1, device)
    stepper = Stepper(initial_model(config, fused).to(device, dtype), config, dtype)
    return stepper, batch._replace(frames=batch.frames.to(dtype))


@pytest.mark.parametrize("name", VARIANTS)
def test_it_trains_resumes_and_fits_its_batch(name, sequences, tmp_path):
    run_job(variant_config(name, steps=1), sequences, Job(tmp_path, True, CPU))
    config = variant_config(name, steps=2)
    run_job(config, sequences, Job(tmp_path, False, CPU, resume=True, overridden={"steps"}))
    assert load_run(tmp_path).step == 2

    stepper, batch = first_step(config, sequences, True, torch.float32)
    history = []
    for _ in range(20):
        history.append(stepper.gradients(batch))
        stepper.update(0.01)
    assert history[-1]["loss"] < 0.8 * history[0]["loss"]


@pytest.mark.parametrize("name", VARIANTS)
def test_the_fused_loss_and_gradients_are_the_reference_s(name, sequences):
    results = []
    for fused in (True, False):
        stepper, batch = first_step(variant_config(name), sequences, fused)
        results.append((stepper.gradients(batch)["loss"], gradient_of(stepper.model)))
    assert max(map(relative_error, *results)) < 1e-10


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("gaitset", "_pool_bands"),
        ("gaitpart", "_pool_bands"),
        ("gaitgl-tpa", "_attend_streams"),
        ("deepgaitv2", "_stem_backward"),
    ],
)
def test_and_so_in_triton(name, kernel, sequences, interpreter, triton_device):
    results, config = [], variant_config(name, batch__frames=3, model__blocks=1)
    for fused in (True, False):
        stepper, batch = first_step(config, sequences, fused, torch.float32, triton_device)
        results.append((stepper.gradients(batch)["loss"], gradient_of(stepper.model)))
    assert max(map(relative_error, *results)) < 1e-3
    assert interpreter is None or kernel in {name for name, _ in interpreter.launches}


@pytest.mark.parametrize("name", ["gaitset", "gaitpart", "gaitgl-tpa", "without-tam", "sinusoidal"])
def test_a_step_in_bf16_is_near_fp32(name, sequences):
    stepper, batch = first_step(variant_config(name), sequences, True, torch.float32)
    expected = stepper.losses(*batch)["loss"]
    stepper.dtype = torch.bfloat16
    assert relative_error(stepper.gradients(batch)["loss"], expected) < 0.05
    assert gradient_of(stepper.model).isfinite().all()


@pytest.mark.parametrize("name", ["gaitpart", "gaitgl", "cross-entropy"])
def test_chunks_give_the_whole_batch_s_gradients(name, sequences):
    gradients = []
    for micro_batch in (0, 2):
        stepper, batch = first_step(variant_config(name, micro_batch=micro_batch), sequences, False)
        for norm in stepper.model.norms():
            norm.eval()
        stepper.gradients(batch)
        gradients.append(gradient_of(stepper.model))
    assert relative_error(*gradients) < 1e-10


@pytest.mark.parametrize(
    ("name", "operation"), [("gaitset", "pool_bands"), ("vanilla-decoder", "cross_attend")]
)
def test_the_check_before_training_finds_a_faulty_kernel(name, operation, monkeypatch):
    model = initial_model(variant_config(name), True)
    break_kernel(monkeypatch, operation, lambda right, *x, **options: 1.1 * right(*x, **options))
    with pytest.raises(Disagreement, match="disagrees"):
        check_paths_agree(model, torch.rand(2, 4, 64, 44), torch.arange(4).repeat(2, 1), torch.float32)


@pytest.mark.parametrize("preset", [name for name in preset_names() if re.match("gait(set|part|gl)", name)])
def test_a_baseline_s_preset_trains_and_is_scored(preset, walkers, tmp_path, capsys):
    small = [x for x in SHRINK if "test_frames" not in x] + ["--model.local_bands=[2,2]"] * (
        "set" not in preset
    )
    split = ["--split.dataset=casia-b", "--split.train=1-2", "--split.test=3"]
    common = ["--data", walkers, "--fused"]
    assert gaitformer("train", "--config", preset, "--out", tmp_path, *small, *split, *common) == 0
    assert gaitformer("eval", tmp_path, "--json", tmp_path / "r.json", *common) == 0
    sampling = json.loads((tmp_path / "r.json").read_text())["sampling"]
    assert (sampling == "all frames") == ("small" not in preset)
    plain = preset.startswith("gaitgl") and "tpa" not in preset
    assert capsys.readouterr().out.count("no fused operation applies") == 2 * plain


@pytest.mark.parametrize(
    "name", ["gaitbase-tpa", "deepgaitv2", "gln", "cstl", "3dlocal", "metagait-tpa", "geinet"]
)
def test_and_so_does_a_rival_s(name, walkers, tmp_path):
    small = [*SHRINK, "--split.dataset=casia-b", "--split.train=1-2", "--split.test=3"]
    small += ["--model.local_bands=[2,2]"] * name.startswith("meta") + ["--model.pyramid_width=4"]
    common = ["--data", walkers, "--fused"]
    assert gaitformer("train", "--config", f"{name}-casiab", "--out", tmp_path, *small, *common) == 0
    assert gaitformer("eval", tmp_path, *common) == 0


def test_gln_s_second_phase_starts_from_its_first(walkers, tmp_path):
    first = train(variant_config("gln", steps=1), data=walkers, out=tmp_path / "1")
    config = variant_config("gln", model__head="compact", steps=1, optimizer__lr=0, optimizer__final_lr=0)
    second = train(config, data=walkers, out=tmp_path / "2", init=first.folder)
    assert second.config.loss.classification == "cross-entropy"
    assert second.model.head.projection.equal(first.model.head.projection)


def test_cross_entropy_is_the_mean_over_parts():
    features, classifier, labels = torch.randn(5, 3, 4), torch.randn(3, 6, 4), torch.tensor([0, 5, 2, 2, 1])
    parts = [F.cross_entropy(features[:, p] @ classifier[p].T, labels, label_smoothing=0.1) for p in range(3)]
    torch.testing.assert_close(CrossEntropy(0.1)(features, classifier, labels), sum(parts) / 3)
