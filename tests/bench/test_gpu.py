"""How bench/gpu.py survives what goes wrong. `python bench/gpu.py --rehearse` runs its real stages."""

import multiprocessing
import operator
import os
import sys
import time
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from bench import gpu, measure, workers
from bench.cases import CONTENDERS, PAPER, TINY, Case, Work, residual_config
from bench.report import read_record
from gaitformer.config.files import load_config
from tests.processes import ROOT, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the GPU command runs on Linux")


@pytest.fixture
def rehearse(tmp_path, monkeypatch):
    def run(**stages):
        """Return the exit status, each stage's status, the failures, and the record."""
        monkeypatch.setattr(
            gpu, "measure_ceilings", lambda _: {"gmac_per_second": 1, "copy_gb_per_second": 1}
        )
        monkeypatch.setattr(gpu, "_install_wheels", lambda _: None)
        monkeypatch.setattr(gpu, "OPENING", {})
        monkeypatch.setitem(gpu.PARTS, "first", stages)
        status = gpu.main(["--rehearse", "--out", str(tmp_path / "out")])
        assert len(list((tmp_path / "out").iterdir())) <= 8 and not multiprocessing.active_children()
        record = read_record(tmp_path / "out/gpu.json")
        failures = {row["Failed"]: row["Why"] for row in record["failures"]}
        return status, [row["Status"] for row in record["stages"]], failures, record

    return run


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
    monkeypatch.setattr(workers, "ROOT", tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(gpu, "_PATIENCE", 1)
    tests = partial(gpu.run_tests, "Some", ["."], processes=1)
    status, stages, failures, record = rehearse(tests=(tests, 1), next=(lambda visit: None, 1))
    assert (status, stages) == (1, ["failed in part", "passed"])
    assert record["tests"] == [{"Tests": "Some", "Passed": 2, "Skipped": 1, "Failed": 4, "Not run": 0}]
    failures = {name.rpartition("test_")[2]: why for name, why in failures.items()}
    assert failures["fails"] == "assert (1 + 1) == 3" and "no_such_module" in failures["unreadable.py"]
    assert "crashed or hung" in failures["crashes"] and "crashed or hung" in failures["hangs"]
    assert "test_some.py::test_hangs" in (tmp_path / "out/report.md").read_text()


def faulty(setup, contender):
    """`compiled` is ready only once others have been timed, `algebra` is wrong, `fused+compile` crashes."""
    while contender == CONTENDERS["compiled"] and '"cases"' not in Path(os.environ["RECORD"]).read_text():
        time.sleep(0.1)
    result = torch.ones(3) * (1.1 if contender == CONTENDERS["algebra"] else 1)
    run = os.abort if contender == CONTENDERS["fused+compile"] else result.clone
    return Work(run, lambda: {"the result": result})


def test_each_contender_that_agrees_and_survives_is_timed_and_none_waits_for_a_slow_one(
    rehearse, tmp_path, monkeypatch
):
    monkeypatch.setenv("RECORD", str(tmp_path / "out/gpu.json"))
    monkeypatch.setattr(gpu, "_HEADLINE_SECONDS", 0)
    contenders = ("reference", "compiled", "algebra", "fused", "fused+compile")
    monkeypatch.setattr(gpu, "HEADLINE", [Case("Faulty", faulty, contenders)])
    status, _, failures, record = rehearse(headline=(gpu.headline, 1))
    assert (status, [row["Path"] for row in record["cases"]]) == (1, ["reference", "compiled", "fused"])
    assert "disagrees with the reference" in failures.pop("Faulty, algebra")
    assert failures == {"Faulty, fused+compile": "its process died, with exit status -6"}


def test_a_job_that_hangs_is_stopped_and_a_stage_that_overruns_loses_no_other(rehearse, monkeypatch):
    """The workers import nothing heavy here, so a short patience is safe."""
    sleep = partial(time.sleep, 600)
    jobs = {"before": partial(list, [{"Job": "a"}]), "hangs": sleep, "after": partial(list, [{"Job": "b"}])}
    monkeypatch.setattr(measure, "_each", partial(map, operator.call))
    monkeypatch.setattr(gpu, "_PATIENCE", 3)
    slow, some = partial(measure.run_jobs, "slow", {"hangs": sleep}), partial(measure.run_jobs, "some", jobs)
    status, stages, failures, record = rehearse(slow=(slow, 1e-4), some=(some, 1))
    assert (status, stages) == (1, ["out of time", "failed in part"])
    assert record["some"] == [{"Job": "a"}, {"Job": "b"}]
    assert failures == {"some, hangs": "it hung, and was stopped"}


def wrong_with_wgmma(setup, contender):
    result = torch.ones(3) * (2 if contender.fused and not os.environ.get("DISABLE_MMA_V3") else 1)
    return Work(result.clone, lambda: {"the result": result})


@pytest.mark.parametrize(("capability", "switch"), [(90, "1"), (80, None)])
def test_a_stem_that_is_wrong_on_hopper_is_tried_without_wgmma(rehearse, monkeypatch, capability, switch):
    monkeypatch.delenv("DISABLE_MMA_V3", raising=False)
    monkeypatch.setattr(gpu, "STEM_CASES", [Case("Stem", wrong_with_wgmma)])
    monkeypatch.setattr(gpu, "compute_capability", lambda _: capability)
    seen = []
    later = (lambda visit: seen.append(visit.environment.get("DISABLE_MMA_V3")), 1)
    status, _, failures, record = rehearse(agreement=(gpu.agreement, 1), later=later)
    assert (status, seen) == (1, [switch]) and "disagrees with the reference" in failures["the stem"]
    assert ("DISABLE_MMA_V3=1" in record.machine["fused_path"]) == bool(switch)


BARE = """
import sys
for name in "PIL cv2 hypothesis jsonargparse matplotlib nvtx rich safetensors tensorboard xdist yaml".split():
    sys.modules[name] = None
import pytest, torch, bench.gpu, bench.cases as cases
for case in cases.CASES.values():
    if "preset" not in case.changes:
        case.build(cases.make_setup(cases.TINY, torch.device("cpu"), "fp32"), "fused").run()
sys.exit(pytest.main(["--collect-only", "-q", "-p", "no:cacheprovider", *bench.gpu.bare_tests()]))
"""


def test_the_cases_and_the_kernel_tests_need_only_torch_triton_numpy_and_pytest():
    output = run_python("-c", BARE, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="").stdout
    for name in ("values", "map_values", "two_streams"):
        assert f"test_{name}.py::test_matches_reference" in output


def test_a_stage_names_the_packages_that_it_lacks(rehearse, monkeypatch):
    installed = gpu._installed() - {"jsonargparse"}
    monkeypatch.setattr(gpu, "_installed", lambda: installed)
    status, stages, _, _ = rehearse(nothing=(lambda _: None, 1), commands=gpu.PARTS["first"]["commands"])
    assert status == 0 and stages[1].startswith("left out: it needs jsonargparse")


def test_the_paper_s_size_is_the_preset_s():
    assert replace(load_config("oumvlp"), split=PAPER.config.split) == PAPER.config


@pytest.mark.parametrize("name", ["gaitbase", "deepgaitv2"])
def test_the_residual_cases_are_the_presets(name):
    own, preset = residual_config(name, PAPER), load_config(f"{name}-casiab")
    assert (own.model, own.loss, own.optimizer) == (preset.model, preset.loss, preset.optimizer)


def test_a_worker_s_copy_of_the_toy_size_gives_the_toy_model():
    assert residual_config("gaitbase", deepcopy(TINY)) == residual_config("gaitbase", TINY)


def test_earlier_results_are_not_overwritten(tmp_path):
    (tmp_path / "gpu.json").write_text("mine")
    with pytest.raises(SystemExit):
        gpu.main(["--rehearse", "--out", str(tmp_path)])
    assert (tmp_path / "gpu.json").read_text() == "mine"
