"""The baselines' sizes, and each against its description written out band by band and part by part."""

import json

import pytest
import torch
import torch.nn.functional as F

from gaitformer.config.files import dump_config
from gaitformer.models import chunks
from gaitformer.models.backbones import gaitgl
from gaitformer.models.complexity import count_model
from gaitformer.runs.run import build_model
from tests.helpers import break_kernel, gaitformer, relative_error
from tests.variants import VARIANTS, variant_config

SIZES = {
    "gaitset-oumvlp": (6_313_536, 12.91),
    "gaitset-casiab": (2_594_592, 3.26),
    "gaitpart-oumvlp": (4_841_248, 7.93),
    "gaitpart-casiab": (1_204_000, 3.20),
    "gaitgl-oumvlp": (95_620_449, 58.64),
    "gaitgl-casiab": (3_096_673, 12.62),
}


@pytest.mark.parametrize("preset", SIZES)
def test_sizes(preset):
    parameters, macs = count_model(lambda: build_model(preset))
    assert (parameters, round(macs / 1e9, 2)) == SIZES[preset]


def model_of(name, fused=False):
    return build_model(variant_config(name), fused).double().eval()


def clip(steps):
    return torch.rand(steps, 64, 44, dtype=torch.float64)


def strips(maps):
    """[..., C, H, W] -> [3, ..., C], for 2 bands and 1."""
    bands = [band.flatten(-2) for count in (2, 1) for band in maps.chunk(count, dim=-2)]
    return torch.stack([band.mean(dim=-1) + band.amax(dim=-1) for band in bands])


def convolve(stage, maps, bands=1):
    for conv in stage.convs:
        maps = F.leaky_relu(torch.cat([conv(band) for band in maps.chunk(bands, dim=2)], dim=2))
    return maps


def assert_embeds_as(model, frames, parts):
    expected = torch.stack([part @ weight for part, weight in zip(parts, model.head.projection, strict=True)])
    if model.norms():
        expected = model.head.norm(expected)
    assert relative_error(model(frames[None])[0], expected) < 1e-12


def test_gaitset():
    model, frames = model_of("gaitset"), clip(5)
    first, second, third = model.backbone.stages
    f1 = F.max_pool2d(convolve(first, frames[:, None]), 2)
    f2 = F.max_pool2d(convolve(second, f1), 2)
    f3 = convolve(third, f2)
    whole = F.max_pool2d(convolve(model.set_stages[0], f1.amax(dim=0)[None]), 2) + f2.amax(dim=0)
    whole = convolve(model.set_stages[1], whole)[0] + f3.amax(dim=0)
    assert_embeds_as(model, frames, torch.cat([strips(f3.amax(dim=0)), strips(whole)]))


def test_gaitpart():
    model, frames = model_of("gaitpart"), clip(7)
    first, second, third = model.backbone.stages
    maps = F.max_pool2d(convolve(second, F.max_pool2d(convolve(first, frames[:, None]), 2), 2), 2)

    def branch(weights, part, x, window):
        squeeze, expand = (conv.weight.chunk(3)[part] for conv in (weights.squeeze, weights.expand))
        gate = F.conv1d(F.leaky_relu(F.conv1d(x, squeeze, padding="same")), expand, padding="same").sigmoid()
        near = [x[:, max(0, t - window // 2) : t + window // 2 + 1] for t in range(7)]
        return gate * torch.stack([y.sum(dim=1) / window + y.amax(dim=1) for y in near], dim=1)

    parts = [
        (branch(model.motion.short, part, x.T, 3) + branch(model.motion.long, part, x.T, 5)).amax(dim=1)
        for part, x in enumerate(strips(convolve(third, maps, 4)))
    ]
    assert_embeds_as(model, frames, parts)


@pytest.mark.parametrize("name", ["gaitgl", "gaitgl-tpa"])
def test_gaitgl(name):
    model, frames = model_of(name), clip(11)
    model.head.norm.running_mean.normal_()
    backbone, ((added,), (stacked,)) = model.backbone, model.backbone.stages

    def both(layer, maps, bands):
        return layer.whole(maps), torch.cat([layer.local(band) for band in maps.chunk(bands, dim=2)], dim=2)

    def pool(maps):
        bands = [band.flatten(-2) for count in (2, 1) for band in maps.chunk(count, dim=-2)]
        return torch.stack([(band.clamp(min=1e-6) ** 6.5).mean(dim=-1) ** (1 / 6.5) for band in bands])

    maps = F.leaky_relu(backbone.merge(F.leaky_relu(backbone.stem[0](frames[None]))))
    maps = F.max_pool2d(sum(map(F.leaky_relu, both(added, maps, 4))), 2)
    maps = F.leaky_relu(torch.cat(both(stacked, maps, 2), dim=2))
    if name == "gaitgl":
        assert_embeds_as(model, frames, pool(maps.amax(dim=1)))
    else:
        assert_embeds_as(model, frames, model.tpa(pool(maps).mT[None], torch.tensor([[1, 4, 7]]))[0, :, 0])


@pytest.mark.parametrize("steps", [1, 2])
def test_gaitgl_tiles_a_short_clip(steps):
    model, frames = model_of("gaitgl"), clip(steps)
    torch.testing.assert_close(model(frames[None]), model(frames.repeat(3, 1, 1)[None, :3]))


def test_the_generalised_mean_of_an_empty_band_has_a_gradient_at_any_exponent():
    pool, maps = gaitgl.GeneralisedMean([2]), torch.zeros(1, 1, 1, 2, 5, requires_grad=True)
    pool.exponent.data.fill_(12)
    (pooled := pool(maps)).sum().backward()
    assert pooled.flatten().tolist() == pytest.approx([1e-6] * 2)
    assert pool.exponent.grad.isfinite() and maps.grad.isfinite().all()


@pytest.mark.parametrize("name", VARIANTS)
def test_neither_padding_nor_chunks_nor_the_path_change_an_embedding(name, monkeypatch):
    reference, fused, lengths = model_of(name), model_of(name, fused=True), torch.tensor([23, 1, 2, 3, 10])
    fused.load_state_dict(reference.state_dict())
    frames, numbers = torch.stack([clip(23) for _ in lengths]), torch.randint(1, 4, (5, 23)).cumsum(1)
    alone = torch.cat([reference(frames[n, None, :L], numbers[n, None, :L]) for n, L in enumerate(lengths)])
    for row, length in enumerate(lengths):
        frames[row, length:], numbers[row, length:] = torch.nan, -5
    assert relative_error(reference(frames, numbers, lengths), alone) < 1e-12
    monkeypatch.setattr(chunks, "_STEPS_PER_REACH", 0)
    for frames_at_once in (4, 50):
        fused.chunk_elements = frames_at_once * fused.largest_map
        with torch.no_grad():
            assert relative_error(fused(frames, numbers, lengths), alone) < 1e-12


@pytest.mark.parametrize("name", ["gaitset", "gaitpart", "gaitgl", "vanilla-decoder"])
def test_a_training_model_traces_as_one_graph(name):
    model, frames = model_of(name, fused=True).train(), torch.stack([clip(4), clip(4)])
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=False, backend="eager")
    torch.testing.assert_close(compiled(frames), model(frames))


def test_the_complexity_table(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("gaitformer.reports.complexity.ROUNDS", 1)
    for name in ("full", "gaitgl"):
        (tmp_path / name).write_text(dump_config(variant_config(name)))
    assert (
        gaitformer("complexity", tmp_path / "full", tmp_path / "gaitgl", "--json", tmp_path / "c.json") == 0
    )
    full, plain = json.loads((tmp_path / "c.json").read_text())["models"]
    assert full["parameters"] == sum(x.numel() for x in model_of("full").parameters())
    assert full["fused_clips_per_second"] > 0 and plain["fused_clips_per_second"] is None

    assert gaitformer("complexity", "gaitpart-tpa-oumvlp", "--no-speed") == 0
    assert capsys.readouterr().out.splitlines()[-2].split()[1:] == [
        "9,003,808",
        "9.8",
        "8.70",
        "8.41",
        "7.99",
    ]

    break_kernel(monkeypatch, "open_streams", lambda right, x, *args, **kwargs: right(2 * x, *args, **kwargs))
    assert gaitformer("complexity", tmp_path / "full") == 1
    assert "the fused path is off" in capsys.readouterr().err


def test_gaitgl_s_bf16_gradient_for_two_steps_does_not_depend_on_freed_memory():
    layer, maps = (
        gaitgl.GlobalLocal(8, 12, bands=1, stacked=False),
        torch.randn(4, 2, 32, 22, 8).movedim(4, 1),
    )
    (expected,) = torch.autograd.grad(layer(maps).square().sum(), layer.whole.weight)
    for extra in range(15):
        litter = [torch.full((2**power + extra,), 1e4) for power in range(4, 21) for _ in range(3)]
        del litter
        with torch.autocast("cpu", torch.bfloat16):
            (got,) = torch.autograd.grad(layer(maps).float().square().sum(), layer.whole.weight)
        assert relative_error(got, expected) < 0.02
