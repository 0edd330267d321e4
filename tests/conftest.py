"""Tests run the PyTorch path on the CPU, unless they ask for `triton_device`."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

GPU = torch.cuda.is_available()
TRITON = find_spec("triton") is not None
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if find_spec("hypothesis"):  # bench/gpu.py runs the kernel tests without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
    settings.load_profile("seeded")

if TRITON and not GPU:
    # Triton reads this when it, or a kernel, is first imported.
    os.environ["TRITON_INTERPRET"] = "1"
    for path in (Path(__file__).parent.parent / "kernels/gait_kernels").rglob("kernel.py"):
        import_module(".".join(path.with_suffix("").parts[path.parts.index("gait_kernels") :]))
os.environ.pop("TRITON_INTERPRET", None)


def pytest_report_header():
    if not TRITON:
        return f"torch {torch.__version__}; no triton, so the kernel tests are skipped"
    where = torch.cuda.get_device_name() if GPU else "the interpreter"
    return f"torch {torch.__version__}, triton {import_module('triton').__version__}; kernels run on {where}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"interpreter", "graphs"} & set(item.fixturenames):
            item.add_marker("triton_kernels")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def interpreter(monkeypatch):
    """The interpreter, checking every access against its launch's tensors. None where there is a GPU."""
    if not TRITON:
        pytest.skip("triton is not installed")
    if GPU:
        return None
    from tests.kernels.interpreter import CheckedInterpreter

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    return CheckedInterpreter(monkeypatch)


@pytest.fixture
def triton_device(interpreter):
    """Where the Triton kernels run. `torch.empty` gives NaN meanwhile, so that an unwritten output shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield torch.device("cuda" if GPU else "cpu")
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def walkers(tmp_path_factory):
    """A pickle tree of synthetic subjects 001 to 007. Do not change it."""
    from gaitformer.simulation.walkers import write_walkers

    root = tmp_path_factory.mktemp("walkers")
    for subject in range(1, 8):
        write_walkers(root, subject, frames=36 + subject)
    return root


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, walkers):
    """Trained for a few steps on walkers 001 to 004. Do not change it."""
    from gaitformer.training.loop import Job, run_job
    from tests.helpers import read_subjects, tiny_config

    out = tmp_path_factory.mktemp("tiny") / "run"
    run_job(tiny_config(steps=12), read_subjects(walkers, "1-4"), Job(out, False, torch.device("cpu")))
    return out


@pytest.fixture
def casia_b():
    if "GAITFORMER_CASIA_B" not in os.environ:
        pytest.skip("set GAITFORMER_CASIA_B to a pickle tree of CASIA-B")
    return Path(os.environ["GAITFORMER_CASIA_B"])


@pytest.fixture
def own_parts(monkeypatch):
    """The parts that a test registers are forgotten after it."""
    from gaitformer import registry

    for kind in registry.KINDS:
        registry.names(kind)
    monkeypatch.setattr(registry, "_parts", {kind: dict(x) for kind, x in registry._parts.items()})
    monkeypatch.setattr(registry, "plugins", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [x for x in sys.modules if x.startswith(("my_", "gaitformer_plugin"))]:
        del sys.modules[name]
