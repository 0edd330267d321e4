"""The file of tuned launch settings."""

import json

import pytest
import torch

from bench.launches import intercepting
from gait_kernels import settings
from gait_kernels.settings import DEFAULTS, Setting, setting
from tests.kernels.cases import Shape, assert_matches_reference, make_arguments


@pytest.fixture
def tune(tmp_path, monkeypatch):
    def write(target, chosen, version=1):
        content = {"format_version": version, "targets": {target: {"settings": chosen}}}
        (tmp_path / "tuned.json").write_text(json.dumps(content))
        monkeypatch.setenv(settings.VARIABLE, str(tmp_path / "tuned.json"))
        settings.tuned.cache_clear()

    yield write
    settings.tuned.cache_clear()


def test_the_kernels_launch_with_their_own_card_s_and_dtype_s_settings(tune, triton_device):
    arguments = make_arguments("position_add", Shape(clips=1, channels=256), device=triton_device)
    frames, tiles = arguments[0], []
    tune(settings.target(frames.device, torch.float32), {"position_add": {"tile": 64, "warps": 2}})
    with intercepting(lambda launch: (launch.start(), tiles.append(launch.arguments[-1]))):
        assert_matches_reference("position_add", arguments)
    assert tiles[0] == 64 and setting("position_add", frames) == Setting(64, 2)
    assert setting("position_add", frames.half()) == DEFAULTS["position_add"]
    assert setting("moments", frames) == DEFAULTS["moments"]


@pytest.mark.parametrize(
    ("chosen", "version", "message"),
    [
        ({}, 2, "format 2"),
        ({"momenta": {"tile": 4096, "warps": 4}}, 1, "momenta"),
        ({"moments": {"tile": 3000, "warps": 4}}, 1, "powers of two"),
        ({"moments": {"tile": 16, "warps": 4}}, 1, "at least"),
        ({"moments": {"tile": 4096}}, 1, "warps"),
    ],
)
def test_a_bad_file_is_named(tune, chosen, version, message):
    tune("sm_90 bfloat16", chosen, version)
    with pytest.raises(ValueError, match=rf"tuned\.json.*{message}"):
        setting("moments", torch.empty(1))
