"""Parts of a user's own, in files outside the package, through every command."""

import json
import runpy
import signal

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import gaitformer
from gaitformer import registry
from gaitformer.config.files import dump_config, load_config
from gaitformer.errors import InputError
from gaitformer.training.step import Stepper
from tests.helpers import gaitformer as command
from tests.helpers import relative_error, tiny_config
from tests.processes import ROOT, run_python
from tests.training.test_distributed import torchrun
from tests.training.test_resume import assert_identical, at_update
from tests.training.test_step import batch, gradient_of

PLUGINS = [x for name in ("my_backbone", "my_loss") for x in ("--plugin", ROOT / f"examples/{name}.py")]
MINE = ["--model.backbone=mine", "--model.backbone.width=4", "--loss.centre=0.5", "--loss.centre.power=1"]


pytestmark = pytest.mark.usefixtures("own_parts")


@pytest.fixture
def train(tmp_path, walkers):
    (tmp_path / "tiny.yaml").write_text(dump_config(tiny_config(model__blocks=1)))
    return [
        "train",
        "--config",
        tmp_path / "tiny.yaml",
        "--data",
        walkers,
        "--device=cpu",
        "--fused",
        "--out",
    ]


def stopped_and_resumed(monkeypatch, *words):
    with monkeypatch.context() as patch:
        at_update(patch, 2, lambda: signal.raise_signal(signal.SIGTERM))
        assert command(*words) == 143
    assert command(*words, "--resume") == 0


def test_the_example_backbone_and_loss_train_resume_evaluate_and_export(
    train, walkers, tmp_path, monkeypatch
):
    run = tmp_path / "run"
    assert command(*train, tmp_path / "unbroken", *PLUGINS, *MINE) == 0
    stopped_and_resumed(monkeypatch, *train, run, *MINE, *PLUGINS)
    assert_identical(run, tmp_path / "unbroken")
    assert load_file(run / "checkpoint.safetensors")["loss.learned.1.centres"].any()
    assert load_file(run / "model.safetensors")["backbone.layers.0.weight"].shape[0] == 4
    log = (run / "log.txt").read_text()
    assert all(x in log for x in ("Read 4 training", "the backbone mine", "centre ", "SIGTERM", "step 4/4"))
    assert command("eval", run, "--data", walkers, "--fused", "--all-frames", *PLUGINS) == 0
    assert command("export", run, tmp_path / "mine.onnx", *PLUGINS) == 0


def test_a_run_never_causes_an_import_and_a_plugin_loads_under_torchrun(train, walkers, tmp_path, capsys):
    torchrun(2, "-m", "gaitformer", *train, tmp_path / "run", *PLUGINS, *MINE, "--steps=2", "--workers=2")
    assert command("eval", tmp_path / "run", "--data", walkers) == 1
    assert "no backbone called 'mine'" in (error := capsys.readouterr().err) and "--plugin" in error


def test_the_example_training_loop_learns():
    result = runpy.run_path(ROOT / "examples/my_training_loop.py")
    assert result["accuracy"] > 0.95
    assert "batch norm + ReLU + max pool" in gaitformer.explain(result["model"], result["clips"])


def test_every_other_kind_of_part_trains_and_resumes_exactly(train, tmp_path, monkeypatch):
    used = set()

    @gaitformer.register("temporal", "recurrent")
    class Recurrent(nn.Module):
        def __init__(self, channels, sizes: tuple[int, ...] = (5,)):
            super().__init__()
            used.add(sizes)
            self.gru, self.dropout = nn.GRU(channels, sizes[0], batch_first=True), nn.Dropout()

        def forward(self, features):
            return self.dropout(self.gru(features.flatten(0, 1))[0][:, -1:]).unflatten(0, features.shape[:2])

    @gaitformer.register("head", "plain")
    class Plain(nn.Linear):
        def __init__(self, channels, dim=3):
            super().__init__(channels, dim)

    @gaitformer.register("sampler", "first")
    class First(gaitformer.BatchSampler):
        def pick_frames(self, length, rng):
            used.add("sampler")
            return torch.arange(self.batch.frames).numpy()

    @gaitformer.register("augment", "noise")
    def noise(frames, rng, size: float = 0.1):
        used.add(size)
        return frames + size * rng.random()

    gaitformer.register("optimizer", "rms")(torch.optim.RMSprop)
    gaitformer.register("schedule", "flat")(lambda lr: used.add("schedule") or lr)
    options = [
        "--model.temporal=recurrent",
        "--model.sizes=[6]",
        "--model.head=plain",
        "--batch.sampler=first",
    ]
    options += ["--augment.noise=0.5", "--augment.noise.size=0.3", "--optimizer.algorithm=rms"]
    options += ["--optimizer.momentum=0.5", "--optimizer.schedule=flat"]
    assert command(*train, tmp_path / "a", *options) == 0
    stopped_and_resumed(monkeypatch, *train, tmp_path / "b", *options)
    assert_identical(tmp_path / "a", tmp_path / "b")
    assert used == {(6,), "sampler", 0.3, "schedule"}
    assert any(x.startswith("momentum_buffer") for x in load_file(tmp_path / "a/checkpoint.safetensors"))


class OverTime(nn.Module):
    """It mixes frames, and says nothing of padding or of its reach."""

    def __init__(self, blocks: int = 1, steps: int = 1):
        super().__init__()
        self.conv, self.dropout, self.steps = nn.Conv3d(1, 4, 3, (1, 4, 4), 1), nn.Dropout(), steps

    def forward(self, frames):
        return self.dropout(self.conv(frames[:, None])).transpose(1, 2)[:, :: self.steps]


def test_neither_padding_nor_chunks_reach_a_backbone_that_did_not_ask_for_them():
    gaitformer.register("backbone", "3d")(OverTime)
    model = gaitformer.build_model(load_config(tiny_config(), {"model.backbone": "3d"}), fused=True).eval()
    frames, lengths, model.chunk_elements = torch.rand(2, 9, 64, 44), torch.tensor([9, 4]), 1
    expected = torch.cat([model(frames[n, None, :length]) for n, length in enumerate(lengths)])
    with torch.no_grad():
        assert relative_error(model(frames, lengths=lengths), expected) < 1e-5


def test_a_micro_batch_s_replay_drops_what_its_first_pass_dropped():
    gaitformer.register("backbone", "3d")(OverTime)
    config = load_config(tiny_config(micro_batch=3), {"model.backbone": "3d"})
    model, outputs = gaitformer.build_model(config).double(), []
    model.register_forward_hook(lambda _, __, y: outputs.append(y))
    Stepper(model, config, torch.float64).gradients(batch())
    assert (
        torch.equal(outputs[0], outputs[3])
        and torch.equal(outputs[1], outputs[2])
        and gradient_of(model).any()
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.blocks": 2}, "write model.backbone.blocks or model.temporal.blocks"),
        ({"model.backbone.steps": 2}, r"model.backbone 3d: .* if T changes, gaitformer.Steps"),
        ({"model.backbone.steps": "two"}, "model.steps must be a whole number"),
    ],
)
def test_a_mistake_is_named(settings, message):
    gaitformer.register("backbone", "3d")(OverTime)
    with pytest.raises(InputError, match=message):
        gaitformer.build_model(load_config("demo", {"model.backbone": "3d"} | settings))


def test_a_function_may_build_a_part_and_its_arguments_need_no_types():
    gaitformer.register("backbone", "built")(lambda count, steps=None: OverTime(count, steps or 1))
    with pytest.raises(InputError, match=r"model\.backbone\.count needs a value"):
        load_config("demo", {"model.backbone": "built"})
    config = load_config("demo", {"model.backbone": "built", "model.count": "2", "model.heads": "2"})
    assert config.model.values["backbone"] == {"count": 2, "steps": None}
    assert isinstance(gaitformer.build_model(config).backbone, OverTime)


def test_a_config_cannot_name_code_and_ours_cannot_be_replaced():
    def layer(kind: type = nn.ReLU, other: nn.Module | None = None, width: int = 1):
        pass

    assert list(registry.settings_of(layer)) == ["width"]
    with pytest.raises(InputError, match="has already registered"):
        gaitformer.register("backbone", "gaitset")(OverTime)


def test_python_trains_and_init_takes_the_architecture_from_its_run(tiny_run, walkers, tmp_path):
    split, sizes = {"train": "1-4", "test": "5-7"}, {"subjects": 2, "sequences": 2, "frames": 3}
    settings = {"steps": 5, "split": split, "batch": sizes, "optimizer.lr": 0, "optimizer.final_lr": 0}
    run = gaitformer.train("casiab", data=walkers, out=tmp_path, init=tiny_run, profile=True, **settings)
    first = gaitformer.load(tiny_run)
    assert (run.step, run.config.model, run.config.optimizer.weight_decay) == (5, first.config.model, 0.5)
    assert torch.equal(run.model.head.projection, first.model.head.projection.cpu())
    assert 0 <= gaitformer.evaluate(run, data=walkers).rank1["NM"] <= 100
    names = {event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    assert names >= {"batch", "backbone", "temporal", "head", "losses", "backward", "update"}


def test_a_plugin_may_be_a_module_and_a_missing_one_is_named(capsys):
    result = run_python("-m", "gaitformer", "train", "--plugin", "examples.my_loss", "--help")
    assert "--loss.centre_power" in result.stdout
    assert (
        command("train", "--plugin", "nowhere.py") == 2 and "nowhere.py is neither" in capsys.readouterr().err
    )


class AsksForViews(nn.Module):
    def forward(self, frames, views):
        return frames


class ReturnsDict(nn.Module):
    def forward(self, frames):
        return {"maps": frames[:, :, None]}


def loss_on_views(embeddings, views: torch.Tensor):
    return embeddings.mean()


@pytest.mark.parametrize(
    ("kind", "part", "message"),
    [
        ("backbone", AsksForViews, "asks for 'views', and can ask only for: frame_numbers, lengths"),
        ("temporal", AsksForViews, "asks for 'views', and can ask only for: frame_numbers, lengths"),
        ("backbone", ReturnsDict, "returned a dict"),
        (
            "loss",
            AsksForViews,
            "the loss odd: it asks for 'frames', .* embeddings, labels, features, classifier",
        ),
        (
            "loss",
            loss_on_views,
            "the loss odd: it asks for 'views', .* embeddings, labels, features, classifier",
        ),
    ],
)
def test_a_part_that_does_not_fit_gets_one_line(walkers, tmp_path, kind, part, message):
    registry.register(kind, "odd")(part)
    settings = {"loss": {"odd": 1}} if kind == "loss" else {"model": {kind: "odd"}}
    with pytest.raises(InputError, match=message):
        gaitformer.train("demo", data=walkers, out=tmp_path / "run", **settings)


def test_several_data_sets_get_one_line(walkers, tmp_path):
    with pytest.raises(InputError, match="data must be one path"):
        gaitformer.train("demo", data=[walkers, walkers], out=tmp_path / "run")
