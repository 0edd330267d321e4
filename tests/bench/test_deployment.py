"""The sections that time the peers on a CPU, and the commands as whole processes."""

import sys
from importlib.util import find_spec

import pytest
import torch

from bench import processes
from bench.cases import TINY, make_setup
from bench.report import read_record
from bench.run import main
from gaitformer.errors import GaitFormerError
from tests.helpers import gaitformer
from tests.processes import run_python

needs_peers = pytest.mark.skipif(
    not all(map(find_spec, ("openvino", "nncf"))), reason="needs the peers extra"
)


@needs_peers
def test_every_runtime_is_checked_and_timed_in_its_precisions(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "bench.run.measure_ceilings", lambda _: {"gmac_per_second": 1, "copy_gb_per_second": 1}
    )
    options = ["--tiny", "--repeats=1", "--device=cpu", "--sections=peers", f"--json={tmp_path / 'out.json'}"]
    assert main(options) == 0
    rows = {(x["Runtime"], x["Precision"]): x for x in read_record(tmp_path / "out.json")["peers"]}
    for runtime in ("fused", "ONNX Runtime", "OpenVINO"):
        assert rows[runtime, "fp32"]["Relative error"] < 1e-5 < rows[runtime, "int8"]["Relative error"]
        ratio = rows[runtime, "int8"]["ms"] / rows["fused", "int8"]["ms"]
        assert rows[runtime, "int8"]["Time over fused's"] == pytest.approx(ratio)


def test_the_peers_usage_reporting_is_off_before_they_load():
    script = (
        "import os, sys; del os.environ['ORT_DISABLE_TELEMETRY']; "
        "sys.modules.update(onnxruntime=None, openvino=None, nncf=None); import bench.peers; "
        "print(os.environ['ORT_DISABLE_TELEMETRY'], sys.modules['openvino_telemetry'])"
    )
    assert run_python("-c", script).stdout == "1 None\n"


def test_every_command_runs_at_both_sizes(tmp_path, monkeypatch):
    """In this process, where it starts at once."""
    monkeypatch.setattr(processes, "run_process", lambda x: {"status": gaitformer(*x)})
    jobs = processes.process_jobs(make_setup(TINY, torch.device("cpu"), "fp32"), tmp_path)
    rows = [row for job in jobs.values() for row in job()]
    assert [row["status"] for row in rows] == [0] * 14
    assert [row["Input"] for row in rows if row["Command"] == "score"] == ["20 embeddings", "200 embeddings"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_process_gives_its_own_memory_or_its_error(tmp_path):
    assert 1 < processes.run_process(["--version"])["Peak MiB"] < 100  # this process holds far more
    with pytest.raises(GaitFormerError, match="does not exist"):
        processes.run_process(["score", tmp_path / "missing.npz", "--protocol=casia-b"])
