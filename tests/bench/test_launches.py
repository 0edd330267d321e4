import math

import pytest

from bench import launches, operations
from bench.cases import Case
from bench.run import make_setup, parse_arguments
from gait_kernels.settings import CANDIDATES, SETTINGS


@pytest.fixture
def setup(triton_device, monkeypatch):
    cases = [Case("pool", operations.horizontal_pool)]
    monkeypatch.setattr(launches, "kernel_cases", lambda _: cases)
    return make_setup(parse_arguments(["--tiny", "--precision", "fp32"]))


def test_each_launch_gets_its_bytes_and_the_interpreter_no_time(setup, interpreter):
    rows = {row.kernel: row for row in launches.time_kernels(setup)}
    frames, parts = 4, 3
    assert rows["_pool_bands"].bytes == 4 * 8 * (frames * 16 * 11 + frames * parts + 6)
    assert all(math.isnan(row.ms) if interpreter else row.ms > 0 for row in rows.values())


def test_the_sweep_rejects_a_setting_that_disagrees_and_restores_the_shipped_ones(setup, monkeypatch):
    from gait_kernels.horizontal_pool import kernel

    shipped, right = dict(SETTINGS), kernel.forward
    families = ("moments", "horizontal_pool")
    monkeypatch.setattr(launches, "CANDIDATES", {family: CANDIDATES[family][1:3] for family in families})
    good, bad = launches.CANDIDATES["horizontal_pool"]
    monkeypatch.setattr(kernel, "forward", lambda *args: right(*args) + (SETTINGS["horizontal_pool"] == bad))
    trials = [trial for trial in launches.sweep(setup) if trial["family"] == "horizontal_pool"]
    assert [(trial["tile"], "ms" in trial) for trial in trials] == [
        (1024, True),
        (good.tile, True),
        (bad.tile, False),
    ]
    assert "output 0 is off" in trials[2]["failure"] and shipped == SETTINGS
