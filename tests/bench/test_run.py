import json

import pytest
import torch

import gait_kernels
from bench.cases import CASES
from bench.measure import peak_bytes
from bench.run import main
from gaitformer.devices import pick_device
from tests.processes import ROOT, run_python

SMALLEST = ["--quick", "--clips", "2", "--repeats", "1"]


def test_every_case_reaches_the_table_and_the_json(tmp_path):
    table = run_python(ROOT / "bench/run.py", *SMALLEST, "--json", tmp_path / "out.json").stdout
    cases = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert list(cases) == list(CASES) and all(case.title in table for case in CASES.values())
    reference, fused = (cases["tpa"]["paths"][path] for path in ("reference", "fused"))
    assert fused["speedup"] == pytest.approx(reference["median_ms"] / fused["median_ms"])
    assert fused["clips_per_second"] == pytest.approx(2000 / fused["median_ms"])
    assert reference["gmac_per_clip"] > 6 * fused["gmac_per_clip"] > 0


def test_torch_compile_takes_part_when_asked(capsys):
    assert main([*SMALLEST, "--compile", "--cases", "position_add"]) == 0
    assert "| compiled " in capsys.readouterr().out


def test_16_bits_are_checked_against_fp32(tmp_path):
    options = ["--precision", "bf16", "--cases", "cross_attention", "--json", str(tmp_path / "out.json")]
    assert main(SMALLEST + options) == 0
    paths = json.loads((tmp_path / "out.json").read_text())["cases"]["cross_attention"]["paths"]
    assert all(1e-4 < path["relative_error"] < 2e-2 for path in paths.values())


def test_a_wrong_result_is_not_timed(monkeypatch, capsys):
    add = gait_kernels.add_position
    monkeypatch.setattr(gait_kernels, "add_position", lambda *arguments: 1.1 * add(*arguments))
    assert main([*SMALLEST, "--cases", "position_add"]) == 1
    output = capsys.readouterr()
    assert "fused is wrong" in output.err and "Median" not in output.out


def test_the_interpreter_is_not_timed(monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert main(SMALLEST) == 1
    assert "not a speed" in capsys.readouterr().err


def test_peak_memory_counts_what_is_held_at_once():
    device = pick_device()

    def run():
        for _ in range(3):
            torch.empty(2**20, dtype=torch.uint8, device=device).clone()

    assert peak_bytes(run, device) == 2 * 2**20
