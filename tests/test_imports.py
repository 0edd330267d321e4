"""The direction of imports, and what the models may know."""

import ast
import re
from graphlib import TopologicalSorter

from gaitformer import registry
from tests.processes import ROOT

# A package may import those in the rows below its own, and modules that are in no package.
LAYERS = [
    {"cli"},
    {"training", "plots", "datasets", "opengait", "inspection"},
    {"inference", "preparation"},
    {"evaluation", "video"},
    {"runs"},
    {"fusion"},
    {"models", "data"},
    {"config"},
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names}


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
    def rank(module):
        return (
            len(LAYERS) + 1
            if module.startswith("gait_kernels")
            else RANKS.get(module.split(".")[1], len(LAYERS))
        )

    graph = imports()
    assert {
        name.split(".")[1] for name in graph if name.count(".") > 1 and "kernels" not in name
    } <= RANKS.keys()
    wrong = [
        f"{name} imports {other}"
        for name, others in graph.items()
        for other in others
        if name != "gaitformer.__main__" and name.split(".")[1] != other.split(".")[1]
        if rank(other) < rank(name) or rank(other) == rank(name) < len(LAYERS)
    ]
    assert wrong == []
    TopologicalSorter(graph).prepare()  # it raises for a circle


def test_no_model_mentions_fusion():
    texts = {path.name: path.read_text() for path in (ROOT / "gaitformer/models").rglob("*.py")}
    assert (
        len(texts) > 10
        and [name for name, x in texts.items() if re.search(r"(?i)\bfus[ei]|_fus[ei]", x)] == []
    )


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
