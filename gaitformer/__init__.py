"""Gait recognition from silhouettes: GaitFormer (Wu et al., arXiv 2307.13259) with fused Triton kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gaitformer.data.description import Dataset
    from gaitformer.data.prepare import prepare
    from gaitformer.data.reading import read_sequence
    from gaitformer.evaluation.complexity import complexity
    from gaitformer.evaluation.cross_view import CrossView
    from gaitformer.evaluation.protocols import Retrieval
    from gaitformer.evaluation.scoring import score
    from gaitformer.inference.evaluate import evaluate
    from gaitformer.inference.recognizer import load
    from gaitformer.models.build import build_model
    from gaitformer.models.embedder import Embedder
    from gaitformer.models.tpa import TPA
    from gaitformer.plots.plot import plot
    from gaitformer.registry import register
    from gaitformer.training.ablation import ablate
    from gaitformer.training.demo import demo

__all__ = [
    "TPA",
    "CrossView",
    "Dataset",
    "Embedder",
    "Retrieval",
    "ablate",
    "build_model",
    "complexity",
    "demo",
    "evaluate",
    "load",
    "plot",
    "prepare",
    "read_sequence",
    "register",
    "score",
]

# Imported on first use, so that the command line starts without torch.
_MODULES = {
    "CrossView": "gaitformer.evaluation.cross_view",
    "Dataset": "gaitformer.data.description",
    "Retrieval": "gaitformer.evaluation.protocols",
    "ablate": "gaitformer.training.ablation",
    "complexity": "gaitformer.evaluation.complexity",
    "demo": "gaitformer.training.demo",
    "evaluate": "gaitformer.inference.evaluate",
    "plot": "gaitformer.plots.plot",
    "prepare": "gaitformer.data.prepare",
    "score": "gaitformer.evaluation.scoring",
    "register": "gaitformer.registry",
    "TPA": "gaitformer.models.tpa",
    "Embedder": "gaitformer.models.embedder",
    "build_model": "gaitformer.models.build",
    "load": "gaitformer.inference.recognizer",
    "read_sequence": "gaitformer.data.reading",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'gaitformer' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
