"""Several real processes on loopback, against one."""

import json
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from gaitformer.config.files import dump_config
from gaitformer.errors import InputError
from gaitformer.runs.run import load_run
from gaitformer.runtime import distributed
from tests.helpers import gaitformer, relative_error, tiny_config
from tests.processes import run_python

TRITON = {"TRITON_INTERPRET": "1"} if find_spec("triton") else {}
SIZES = (1, 2, 3)


def torchrun(size, *arguments, **environment):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", size, "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return run_python(*(launcher if size > 1 else []), *arguments, OMP_NUM_THREADS="1", **environment)


@pytest.fixture(scope="module")
def run(tmp_path_factory, walkers):
    """Trained by the documented command."""
    folder = tmp_path_factory.mktemp("torchrun")
    (folder / "tiny.yaml").write_text(dump_config(tiny_config()))
    options = [
        "--config",
        folder / "tiny.yaml",
        "--data",
        walkers,
        "--out",
        folder / "run",
        "--device",
        "cpu",
    ]
    result = torchrun(2, "-m", "gaitformer", "train", *options)
    output = result.stdout
    assert "Warning:" not in result.stderr
    assert "2 processes, over gloo" in output and output.count("step 4/4") == 1
    return folder / "run"


@pytest.fixture(scope="module")
def outs(tmp_path_factory, walkers, run):
    outs = {size: tmp_path_factory.mktemp(f"of-{size}") for size in SIZES}
    for size, out in outs.items():
        torchrun(size, "-m", "tests.training.worker", walkers, out, run, **(TRITON if size < 3 else {}))
    return outs


@pytest.mark.parametrize(
    ("name", "size", "tolerance"),
    [(name, size, 1e-10) for name in ("reference", "fused", "chunks", "recipe", "gaitgl") for size in (2, 3)]
    + [("triton", 2, 1e-4)] * bool(TRITON),
)
def test_every_process_gets_one_process_s_loss_gradients_and_statistics(outs, name, size, tolerance):
    expected = load_file(outs[1] / "step-0")
    for rank in range(size):
        got = load_file(outs[size] / f"step-{rank}")
        for key in ("loss", "gradient", "statistics"):
            assert relative_error(got[f"{name} {key}"], expected[f"{name} {key}"]) < tolerance, (rank, key)


@pytest.mark.parametrize("size", [2, 3])
def test_sharded_evaluation_has_each_sequence_once_and_the_same_table(outs, size):
    got, expected = (json.loads((outs[n] / "eval.json").read_text()) for n in (size, 1))
    assert got == expected and got["sequences"] == 25  # 7 batches, the last one short
    np.testing.assert_equal(*(dict(np.load(outs[n] / "eval.npz")) for n in (size, 1)))


@pytest.mark.parametrize("size", SIZES)
def test_all_stop_together_resume_exactly_and_hear_the_first_one_s_error(outs, size):
    for rank in range(size):
        stopped, refused = (outs[size] / f"messages-{rank}").read_text().splitlines()
        assert "SIGTERM: saved step 3 of 5" in stopped and "already holds a run" in refused
    for name in ("model.safetensors", "checkpoint.safetensors"):
        torch.testing.assert_close(
            *(load_file(outs[size] / x / name) for x in ("stopped", "unbroken")), rtol=0, atol=0
        )


def test_one_process_resumes_what_two_began(run, walkers, outs):
    assert gaitformer("train", "--data", walkers, "--out", run, "--resume", "--steps", 5, "--fused") == 0
    assert load_run(run).step == 5


@pytest.mark.parametrize(("name", "local"), [("auto", "2"), ("cuda:0", "0")])
def test_each_process_needs_a_gpu_of_its_own(monkeypatch, name, local):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("LOCAL_RANK", local)
    with pytest.raises(InputError, match="GPU of its local rank"), distributed.join(name):
        pass
