import json
import math

import pytest

from bench import launches, operations, tuning
from bench.cases import Case
from bench.plan import make_setup
from gait_kernels import settings
from gait_kernels.settings import Setting, setting

POOL = Case("pool", operations.horizontal_pool)


@pytest.fixture
def setup(triton_device):
    return make_setup("tiny", triton_device, "fp32")


def test_each_launch_gets_its_bytes_and_the_interpreter_no_time(setup, interpreter):
    rows = {row["kernel"]: row for row in launches.time_kernels(POOL, setup)}
    frames, parts = 4, 3
    assert rows["_pool_bands"]["bytes"] == 4 * 8 * (frames * 16 * 11 + frames * parts + 6)
    assert all(math.isnan(row["ms"]) if interpreter else row["ms"] > 0 for row in rows.values())


def test_the_sweep_rejects_a_setting_that_disagrees_and_restores_the_shipped_ones(setup, monkeypatch):
    from gait_kernels.horizontal_pool import kernel

    shipped, right = dict(settings.tuned()), kernel.forward
    monkeypatch.setattr(tuning, "CHANGES", [(1, 1), (0.5, 0.5), (2, 1)])
    monkeypatch.setattr(
        kernel, "forward", lambda x, *args: right(x, *args) + (setting("horizontal_pool", x).tile == 2048)
    )
    trials = [trial for trial in tuning.sweep(POOL, setup) if trial["family"] == "horizontal_pool"]
    assert [(trial["tile"], "ms" in trial) for trial in trials] == [(1024, True), (512, True), (2048, False)]
    assert "output 0 is off" in trials[2]["failure"] and shipped == settings.tuned()


def test_the_kernels_read_the_setting_that_was_fastest_over_all_cases_and_failed_in_none(
    tmp_path, monkeypatch
):
    def rows(family, *trials):
        return [
            {"target": "sm_90 float16", "family": family, "tile": tile, "warps": 4, "shipped": tile == 128}
            | ({"failure": "wrong"} if ms is None else {"ms": ms})
            for tile, ms in trials
        ]

    sweep = rows("position_add", (128, 3), (64, 1), (256, 2.5), (32, 0.1))
    sweep += rows("position_add", (128, 3), (64, 9), (256, 2.5), (32, None))
    sweep += rows("decomposition", (128, 1), (64, 0.99))  # within the noise
    (tmp_path / "tuned.json").write_text(json.dumps(tuning.tuned_file({"sweep": sweep, "machine": {}})))
    monkeypatch.setenv(settings.VARIABLE, str(tmp_path / "tuned.json"))
    chosen = settings.tuned.__wrapped__()["sm_90 float16"]
    assert chosen == {"position_add": Setting(256, 4), "decomposition": Setting(128, 4)}
