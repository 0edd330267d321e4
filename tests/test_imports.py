"""The direction of imports, and what the models may know."""

import ast
from graphlib import TopologicalSorter

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from gait_kernels.backend import force_backend
from gaitformer import build_model, registry
from tests.processes import ROOT, run_python

# A package may import those in the rows below its own. A subpackage that is listed has its own place.
LAYERS = [
    {"__main__"},
    {"cli"},
    {"training", "reports", "opengait", "data.datasets"},
    {"inference"},
    {"evaluation"},
    {"runs"},
    {"fusion", "data"},
    {"models", "simulation"},
    {"video"},
    {"masks"},
    {"config"},
    {"runtime", "opengait.configs"},
    {"registry"},
    {"errors"},
]
RANKS = {f"gaitformer.{name}": rank for rank, names in enumerate(LAYERS) for name in names}
RANKS["gait_kernels"] = len(LAYERS)


def modules():
    for root in (ROOT, ROOT / "kernels"):
        for path in root.glob("gait[f_]*/**/*.py"):
            yield ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"), path


def imports():
    """Also those inside functions. The two packages' lists of public names are left out."""
    paths, graph = dict(modules()), {}
    for name, path in paths.items():
        found = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                full = [f"{node.module}.{alias.name}" for alias in node.names]
                found |= {x if x in paths else node.module for x in full}
        graph[name] = {x for x in found if x in paths and "." in x} if "." in name else set()
    return graph


def test_imports_run_one_way():
    def package(module):
        return max((x for x in RANKS if f"{module}.".startswith(f"{x}.")), key=len)

    graph = imports()
    pairs = [(name, other) for name, others in graph.items() for other in others]
    assert len(pairs) > 500
    assert [
        x for x in pairs if package(x[0]) != package(x[1]) and RANKS[package(x[1])] <= RANKS[package(x[0])]
    ] == []
    TopologicalSorter(graph).prepare()  # it raises for a circle


@pytest.mark.parametrize("architecture", registry.names("architecture"))
def test_a_plain_model_runs_no_fused_operation(architecture):
    def fused_launches(model):
        with FakeTensorMode(allow_non_fake_inputs=True), force_backend(True), _Operators() as seen:
            model(torch.empty(2, 6, 64, 44))
        return [name for name in seen.names if name.startswith("gait_kernels")]

    config = "casiab" if architecture == "gaitformer" else f"{architecture}-casiab"
    assert fused_launches(build_model(config)) == []
    if architecture in ("gaitformer", "gaitbase"):
        assert fused_launches(build_model(config, fused=True))


class _Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **kwargs or {})


def test_no_architecture_s_name_is_tested_outside_its_own_file():
    homes = {x: registry.lookup("architecture", x).__module__ for x in registry.names("architecture")}
    compared = [
        f"{name}: {node.value}"
        for name, path in modules()
        for test in ast.walk(ast.parse(path.read_text()))
        if isinstance(test, ast.Compare | ast.MatchValue)
        for node in ast.walk(test)
        if isinstance(node, ast.Constant) and homes.get(node.value, name) != name
    ]
    assert compared == []


def test_importing_the_library_changes_nothing_in_the_process():
    script = """
import gc, importlib, os, pkgutil, warnings, PIL.Image, torch._dynamo, gaitformer
def state():
    ours = [x for x in warnings.filters if x[2] is PIL.Image.DecompressionBombWarning]
    return os.getenv("ORT_DISABLE_TELEMETRY"), ours, torch._dynamo.config.optimize_ddp, gc.get_freeze_count()
del os.environ["ORT_DISABLE_TELEMETRY"]
before = state()
for module in pkgutil.walk_packages(gaitformer.__path__, "gaitformer."):
    if module.name != "gaitformer.__main__":
        importlib.import_module(module.name)
assert state() == before and "onnxruntime" not in os.sys.modules
"""
    run_python("-c", script)
