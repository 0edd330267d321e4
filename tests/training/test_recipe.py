"""casiab-small's recipe: balanced batches, Muon, and its precision."""

import signal
from collections import Counter
from contextlib import nullcontext
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

from gaitformer import train
from gaitformer.config.files import load_config
from gaitformer.config.schema import BatchConfig
from gaitformer.errors import InputError, Stopped
from gaitformer.masks.sequence import Label, Sequence
from gaitformer.runs.run import build_model
from gaitformer.runtime.devices import pick_precision
from gaitformer.training.ablation_grids import grid_names, read_grid
from gaitformer.training.loop import Job, run_job
from gaitformer.training.optimizers import Muon, adamw, hidden_weights, orthogonalise
from gaitformer.training.samplers import BalancedSampler
from tests.helpers import TINY_SETTINGS, read_subjects, relative_error
from tests.variants import variant_config

CPU = torch.device("cpu")
SMALL = {name: x for name, x in TINY_SETTINGS.items() if name != "steps"}


def drawn_labels(conditions, count):
    """100 draws from a person with one walk for each of `conditions`."""
    frames, numbers, rng = np.zeros((1, 64, 64), np.uint8), np.arange(1), np.random.default_rng(0)
    walks = [Sequence(Label(x, y, str(n)), frames, numbers) for x in "ab" for n, y in enumerate(conditions)]
    sampler = BalancedSampler(walks, BatchConfig(subjects=2, sequences=count))
    return [[walk.label for walk in sampler.pick_walks(sampler.classes[0], rng)] for _ in range(100)]


@pytest.mark.parametrize("names", ["nm-0{} bg-0{} cl-0{}", "shirt{} Bag_{} winter#{}", "普通{} 包{} 外套{}"])
@pytest.mark.parametrize("count", [3, 4, 7])
def test_each_kind_of_condition_is_in_every_draw(names, count):
    kinds = {x.format(n): x for x, size in zip(names.split(), (6, 2, 2), strict=True) for n in range(size)}
    draws = drawn_labels(kinds, count)
    for labels in draws:
        counts = Counter(kinds[x.condition] for x in labels)
        assert len(set(labels)) == count and len(counts) == 3 and min(counts.values()) >= count // 3
    assert {x.condition for labels in draws for x in labels} == set(kinds)


@pytest.mark.parametrize("conditions", [[""] * 9, list("abcdefghi"), ["1", "2", "3"], ["a"], ["a", "b"]])
def test_any_conditions_give_full_draws_that_reach_every_walk(conditions):
    draws = drawn_labels(conditions, 4)
    assert {(len(x), len(set(x))) for x in draws} == {(4, min(4, len(conditions)))}
    assert len({x for labels in draws for x in labels}) == len(conditions)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(2, 8, 24), (2, 24, 8)])
def test_orthogonalising_keeps_the_singular_vectors(shape, dtype):
    matrices = torch.randn(shape) * torch.tensor([1e-6, 1e3])[:, None, None]
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    values = left.mT @ orthogonalise(matrices, dtype) @ right.mT
    diagonal = values.diagonal(dim1=1, dim2=2)
    assert diagonal.min() > 0.65 and diagonal.max() < 1.25
    assert (values - diagonal.diag_embed()).abs().max() < 0.1
    assert not orthogonalise(torch.zeros(shape), dtype).any()


@pytest.mark.parametrize("rate", [float, torch.tensor], ids=["number", "tensor, as in a CUDA graph"])
def test_muon_is_pytorch_s_muon_and_adamw(rate):
    own = nn.Sequential(nn.Linear(2, 16), nn.Linear(16, 48), nn.Linear(48, 16), nn.Linear(16, 48))
    theirs, first = deepcopy(own), deepcopy(own)
    rest = adamw(theirs, 0.01, 0.3)
    rest.param_groups[0]["params"] = [theirs[0].weight]
    optimizers = Muon(own, 0.01), rest, torch.optim.Muon([x.weight for x in theirs[1:]], 0.02, 0.3)
    for group in optimizers[0].param_groups:
        group["lr"] = rate(group["lr"])
    for _ in range(4):
        for x, y in zip(own.parameters(), theirs.parameters(), strict=True):
            x.grad = torch.randn_like(x)
            y.grad = x.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for x, y, start in zip(own.parameters(), theirs.parameters(), first.parameters(), strict=True):
        hidden = x.ndim == 2 and x.shape[1] > 2  # PyTorch's products are in bf16
        assert relative_error(x - start, y - start) <= (0.03 if hidden else 1e-5)


def test_muon_under_a_loss_scale_skips_an_overflow_and_otherwise_steps_as_without():
    scaled = nn.Sequential(nn.Linear(2, 16), nn.Linear(16, 48))
    plain, scaler = deepcopy(scaled), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizers = Muon(scaled, 0.01), Muon(plain, 0.01)
    for overflows in (True, False, True, False):
        x = torch.randn(5, 2)
        scaler.scale(scaled(x).sin().sum() * (torch.inf if overflows else 1)).backward()
        scaler.step(optimizers[0]), scaler.update(), optimizers[0].zero_grad()
        if not overflows:
            plain(x).sin().sum().backward()
            optimizers[1].step(), optimizers[1].zero_grad()
        torch.testing.assert_close(scaled.state_dict(), plain.state_dict(), rtol=1e-5, atol=1e-7)
    assert scaler.get_scale() == 256


def test_muon_leaves_the_stem_the_positions_and_the_head_to_adamw():
    model = build_model("casiab-small")
    hidden = set(hidden_weights(model))
    others = [name for name, x in model.named_parameters() if x.ndim > 1 and x not in hidden]
    assert sorted(others) == [
        "backbone.stages.0.0.0.weight",
        "head.classifier",
        "head.projection",
        "tpa.afpe.mlp.0.weight",
        "tpa.afpe.mlp.2.weight",
        "tpa.h_token",
        "tpa.x_token",
    ]


def test_a_resumed_run_ends_bit_identical(walkers, tmp_path, monkeypatch):
    config, sequences = variant_config("recipe", precision="fastest"), read_subjects(walkers, "1-4")
    whole = run_job(config, sequences, Job(tmp_path / "whole", True, CPU))
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr("gaitformer.training.loop.stop_requests", lambda: nullcontext(lambda: signal.SIGTERM))
        run_job(config, sequences, Job(tmp_path / "parts", True, CPU))
    resumed = run_job(config, sequences, Job(tmp_path / "parts", True, CPU, resume=True))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("native", "expected"), [(True, "bf16"), (False, "fp32")])
def test_only_fastest_takes_a_processor_s_bf16(monkeypatch, native, expected):
    monkeypatch.setattr("gaitformer.runtime.devices.cpu_has_bf16", lambda: native)
    assert [pick_precision(name, CPU) for name in ("fastest", "auto")] == [expected, "fp32"]


def test_a_run_resumes_with_its_own_recipe_whatever_its_preset_has_become(walkers, tmp_path):
    options = {"data": walkers, "out": tmp_path / "run", "resume": True}
    before = train("casiab-small-paper", steps=1, **options, **SMALL).config
    with pytest.raises(InputError, match="leave out --config to resume as it was"):
        train("casiab-small", steps=2, **options, **SMALL)
    after = train(steps=2, **options)
    assert (after.step, after.config.model, after.config.optimizer) == (2, before.model, before.optimizer)


@pytest.mark.parametrize(
    "preset", ["casiab", "oumvlp", "grew", "demo", "casiab-small-paper", "gaitpart-casiab-small"]
)
def test_the_paper_s_presets_have_none_of_our_recipe(preset):
    config = load_config(preset)
    assert (config.optimizer.algorithm, config.batch.sampler, config.precision) == ("adamw", "tsn", "auto")
    assert (config.model.head, config.model.motion_gap) == ("auto", 0)


def test_the_grids_and_other_architectures_apply_to_casiab_small():
    variants = [x.config for grid in grid_names() for x in read_grid(grid, "casiab-small", {})]
    assert {x.model.motion_gap for x in variants} == {2}
    for name in ("gaitset", "gaitpart", "gaitgl"):
        model = build_model(load_config("casiab-small", {"model.architecture": name})).eval()
        assert model.config.motion_gap == 0 and model(torch.rand(1, 3, 64, 44)).isfinite().all()
