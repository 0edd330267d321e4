"""How bench/gpu.py survives what goes wrong. `python bench/gpu.py --rehearse` runs its real stages."""

import json
import os
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch

from bench import gpu, measure, sections, stages
from bench.gpu import Stage
from bench.plan import PAPER
from bench.publish import merge
from gaitformer.config.files import load_config
from tests.processes import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the GPU command runs on Linux")


@pytest.fixture
def rehearse(tmp_path, monkeypatch):
    def run(*parts):
        monkeypatch.setattr("bench.record.measure_ceilings", lambda _: {"gmac_per_second": 1e3})
        monkeypatch.setitem(gpu.PARTS, "first", list(parts))
        status = gpu.main(["--rehearse", "--out", str(tmp_path / "out")])
        assert len(list((tmp_path / "out").iterdir())) <= 8
        return status, json.loads((tmp_path / "out/gpu.json").read_text())

    return run


def statuses(record):
    return {name: stage["status"] for name, stage in record["stages"].items()}


TESTS = """
import os, time, pytest
def test_before(): pass
def test_fails(): assert 1 + 1 == 3
def test_crashes(): os.abort()
def test_hangs(): time.sleep(600)
def test_skips(): pytest.skip()
def test_after(): pass
"""


def test_a_test_that_fails_crashes_or_hangs_is_named_and_all_the_rest_runs(rehearse, tmp_path, monkeypatch):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_unreadable.py").write_text("import no_such_module")
    monkeypatch.setattr("bench.shards.ROOT", tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(stages.ROOT))
    monkeypatch.setattr(gpu, "_PATIENCE", 1)
    tests = Stage("tests", lambda visit: stages.run_tests(visit, "Some", ["."], 1), 1)
    status, record = rehearse(tests, Stage("next", lambda visit: None, 1))
    assert (status, statuses(record)) == (1, {"tests": "failed in part", "next": "passed"})
    assert record["tests"]["Some"] == {"passed": 2, "skipped": 1, "failed": 4, "not run": 0}
    failures = {name.rpartition("test_")[2]: why for name, why in record["failures"].items()}
    assert failures["fails"] == "assert (1 + 1) == 3" and "no_such_module" in failures["unreadable.py"]
    assert "crashed or hung" in failures["crashes"] and "crashed or hung" in failures["hangs"]
    assert "test_some.py::test_hangs" in (tmp_path / "out/report.md").read_text()


@dataclass
class Faulty(measure.Runner):
    """Nothing compiles. `compiled` is slow to get ready, `algebra` wrong, and `fused+compile` crashes."""

    def build(self):
        contender, self.contender = self.contender, "reference" if self.contender == "reference" else "fused"
        super().build()
        if contender == "algebra":
            results = self.work.results
            self.work = measure.Work(self.work.run, lambda: {k: 1.1 * x for k, x in results().items()})
        if contender == "fused+compile":
            self.sample_ms = os.abort
        while contender == "compiled" and '"cases"' not in Path(os.environ["RECORD"]).read_text():
            time.sleep(0.1)


def test_each_contender_that_agrees_and_survives_is_timed_and_none_waits_for_a_slow_one(
    rehearse, tmp_path, monkeypatch
):
    monkeypatch.setenv("RECORD", str(tmp_path / "out/gpu.json"))
    monkeypatch.setattr(measure, "Runner", Faulty)
    monkeypatch.setattr(stages, "_HEADLINE_SECONDS", 0)
    monkeypatch.setattr(stages, "HEADLINE", {"training_step": stages.CASES["training_step"].contenders})
    status, record = rehearse(gpu.PARTS["first"][0])
    assert status == 1 and list(record["cases"]["training_step"]["paths"]) == [
        "reference",
        "compiled",
        "fused",
    ]
    assert "disagrees with the reference" in record["failures"].pop("Training step, algebra")
    assert record["failures"] == {"Training step, fused+compile": "its process died, with exit status -6"}


def test_a_job_that_hangs_is_stopped_and_a_stage_that_overruns_keeps_what_it_has(rehearse, monkeypatch):
    """The workers import nothing heavy here, so a short patience is safe."""
    sleep = partial(time.sleep, 600)
    jobs = {"before": partial(list, "a"), "hangs": sleep, "after": partial(list, "b")}
    monkeypatch.setattr(sections, "SECTIONS", {"some": lambda _: jobs, "slow": lambda _: {"": sleep}})
    monkeypatch.setattr(sections, "_do", sections.operator.call)
    monkeypatch.setattr(gpu, "_PATIENCE", 3)
    parts = [Stage(name, partial(stages.section, name), x) for name, x in (("slow", 1e-4), ("some", 1))]
    status, record = rehearse(*parts)
    assert (status, statuses(record)) == (1, {"slow": "out of time", "some": "failed in part"})
    assert record["some"] == ["a", "b"] and record["failures"] == {"some, hangs": "it hung, and was stopped"}
    assert not torch.multiprocessing.active_children()


BARE = """
import sys
for name in "PIL cv2 hypothesis jsonargparse matplotlib nvtx rich safetensors tensorboard xdist yaml".split():
    sys.modules[name] = None
import pytest, bench.gpu
sys.exit(pytest.main(["--collect-only", "-q", "-p", "no:cacheprovider", *bench.stages.bare_tests()]))
"""


def test_it_and_its_kernel_tests_need_only_torch_triton_numpy_and_pytest():
    output = run_python("-c", BARE, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="").stdout
    assert all(
        f"test_{name}.py::test_matches_reference" in output
        for name in ("values", "map_values", "two_streams")
    )


def test_a_stage_names_the_packages_that_it_lacks(rehearse, monkeypatch):
    installed = stages._installed() - {"jsonargparse"}
    monkeypatch.setattr(stages, "_installed", lambda: installed)
    monkeypatch.setattr(stages, "_install_wheels", lambda _: None)
    status, record = rehearse(Stage("nothing", lambda _: None, 1), gpu.PARTS["first"][2])
    assert status == 0 and statuses(record)["commands"].startswith("left out: it needs jsonargparse")


def test_the_paper_s_size_is_the_preset_s():
    assert load_config("oumvlp") == PAPER


def test_earlier_results_are_not_overwritten(tmp_path):
    (tmp_path / "gpu.json").write_text("mine")
    with pytest.raises(SystemExit):
        gpu.main(["--rehearse", "--out", str(tmp_path)])
    assert (tmp_path / "gpu.json").read_text() == "mine"


def test_calls_on_one_card_are_published_together_and_no_others():
    card = {"preset": "oumvlp", "machine": {"device": "H100"}}
    first = card | {"ceilings": {"copy": 1}, "cases": {"a": 1, "b": 1}, "kernels": [1]}
    second = card | {"ceilings": {"copy": 2}, "cases": {"b": 2}, "sweep": [2]}
    assert merge([first, second]) == first | {"cases": {"a": 1, "b": 2}, "sweep": [2]}
    for other in ({"preset": "tiny"}, {"machine": {"device": "T4"}}):
        with pytest.raises(SystemExit):
            merge([first, second | other])
