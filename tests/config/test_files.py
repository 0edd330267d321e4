import pytest

from gaitformer.config.files import dump_config, load_config, preset_names
from gaitformer.config.schema import Config
from gaitformer.config.settings import describe_settings
from gaitformer.config.split import subject_numbers
from gaitformer.errors import InputError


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
        load_config(tmp_path / "bad.yaml")


def test_subject_ranges():
    assert subject_numbers("001-003, 7,010") == {1, 2, 3, 7, 10}


def test_every_setting_has_help():
    assert [name for name, setting in describe_settings().items() if not setting.help] == []
