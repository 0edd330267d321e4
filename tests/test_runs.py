import os

import pytest
import torch
from safetensors.torch import save_file

from gaitformer.config.files import dump_config
from gaitformer.errors import InputError
from gaitformer.fusion.layers import is_fused
from gaitformer.runs.run import build_model, load_run, save_config, save_weights
from tests.helpers import tiny_config


@pytest.fixture
def model(tmp_path):
    model = build_model(tiny_config())
    save_config(tmp_path, tiny_config())
    save_weights(tmp_path, model, 3)
    return model


@pytest.mark.parametrize("fused", [False, True])
def test_a_run_loads_on_either_path(tmp_path, model, fused):
    run = load_run(tmp_path, fused)
    assert (run.config, run.step, is_fused(run.model), run.model.training) == (tiny_config(), 3, fused, False)
    torch.testing.assert_close(run.model.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_failed_save_keeps_the_earlier_weights(tmp_path, model, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        save_weights(tmp_path, model, 4)
    assert load_run(tmp_path).step == 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.yaml", "model.safetensors"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path, _: path.write_bytes(path.read_bytes()[:-9]), "truncated or corrupt"),
        (lambda path, model: torch.save(model.state_dict(), path), "truncated or corrupt"),
        (lambda path, _: path.unlink(), "has no model.safetensors"),
        (lambda path, model: save_file(model.state_dict(), path), "not written by"),
        (lambda path, model: save_file(model.state_dict(), path, {"format_version": "2"}), "has format '2'"),
        (
            lambda path, _: path.with_name("config.yaml").write_text(
                dump_config(tiny_config(model__classes=9))
            ),
            "does not fit .* 'head.classifier'",
        ),
    ],
)
def test_a_damaged_run_is_named(tmp_path, model, damage, message):
    damage(tmp_path / "model.safetensors", model)
    with pytest.raises(InputError, match=message):
        load_run(tmp_path)
