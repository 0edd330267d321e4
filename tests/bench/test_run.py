import json

import pytest
import torch

import gait_kernels
from bench.cases import CASES
from bench.plot import plot
from bench.run import main
from bench.timing import peak_bytes
from gaitformer.devices import pick_device
from tests.processes import ROOT, run_python

# On the CPU also where there is a GPU: at this size, its peaks would be cuDNN's workspace.
TINY = ["--tiny", "--repeats", "1", "--no-compile", "--device", "cpu"]


@pytest.fixture(autouse=True)
def no_ceilings(monkeypatch):
    monkeypatch.setattr(
        "bench.record.measure_ceilings", lambda _: {"gmac_per_second": 1e3, "copy_gb_per_second": 1e3}
    )


def test_every_case_and_section_reaches_the_tables_the_json_and_the_plot(tmp_path):
    sections = ["--sections", "cases", "breakdown", "scaling", "data", "micro_batch"]
    tables = run_python(ROOT / "bench/run.py", *TINY, *sections, "--json", tmp_path / "out.json").stdout
    record = json.loads((tmp_path / "out.json").read_text())
    assert list(record["cases"]) == list(CASES) and all(case.title in tables for case in CASES.values())
    reference, fused = (record["cases"]["tpa"]["paths"][path] for path in ("reference", "fused"))
    assert fused["speedup"] == pytest.approx(reference["median_ms"] / fused["median_ms"])
    assert fused["clips_per_second"] == pytest.approx(2000 / fused["median_ms"])
    assert {(point["clips"], point["steps"]) for point in record["scaling"]} >= {(2, 2), (20, 2), (2, 20)}
    assert all(ms > 0 and stage in tables for stage, ms in record["breakdown"]["fused"].items())
    assert len(record["data"]) == 11 and all(row["what"] in tables for row in record["data"])
    peaks = [row["peak_mib"] for row in record["micro_batch"]]
    assert peaks == sorted(peaks, reverse=True) and peaks[-1] < peaks[0] / 2
    plot(record, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size > 20_000


def test_the_compiled_rivals_take_part_when_asked(capsys, monkeypatch):
    compile_, seen = torch.compile, []

    def backend(graph, _):
        seen.append("gait_kernels" in graph.code)
        return graph

    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: compile_(*args, **kwargs, backend=backend))
    assert main([*TINY, "--compile", "--cases", "tpa"]) == 0
    output = capsys.readouterr().out
    assert "| compiled " in output and "| algebra " in output
    assert len(seen) >= 2 and not any(seen)


def test_16_bits_are_checked_against_fp32(tmp_path):
    options = ["--precision", "bf16", "--cases", "cross_attention", "--json", str(tmp_path / "out.json")]
    assert main(TINY + options) == 0
    paths = json.loads((tmp_path / "out.json").read_text())["cases"]["cross_attention"]["paths"]
    assert all(1e-4 < path["relative_error"] < 2e-2 for path in paths.values())


@pytest.fixture
def wrong_tpa(monkeypatch):
    right = gait_kernels.open_streams
    monkeypatch.setattr(
        gait_kernels, "open_streams", lambda x, *args, **kwargs: right(2 * x, *args, **kwargs)
    )


def measured(tmp_path, *options):
    status = main([*TINY, *options, "--json", str(tmp_path / "out.json")])
    return status, json.loads((tmp_path / "out.json").read_text())


def test_a_wrong_path_is_not_timed_and_loses_no_other(wrong_tpa, tmp_path):
    status, record = measured(tmp_path, "--cases", "tpa", "position_add")
    paths = [list(case["paths"]) for case in record["cases"].values()]
    assert (status, paths) == (1, [["reference"], ["reference", "fused"]])
    assert "disagrees with the reference" in record["failures"]["TPA, fused"]


@pytest.mark.parametrize("section", ["scaling", "breakdown", "micro_batch"])
def test_no_section_times_a_wrong_path(wrong_tpa, tmp_path, section):
    status, record = measured(tmp_path, "--sections", section)
    assert status == 1 and section not in record
    assert all("disagrees with the reference" in why for why in record["failures"].values())


def test_nothing_is_timed_without_a_reference(monkeypatch, tmp_path):
    monkeypatch.setattr("bench.operations.add_position", None)
    status, record = measured(tmp_path, "--cases", "position_add", "decomposition")
    assert (status, list(record["cases"])) == (1, ["decomposition"])
    assert list(record["failures"]) == ["Position add, reference", "Position add, fused"]


def test_the_commands_are_timed_beside_their_network_unless_they_disagree(monkeypatch, tmp_path):
    right = gait_kernels.folded._in_pytorch  # for inference alone
    monkeypatch.setattr(gait_kernels.folded, "_in_pytorch", lambda *arguments: 2 * right(*arguments))
    status, record = measured(tmp_path, "--sections", "commands")
    assert [row["command"] for row in record["commands"]] == ["train", "train --fused", "eval", "embed"]
    assert all(row["clips_per_second"] > 0 < row["network_clips_per_second"] for row in record["commands"])
    assert status == 1 and ["is off by" in why for why in record["failures"].values()] == [True] * 4


def test_the_interpreter_is_not_timed(monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert main(TINY) == 1
    assert "not a speed" in capsys.readouterr().err


def test_a_section_that_cannot_run_says_why(capsys):
    assert main([*TINY, "--sections", "sweep"]) == 1
    assert "section sweep cannot run: the fused path is PyTorch operations" in capsys.readouterr().err


def test_peak_memory_counts_what_is_held_at_once():
    device = pick_device()

    def run():
        for _ in range(3):
            torch.empty(2**20, dtype=torch.uint8, device=device).clone()

    assert peak_bytes(run, device) == 2 * 2**20
