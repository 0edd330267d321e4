"""How bench/gpu.py runs its stages. `python bench/gpu.py --rehearse` runs the real ones on a CPU."""

import json
import os

import pytest

from bench import gpu
from bench.gpu import Stage

WRITE = "import sys; open(sys.argv[1], 'w').write(sys.argv[2])"
HANG = "import os, sys, time; open(sys.argv[1], 'w').write(str(os.getpid())); time.sleep(600)"


def run(tmp_path, monkeypatch, stages, minutes=5):
    monkeypatch.setattr(gpu, "plan_stages", lambda *_: stages)
    status = gpu.main(["--rehearse", "--out", str(tmp_path / "out"), "--minutes", str(minutes)])
    return status, json.loads((tmp_path / "out/gpu.json").read_text())


def test_a_stage_that_overruns_is_stopped_and_the_next_one_still_reports(tmp_path, monkeypatch):
    hang, beside = (["-c", HANG, str(tmp_path / name)] for name in "ab")
    last = ["-c", WRITE, str(tmp_path / "out/last.json"), '{"precision": "bf16"}']
    status, record = run(
        tmp_path, monkeypatch, [Stage("slow", hang, 1, [beside]), Stage("last", last, 29)], 1.75
    )
    assert (status, record) == (1, {"precision": "bf16", "stages": {"slow": "out of time", "last": "passed"}})
    for name in "ab":
        with pytest.raises(ProcessLookupError):
            os.kill(int((tmp_path / name).read_text()), 0)


def test_nothing_is_timed_after_a_failed_test(tmp_path, monkeypatch, capsys):
    stages = [Stage("tests", ["-c", "raise SystemExit('it broke')"], 1), Stage("cases", ["-c", "pass"], 1)]
    assert run(tmp_path, monkeypatch, stages) == (1, {"stages": {"tests": "failed", "cases": "not run"}})
    assert "it broke" in capsys.readouterr().out


def test_earlier_results_are_not_overwritten(tmp_path):
    (tmp_path / "gpu.json").write_text("mine")
    with pytest.raises(SystemExit):
        gpu.main(["--rehearse", "--out", str(tmp_path)])
    assert (tmp_path / "gpu.json").read_text() == "mine"
