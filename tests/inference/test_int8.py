import json

import numpy as np
import pytest
import torch
from torch import nn

from gait_kernels.cpu.int8 import Grid, Int8
from gait_kernels.cpu.packed import has_onednn
from gaitformer import Embedder, load
from gaitformer.data.sampling import Sampling, model_input, stack_clips
from gaitformer.errors import Disagreement, InputError
from gaitformer.inference.embedding import BatchEmbedder, device_for
from gaitformer.inference.int8 import Int8Embedder, error_limit, sample_clips
from gaitformer.runs.run import build_model
from tests.helpers import gaitformer, read_subjects, relative_error, tiny_config
from tests.variants import variant_config

pytestmark = pytest.mark.skipif(not has_onednn(torch.int8), reason="int8 needs oneDNN on x86-64")


def settled(model):
    """With its norms' statistics from walkers. Otherwise the maps fade, and no error in them would show."""
    for norm in model.norms():
        norm.momentum = 1.0
    with torch.no_grad():
        model.train()(*sample_clips())
    return model.eval()


@pytest.fixture(scope="module")
def clips(walkers):
    walks = read_subjects(walkers, "1-3")[::20]
    stacked = stack_clips(walks, [np.arange(12 - 2 * index) for index in range(len(walks))])
    return model_input(stacked.frames), stacked.frame_numbers, stacked.lengths


@pytest.fixture
def calls(monkeypatch):
    """The names of the int8 methods that run: `round` takes floats, and `onto` stays in integers."""
    names = []
    for owner, name in ((Int8, "onto"), (Int8, "__call__"), (Grid, "round")):
        method = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *x, name=name, method=method: (names.append(name), method(*x))[1]
        )
    return names


@pytest.mark.parametrize("native_bf16", [False, True])
@pytest.mark.parametrize(("name", "convolutions"), [("max-pooling", 3), ("gaitset", 5), ("gaitgl-tpa", 6)])
def test_every_convolution_of_a_model_runs_in_int8(
    name, convolutions, native_bf16, clips, calls, monkeypatch
):
    monkeypatch.setattr("gaitformer.inference.int8.cpu_has_bf16", lambda: native_bf16)
    model = settled(build_model(variant_config(name, model__blocks=1)))
    exact, embedder = Embedder(model)(*clips), Int8Embedder(model)
    calls.clear()
    assert 1e-5 < relative_error(embedder(*clips), exact) < 0.03
    assert calls.count("onto") + calls.count("__call__") == convolutions == embedder.layers
    assert torch.equal(Embedder(model)(*clips), exact)


def test_the_papers_backbone_stays_in_integers_from_the_frames_on(clips, calls):
    embedder = Int8Embedder(settled(build_model(tiny_config())))
    calls.clear()
    embedder(*clips)
    assert calls == ["onto", "round", "onto", "__call__"]


class Standardised(nn.Conv2d):
    def forward(self, maps):
        return self._conv_forward(maps, self.weight - self.weight.mean(), self.bias)


class Odd(nn.Module):
    """Layers that int8 must follow, or leave alone, in a `forward` of one's own."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(1, 8, 3, 2, 1), nn.ReLU(), nn.BatchNorm2d(8), nn.MaxPool2d(3, 2, 1)
        )
        self.shared, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.hooked, self.last = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 12, 1)
        self.floats = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1, groups=8), Standardised(8, 8, 1), nn.Conv2d(8, 8, 3, padding="same")
        )

    def forward(self, frames):
        maps = self.stem(frames.flatten(0, 1)[:, None])
        maps = torch.relu(self.norm(self.shared(maps)) + maps)
        maps = self.hooked(nn.functional.leaky_relu(self.shared(maps), 0.3))
        maps = self.last(nn.functional.gelu(maps + self.floats(maps)))
        return maps.view(*frames.shape[:2], -1).view(*frames.shape[:2], *maps.shape[1:])


@pytest.mark.parametrize("hooked", [False, True])
def test_a_backbone_of_ones_own(hooked, clips):
    model = build_model(tiny_config(model__temporal="max"))
    model.backbone = Odd()
    if hooked:
        model.backbone.hooked.register_forward_hook(lambda _, __, output: 2 * output)
    embedder = Int8Embedder(settled(model))
    assert embedder.layers == 4 and 1e-4 < relative_error(embedder(*clips), Embedder(model)(*clips)) < 0.03


def test_a_model_that_strays_is_refused_when_it_is_built():
    """Maps with a large offset, which the next norm takes out again."""
    model = build_model(tiny_config(model__temporal="max"))
    model.norms()[1].bias.data.fill_(300)
    model.backbone.stages[2][0][0] = nn.Conv2d(8, 12, 3, padding=0)
    model.backbone.stages[2].append(nn.ZeroPad2d(1))
    with pytest.raises(Disagreement, match=r"in int8.*synthetic walkers is off by.*--precision"):
        Int8Embedder(settled(model))


def test_frames_outside_the_ranges_are_refused(walkers, monkeypatch):
    model, (frames, numbers) = settled(build_model(tiny_config(model__temporal="max"))), sample_clips()
    monkeypatch.setattr("gaitformer.inference.int8.sample_clips", lambda: (frames / 8, numbers))
    embed = BatchEmbedder(model, Sampling(4, 30), precision="int8")
    with pytest.raises(Disagreement, match="in int8, this model's embedding is off by"):
        embed(read_subjects(walkers, "1")[:1])


def test_the_error_that_everyone_shares_is_taken_out():
    model, walkers = settled(build_model(tiny_config(model__temporal="max"))), sample_clips()
    got, exact = Int8Embedder(model)(*walkers), Embedder(model)(*walkers)
    assert relative_error(got.mean(dim=0), exact.mean(dim=0)) < 1e-5 < relative_error(got, exact)


def test_the_limit_follows_what_tells_people_apart():
    apart = torch.tensor([[1.0, 0], [-1, 0]])
    assert (error_limit(apart), error_limit(apart + 100)) == (1 / 4, 2**-5)


def test_what_int8_cannot_run_is_named():
    assert device_for("auto", "int8") == "cpu" and device_for("auto", "bf16") == "auto"
    with pytest.raises(InputError, match="int8 runs on a CPU, not on cuda"):
        load("anywhere", device="cuda", precision="int8")
    model = build_model(tiny_config())
    model.head.projection.data.fill_(torch.nan)
    with pytest.raises(InputError, match="not finite"):
        Int8Embedder(model)


def test_the_commands_need_no_other_option_and_mix_precisions(tiny_run, walkers, tmp_path, capsys):
    before = {path: path.stat().st_mtime_ns for path in tiny_run.rglob("*")}
    for name in ("fp32", "int8"):
        assert (
            gaitformer(
                "embed", tiny_run, walkers / "005", "--out", tmp_path / f"{name}.npz", "--precision", name
            )
            == 0
        )
    exact, rounded = (
        torch.from_numpy(np.load(tmp_path / f"{x}.npz")["embeddings"]) for x in ("fp32", "int8")
    )
    assert rounded.dtype == torch.float32 and 1e-5 < relative_error(rounded, exact) < 0.03
    probe = walkers / "006/nm-01/090"
    assert (
        gaitformer("identify", tiny_run, probe, "--gallery", tmp_path / "fp32.npz", "--precision", "int8")
        == 0
    )
    assert "3 convolutions in int8" in capsys.readouterr().out
    assert (
        gaitformer("eval", tiny_run, "--data", walkers, "--precision", "int8", "--json", tmp_path / "r.json")
        == 0
    )
    assert json.loads((tmp_path / "r.json").read_text())["path"].endswith(", int8.")
    assert {path: path.stat().st_mtime_ns for path in tiny_run.rglob("*")} == before


@pytest.mark.parametrize(
    ("stages", "said"),
    [("[[4], [8]]", "direct convolutions"), ("[[4], [64], [128, 128]]", "2 convolutions by Winograd")],
)
def test_the_path_names_the_algorithm(stages, said):
    model = build_model(tiny_config(model__stages=stages, model__blocks=1), fused=True)
    assert said in BatchEmbedder(model, Sampling(4, 30)).path
