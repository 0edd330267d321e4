"""A model as one ONNX file: the fused path's algebra in standard operators, for any batch size and length."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from gait_kernels import without_triton
from gaitformer.data.sampling import model_input
from gaitformer.data.walkers import synthetic_walk
from gaitformer.errors import GaitFormerError
from gaitformer.models.base import GaitModel
from gaitformer.models.build import new_model
from gaitformer.outputs import MODEL, check_outputs, write_output

# By default onnxruntime reports to its maker, from the moment that anything imports it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

FORMAT_VERSION = "1"
OPSET = 18
TOLERANCE = 1e-4  # of each embedding, relative to its norm
CHECKED_SHAPES = ((1, 1), (3, 2), (1, 30), (2, 47))
INPUTS = ("frames", "frame_numbers")


def export_onnx(model: GaitModel, path: Path, metadata: dict[str, str]) -> float:
    """Nothing is written unless onnxruntime agrees with the reference path. Gives the largest error."""
    check_outputs({MODEL: path})
    reference, fused = (new_model(model.config, fused).eval() for fused in (False, True))
    for copy in (reference, fused):
        copy.load_state_dict(model.state_dict())
    graph = _trace(fused)
    onnx.helper.set_model_props(graph, metadata | {"format_version": FORMAT_VERSION})
    content = graph.SerializeToString()
    error = check(content, reference)
    write_output(path, MODEL, content)
    return error


class _Embedding(nn.Module):
    """What is derived from the weights becomes the file's constants, and what is never read is left out."""

    def __init__(self, model: GaitModel) -> None:
        super().__init__()
        self.model, weights = model, model.inference_weights()
        layers = weights.layers and [layer._replace(winograd=None) for layer in weights.layers]
        self.derived = weights._replace(layers=layers)

    def forward(self, frames: Tensor, frame_numbers: Tensor) -> Tensor:
        return self.model(frames, frame_numbers, weights=self.derived)


def _trace(model: GaitModel) -> Any:
    sizes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    with torch.no_grad(), without_triton(), _quiet():
        program = torch.export.export(_Embedding(model), _clips(3, 40), dynamic_shapes=(sizes, sizes))
        named = {0: "batch", 1: "length"}
        exported = torch.onnx.export(
            program, input_names=INPUTS, output_names=["embeddings"], opset_version=OPSET,
            dynamic_shapes=(named, named), verbose=False,
        )  # fmt: skip
    assert exported is not None
    graph = exported.model_proto
    body = graph.graph
    for item in (body, *body.node, *body.input, *body.output, *body.value_info):
        del item.metadata_props[:]  # stack traces, with the exporting machine's paths
        item.ClearField("doc_string")
    return graph


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals. Whether it succeeded is for the check to say."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _clips(clips: int, steps: int) -> tuple[Tensor, Tensor]:
    """Synthetic walkers. Clip n has every (n + 1)th frame."""
    walks = [synthetic_walk(steps * (n + 1), seed=n).frames[:: n + 1] for n in range(clips)]
    numbers = torch.outer(torch.arange(1, clips + 1), torch.arange(steps))
    return model_input(torch.stack(list(map(torch.tensor, walks)))), numbers


def open_session(content: bytes) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])


@torch.no_grad()
def check(content: bytes, reference: GaitModel) -> float:
    onnx.checker.check_model(content)
    session, largest = open_session(content), 0.0
    for shape in CHECKED_SHAPES:
        clips = _clips(*shape)
        expected = reference(*clips).flatten(1)
        (got,) = session.run(None, {name: x.numpy() for name, x in zip(INPUTS, clips, strict=True)})
        error = (
            ((torch.from_numpy(got).flatten(1) - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
        )
        if not error <= TOLERANCE:
            raise GaitFormerError(
                f"in onnxruntime, {shape[0]} x {shape[1]} frames are off by {error:.2g} from PyTorch, "
                f"over the {TOLERANCE:g} allowed. No file was written"
            )
        largest = max(largest, error)
    return largest
