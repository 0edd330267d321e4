"""OpenGait's YAML files give the right settings, and a key that we cannot honour is refused by name."""

import re

import pytest
import torch

from gaitformer import build_model, import_opengait, train
from gaitformer.config.files import load_config
from gaitformer.config.settings import differences, flatten_config
from gaitformer.errors import InputError
from gaitformer.training.step import build_optimizer, learning_rate
from tests.opengait.files import config_of, imported, write_config

GAITBASE = """\
data_cfg: {dataset_name: CASIA-B, dataset_root: your_path, num_workers: 1, remove_no_gallery: false}
evaluator_cfg:
  restore_hint: 60000
  save_name: &name Mine
  sampler: {batch_size: 16, frames_all_limit: 720}
  transform:
  - &cut {type: BaseSilCuttingTransform, img_w: 64}
loss_cfg:
  - {type: TripletLoss, margin: 0.2, log_prefix: triplet}
  - {type: CrossEntropyLoss, log_prefix: softmax, log_accuracy: True}
model_cfg:
  backbone_cfg:
    {type: ResNet9, block: BasicBlock, channels: [64, 128, 256, 512], layers: [1, 1, 1, 1], maxpool: no}
  SeparateFCs: {<<: &parts {parts_num: 16}, in_channels: 512, out_channels: 256}
  SeparateBNNecks: {<<: *parts, in_channels: 256, class_num: 74}
  bin_num: [16]
optimizer_cfg:
  weight_decay: 5e-4
scheduler_cfg:
  milestones: [20000, 40000, 50000]
trainer_cfg:
  save_name: *name
  total_iter: 10
  total_iter: 60000  # the last one counts
  log_iter: 50
  save_iter: 1000
  transform:
      - type: Compose
        trf_cfg: [*cut, {type: RandomRotate, prob: 0.3}, {type: RandomErasing, prob: .3}]
"""
CUT, TRIPLET = {"type": "BaseSilCuttingTransform"}, {"type": "TripletLoss"}


def composed(*steps):
    return [{"type": "Compose", "trf_cfg": list(steps)}]


def settings_of(folder, name, changes):
    return flatten_config(load_config(write_config(folder, config_of(name, changes))))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_gaitbase_s_file_gives_our_preset(tmp_path, encoding):
    (tmp_path / "x.yaml").write_text(GAITBASE, encoding, newline="\r\n")
    assert differences(load_config("gaitbase-casiab"), load_config(tmp_path / "x.yaml")) == {}


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        (
            "gaitset",
            {},
            {
                "steps": 80_000,
                "test_frames": 0,
                "test_limit": 0,
                "batch.sampler": "random",
                "batch.frames": 30,
            }
            | {"optimizer.algorithm": "sgd", "optimizer.lr": 0.1, "optimizer.weight_decay": 5e-4}
            | {"optimizer.milestones": [20_000, 40_000, 60_000], "loss.triplet_margin": 0.2},
        ),
        ("gaitbase", {"loss_cfg.margin": 0.3}, {"loss.classifier": "none", "loss.triplet_margin": 0.3}),
        (
            "gaitbase",
            {"loss_cfg": [{"type": "CrossEntropyLoss", "scale": 8, "eps": 0.2, "loss_term_weight": 0.5}]},
            {"loss.triplet_weight": 0, "loss.arcface_weight": 0.5, "loss.arcface_scale": 8}
            | {"loss.arcface_margin": 0, "loss.label_smoothing": 0.2},
        ),
        (
            "gaitgl",
            {"loss_cfg": [TRIPLET, {"type": "CrossEntropyLoss", "scale": 1, "label_smooth": False}]},
            {"loss.triplet_weight": 1, "loss.arcface_weight": 1, "loss.label_smoothing": 0},
        ),
        (
            "gaitpart",
            {
                "trainer_cfg.sampler": {
                    "sample_type": "fixed_ordered",
                    "frames_skip_num": 10,
                    "batch_size": [4, 2],
                }
            },
            {
                "batch.sampler": "window",
                "batch.skipped_frames": 10,
                "batch.subjects": 4,
                "batch.sequences": 2,
            },
        ),
        (
            "gaitbase",
            {"trainer_cfg.sampler": {"sample_type": "unfixed_unordered", "frames_num_min": 10}},
            {"batch.sampler": "random", "batch.fewest_frames": 10, "batch.frames": 50},
        ),
        (
            "gaitbase",
            {
                "trainer_cfg.transform": composed(
                    {"type": "RandomPerspective"}, CUT, {"type": "RandomRotate", "degree": 5}
                )
            },
            {"augment.perspective": 0.5, "augment.rotate": 0.5, "augment.rotate_degrees": 5},
        ),
        ("gaitset", {"trainer_cfg.enable_float16": False}, {"precision": "fp32"}),
        ("gaitset", {"optimizer_cfg.nesterov": True}, {"optimizer.nesterov": True}),
        (
            "gaitset",
            {"data_cfg.dataset_name": "SUSTech1K", "data_cfg.data_in_use": [False] * 6 + [True]},
            {"split.partition": ""},
        ),
        (
            "gaitset",
            {"data_cfg.dataset_name": "CCGR", "data_cfg.data_in_use": "sil"},
            {"split.partition": ""},
        ),
        ("gaitset", {"data_cfg.dataset_partition": "lost.json"}, {"split.partition": "lost.json"}),
    ],
)
def test_keys_become_settings(tmp_path, name, changes, expected):
    settings = settings_of(tmp_path, name, changes)
    assert {key: settings[key] for key in expected} == expected


def test_adam_and_the_schedule_step_as_pytorch_s_do(tmp_path):
    changes = {"optimizer_cfg": {"solver": "Adam", "lr": "1e-2", "momentum": 0.9, "weight_decay": 0.5}}
    config = load_config(
        write_config(tmp_path, config_of("gaitgl", changes | {"scheduler_cfg.milestones": [2]}))
    )
    ours, theirs = build_model(config), build_model(config)
    theirs.load_state_dict(ours.state_dict())
    optimizers = (
        build_optimizer(ours, config.optimizer),
        torch.optim.Adam(theirs.parameters(), 0.01, weight_decay=0.5),
    )
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizers[1], [2])
    for step in (1, 2, 3):
        optimizers[0].param_groups[0]["lr"] = learning_rate(step, config)
        for weight in (*ours.parameters(), *theirs.parameters()):
            weight.grad = torch.full_like(weight, 0.1 * step)
        for stepper in (*optimizers, schedule):
            stepper.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_the_head_starts_as_small_as_opengait_s(tmp_path):
    head = build_model(write_config(tmp_path, config_of("gaitgl"))).head
    for weight, fans in ((head.projection, 5 * 5 + 64 * 5), (head.classifier, 5 * 4 + 64 * 4)):
        assert weight.abs().max().item() == pytest.approx((6 / fans) ** 0.5, rel=0.01)


REFUSED = [
    ("gaitset", "model_cfg.model", "GLN"),
    ("gaitset", "model_cfg.in_channels", [3, 2, 4, 6]),
    ("gaitset", "model_cfg.SeparateFCs.parts_num", 31),
    ("gaitset", "model_cfg.SeparateFCs.norm", True),
    ("gaitset", "model_cfg.bin_num", 16),
    ("gaitset", "model_cfg.dropout", 0.5),
    ("gaitpart", "model_cfg.backbone_cfg.layers_cfg", ["BC-2", "M", "BC-4", "FC-8-3"]),
    ("gaitpart", "model_cfg.backbone_cfg.layers_cfg", ["FC-8-1"]),
    ("gaitpart", "model_cfg.backbone_cfg.layers_cfg", ["BC-8", "M"]),
    ("gaitgl", "model_cfg.channels", [2, 3, 4, 5]),
    ("gaitbase", "model_cfg.backbone_cfg.type", "Plain"),
    ("gaitbase", "model_cfg.backbone_cfg.block", "Bottleneck"),
    ("gaitbase", "model_cfg.backbone_cfg.maxpool", "false"),
    ("gaitbase", "model_cfg.backbone_cfg.maxpool", None),
    ("gaitbase", "model_cfg.backbone_cfg.layers", [1, 1, 1, 10**9]),
    ("gaitbase", "model_cfg.SeparateBNNecks.parallel_BN1d", False),
    ("deepgaitv2-3d", "model_cfg.Backbone.in_channels", 2),
    ("gaitset", "data_cfg.data_in_use", [False, True]),
    ("gaitset", "data_cfg.self_supervised", True),
    ("gaitset", "evaluator_cfg.metric", "manhattan"),
    ("gaitset", "evaluator_cfg.eval_func", "evaluate_Gait3D"),
    ("gaitset", "evaluator_cfg.cross_view_gallery", True),
    ("gaitset", "evaluator_cfg.sampler.sample_type", "fixed_unordered"),
    ("gaitset", "evaluator_cfg.transform", [{"type": "BaseSilTransform"}]),
    ("gaitset", "evaluator_cfg.transform", [CUT | {"cutting": 5}]),
    ("gaitset", "evaluator_cfg.transform", composed(CUT, {"type": "RandomRotate"})),
    ("gaitset", "evaluator_cfg", "none"),
    ("gaitset", "teacher_cfg", {}),
]
REFUSED_IN_TRAINING = [
    ("gaitset", "loss_cfg.type", "SupConLoss_Lp"),
    ("gaitset", "loss_cfg", [TRIPLET, {"type": "CrossEntropyLoss"}]),
    ("gaitset", "loss_cfg", [TRIPLET, TRIPLET]),
    ("gaitgl", "loss_cfg", [TRIPLET, {"type": "CrossEntropyLoss", "scale": 16}]),
    ("gaitset", "optimizer_cfg.solver", "RMSprop"),
    ("gaitset", "optimizer_cfg.lr", "0,1"),
    ("gaitset", "optimizer_cfg.dampening", 0.5),
    ("gaitset", "scheduler_cfg.scheduler", "OneCycleLR"),
    ("gaitset", "trainer_cfg.fix_BN", True),
    ("gaitset", "trainer_cfg.restore_hint", "output/pretrained.pt"),
    ("gaitset", "trainer_cfg.total_itre", 100),
    ("gaitset", "trainer_cfg.sampler.type", "CommonSampler"),
    ("gaitset", "trainer_cfg.sampler.sample_type", "all_ordered"),
    ("gaitset", "trainer_cfg.transform", [CUT, CUT]),
    ("gaitset", "trainer_cfg.transform", composed(CUT, {"type": "RandomAffine"})),
    ("gaitset", "trainer_cfg.transform", composed(CUT, {"type": "RandomPerspective"})),
    ("gaitset", "trainer_cfg.transform", composed(CUT, {"type": "RandomErasing", "per_frame": True})),
    ("gaitset", "trainer_cfg.transform", composed({"type": "RandomRotate"})),
]


@pytest.mark.parametrize(("name", "key", "value"), REFUSED + REFUSED_IN_TRAINING)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, name, key, value):
    path = write_config(tmp_path, config_of(name, {key: value}))
    with pytest.raises(InputError, match=re.escape(f"{path}: {key}")):
        load_config(path)
    if (name, key, value) in REFUSED:
        with pytest.raises(InputError, match=re.escape(f"{path}: {key}")):
            import_opengait(path, config=path, out=tmp_path / "run")


def test_norms_that_are_not_synchronised_are_refused_for_several_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert settings_of(tmp_path, "gaitset", {}) and settings_of(
        tmp_path, "gaitbase", {"trainer_cfg.sync_BN": True}
    )
    with pytest.raises(InputError, match=r"trainer_cfg\.sync_BN"):
        settings_of(tmp_path, "gaitbase", {})


def test_a_recipe_that_we_lack_does_not_stop_an_import(tmp_path, capsys):
    run, _ = imported(
        tmp_path, config_of("gaitset", {"optimizer_cfg.solver": "RMSprop", "trainer_cfg.total_iter": 30})
    )
    assert run.config.steps == 30
    assert "optimizer_cfg.solver is 'RMSprop'" in capsys.readouterr().out


def test_hostile_yaml_is_refused(tmp_path):
    merges = [f"k{n + 1}: &k{n + 1} {{<<: [*k{n}, *k{n}]}}" for n in range(40)]
    for text in ("\n".join(["model_cfg: &k0 {a: 1}", *merges]), "model_cfg: !!python/name:os.getcwd"):
        (tmp_path / "x.yaml").write_text(text)
        with pytest.raises(InputError, match="not valid YAML"):
            load_config(tmp_path / "x.yaml")


@pytest.mark.parametrize("name", ["gaitset", "gaitpart", "gaitgl", "gaitbase", "deepgaitv2-emb2"])
def test_each_model_trains_from_its_file(tmp_path, walkers, name):
    (tmp_path / "split.json").write_text('{"TRAIN_SET": ["001", "002", "003"], "TEST_SET": ["004", "005"]}')
    changes = {"data_cfg.dataset_partition": "split.json", "trainer_cfg.total_iter": 50}
    changes["trainer_cfg.sampler"] = {"batch_size": [2, 2], "frames_num_fixed": 3}
    if "class_num" in str(config_of(name)):
        changes["loss_cfg"] = [TRIPLET, {"type": "CrossEntropyLoss", "scale": 1}]
    run = train(write_config(tmp_path, config_of(name, changes)), data=walkers, out=tmp_path / "run", steps=2)
    assert (run.step, run.config.model.classes, run.seen.stages[0].subjects) == (2, 3, ["1", "2", "3"])
