import pytest

from gaitformer.config.files import dump_config, load_config, preset_names
from gaitformer.config.schema import Config
from gaitformer.config.settings import known_parts, own_settings, unused_settings
from gaitformer.config.split import subject_numbers
from gaitformer.errors import InputError
from gaitformer.training.starting import check_config


def test_the_paper_presets_hold_section_4_2():
    casiab, oumvlp = load_config("casiab"), load_config("oumvlp")
    assert casiab == Config()
    assert (casiab.steps, casiab.batch.subjects, casiab.batch.sequences, casiab.batch.frames) == (
        100_000,
        8,
        16,
        30,
    )
    assert (casiab.optimizer.lr, casiab.optimizer.final_lr, casiab.optimizer.weight_decay) == (
        1e-3,
        1e-6,
        0.5,
    )
    assert (casiab.loss.arcface_weight, casiab.loss.triplet_weight, casiab.loss.triplet_margin) == (
        0.1,
        1,
        0.2,
    )
    assert (casiab.loss.arcface_scale, casiab.loss.arcface_margin) == (32, 0.3)
    assert (oumvlp.batch.subjects, oumvlp.batch.sequences, oumvlp.model.classes) == (32, 8, 5153)


@pytest.mark.parametrize("preset", preset_names())
def test_a_dumped_config_reads_back(tmp_path, preset):
    config = load_config(preset, {"split.train": "001-062", "split.test": "063"})
    (tmp_path / "dumped.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "dumped.yaml") == config


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_file_overrides_its_base_and_the_command_line_overrides_both(tmp_path, encoding, newline):
    text = "base: demo # é\nsteps: 010\nseed: 1\nsplit:\n  test: 063\noptimizer.lr: 5e-4\nmodel:\n"
    (tmp_path / "mine.yaml").write_text(text, encoding=encoding, newline=newline)
    config = load_config(tmp_path / "mine.yaml", {"seed": "2"})
    assert (config.steps, config.seed, config.split.test, config.optimizer.lr) == (10, 2, "063", 5e-4)
    assert config.model == load_config("demo").model


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  block: 3", "unknown setting 'model.block'; did you mean 'model.blocks'"),
        ("model: small", "model must hold indented settings"),
        ("lr: 0.1", "did you mean 'optimizer.lr'"),
        ("steps: many", "steps must be a whole number, got 'many'"),
        ("model.backbone: gaitpar", "no backbone called 'gaitpar'. The known ones are .*gaitpart.*--plugin"),
        ("model.backbone.width: 8", "the backbone gaitformer has the settings stages, stem_stride"),
        ("loss.classifier: arcfase", "no loss called 'arcfase'. The known ones are arcface"),
        ("augment.flop: 1", "did you mean 'augment.flip'. The known ones are perspective, flip"),
        ("augment.flip: 2", "augment.flip must be from 0 to 1"),
        ("loss.margin: 0.1", "write loss.triplet.margin or loss.classifier.margin"),
        ("loss.arcface: 1", "its weight is loss.arcface_weight"),
        ("loss.arcface_margin: 2", "loss.arcface_margin must be from 0 to 1"),
        ("loss.triplet_margin: -1", "loss.triplet_margin must be at least 0"),
        ("optimizer.warmup: 2", "optimizer.warmup must be from 0 to 1"),
        ("steps: 0", "steps must be at least 1"),
        ("steps:", "steps must be a whole number"),
        ("steps: 1\nsteps: 2", "'steps' is given twice"),
        ("model.blocks: 1\nmodel: {blocks: 2}", "'model.blocks' is given twice"),
        ("optimizer.lr: .nan", "optimizer.lr must be"),
        ("optimizer.lr: 0,001", "optimizer.lr must be a number"),
        ("precision: fp8", "one of auto, fp32, bf16, fp16"),
        ("model.heads: 7", "must divide"),
        ("model.bands: [5]", "must each divide the backbone's 16 rows"),
        ("model.stages: [[8], []]", "positive widths"),
        ("split: {train: 001-080, test: 075-124}", "subject 075 is among both"),
        ("split: {train: 001-080, test_share: 0.2}", "cannot go with"),
        ("split.test: 124-075", "rising ranges"),
        ("base: nothing", "base must be one of"),
        ("steps: [", "not valid YAML"),
        ("a: &a [1]\nb: *a", "aliases"),
        ("steps: !!python/object/apply:os.getpid []", "steps must be a whole number"),
        ("- steps", "must hold settings"),
        pytest.param("#" * 70_000, "too large", id="large"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        check_config(load_config(tmp_path / "bad.yaml"))


def test_subject_ranges():
    assert subject_numbers("001-003, 7,010") == {1, 2, 3, 7, 10}


def test_every_setting_has_help():
    parts = [
        x for parts in known_parts().values() for x in parts if x.thing.__module__.startswith("gaitformer.")
    ]
    settings = own_settings() | {(part.name, name): x for part in parts for name, x in part.settings.items()}
    assert [name for name, setting in settings.items() if not setting.help] == []


@pytest.mark.parametrize("name", ["model.blocks", "model.temporal.blocks", "model.tam.blocks"])
def test_a_part_s_setting_has_a_full_and_a_short_name(name):
    assert load_config("demo", {name: 5}).model.parts["temporal"].values["blocks"] == 5


def test_another_backbone_drops_the_settings_of_the_one_that_it_replaces():
    preset, paper = load_config("demo").model, Config().model
    replaced = load_config("demo", {"model.backbone": "gaitpart", "model.stem_stride": 4}).model
    assert (replaced.stages, replaced.stem_stride, replaced.blocks) == (paper.stages, 4, preset.blocks)
    assert load_config("demo", {"model.architecture": "gaitpart"}).model.stages == preset.stages


def test_related_parts_keep_their_settings_and_a_preset_s_wait_for_their_part():
    assert load_config("demo", {"model.temporal": "decoder"}).model.ffn_width == 96
    assert load_config("gaitpart-casiab", {"model.temporal": "tam"}).model.ffn_width == 256
    assert load_config("gaitgl-casiab", {"loss.classifier": "arcface"}).loss.label_smoothing == 0
    assert unused_settings(load_config("gaitpart-casiab")) == {}
    assert unused_settings(load_config("gaitpart-casiab", {"model.blocks": 1})) == {"model.blocks": 1}
