"""Gait recognition from silhouettes: GaitFormer (Wu et al., arXiv 2307.13259) with fused Triton kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gaitformer.data.description import Dataset as Dataset
    from gaitformer.data.preparation import prepare as prepare
    from gaitformer.evaluation.cross_view import CrossView as CrossView
    from gaitformer.evaluation.protocols import Retrieval as Retrieval
    from gaitformer.evaluation.scoring import score as score
    from gaitformer.fusion.report import explain as explain
    from gaitformer.fusion.steps import Residual as Residual
    from gaitformer.fusion.transform import TPA as TPA
    from gaitformer.fusion.transform import fold as fold
    from gaitformer.fusion.transform import fuse as fuse
    from gaitformer.inference.embedder import Embedder as Embedder
    from gaitformer.inference.evaluate import evaluate as evaluate
    from gaitformer.inference.gallery import enroll as enroll
    from gaitformer.inference.recognizer import load as load
    from gaitformer.masks.reading import read_sequence as read_sequence
    from gaitformer.models.heads import Head as Head
    from gaitformer.models.layers import Steps as Steps
    from gaitformer.opengait.api import import_opengait as import_opengait
    from gaitformer.registry import register as register
    from gaitformer.reports.comparison import compare as compare
    from gaitformer.reports.complexity import complexity as complexity
    from gaitformer.reports.inspection.page import inspect as inspect
    from gaitformer.reports.plots.plot import plot as plot
    from gaitformer.runs.run import build_model as build_model
    from gaitformer.training.ablation import ablate as ablate
    from gaitformer.training.api import train as train
    from gaitformer.training.demo import demo as demo
    from gaitformer.training.samplers import BatchSampler as BatchSampler
    from gaitformer.video.segment import segment as segment

__version__ = "0.4.0"

# Imported on first use, so that the command line starts without torch.
_MODULES = {
    "Dataset": "data.description",
    "read_sequence": "masks.reading",
    "BatchSampler": "training.samplers",
    "compare": "reports.comparison",
    "complexity": "reports.complexity",
    "CrossView": "evaluation.cross_view",
    "Retrieval": "evaluation.protocols",
    "score": "evaluation.scoring",
    "Embedder": "inference.embedder",
    "explain": "fusion.report",
    "Residual": "fusion.steps",
    "TPA": "fusion.transform",
    "fold": "fusion.transform",
    "fuse": "fusion.transform",
    "evaluate": "inference.evaluate",
    "enroll": "inference.gallery",
    "load": "inference.recognizer",
    "inspect": "reports.inspection.page",
    "Head": "models.heads",
    "Steps": "models.layers",
    "import_opengait": "opengait.api",
    "plot": "reports.plots.plot",
    "prepare": "data.preparation",
    "register": "registry",
    "build_model": "runs.run",
    "ablate": "training.ablation",
    "train": "training.api",
    "demo": "training.demo",
    "segment": "video.segment",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'gaitformer' has no attribute {name!r}")
    return getattr(import_module(f"gaitformer.{_MODULES[name]}"), name)
