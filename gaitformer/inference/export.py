"""Exports a model as one ONNX file of standard operators, for any batch size and clip length."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor

from gait_kernels import without_triton
from gaitformer.data.sampling import model_input
from gaitformer.data.walkers import synthetic_walk
from gaitformer.errors import GaitFormerError
from gaitformer.fusion.agreement import check_close
from gaitformer.fusion.transform import fold, plain_copy
from gaitformer.models.model import GaitModel
from gaitformer.outputs import MODEL, check_outputs, write_output

# By default onnxruntime reports to its maker, from the moment that anything imports it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

FORMAT_VERSION = "1"
OPSET = 18
TOLERANCE = 1e-4  # of each embedding, relative to its norm
CHECKED_SHAPES = ((1, 1), (3, 2), (1, 30), (2, 47))
INPUTS = ("frames", "frame_numbers")


def export_onnx(model: GaitModel, path: Path, metadata: dict[str, str]) -> float:
    """Write the file only if onnxruntime agrees with plain PyTorch. Return the largest relative error."""
    check_outputs({MODEL: path})
    reference = plain_copy(model).cpu()
    graph = _trace(fold(reference))
    onnx.helper.set_model_props(graph, metadata | {"format_version": FORMAT_VERSION})
    content = graph.SerializeToString()
    error = check(content, reference)
    write_output(path, MODEL, content)
    return error


def _trace(model: GaitModel) -> Any:
    sizes, named = dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC), {0: "batch", 1: "length"}
    with torch.no_grad(), without_triton(), _quiet():
        model(*_clips(1, 3))  # what this derives from the weights becomes the file's constants
        try:
            program = torch.export.export(model, _clips(3, 40), dynamic_shapes=(sizes, sizes))
        except (RuntimeError, ValueError) as error:
            raise GaitFormerError(
                f"this model cannot be traced for every batch size and length: {str(error).splitlines()[0]}. "
                "In your own parts, take sizes from x.shape and not from len(x), and do not branch on values"
            ) from error
        options: Any = {"input_names": INPUTS, "output_names": ["embeddings"], "opset_version": OPSET}
        exported = torch.onnx.export(program, dynamic_shapes=(named, named), verbose=False, **options)
    assert exported is not None
    graph = exported.model_proto
    body = graph.graph
    for item in (body, *body.node, *body.input, *body.output, *body.value_info):
        del item.metadata_props[:]  # stack traces, with the exporting machine's paths
        item.ClearField("doc_string")
    return graph


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the exporter's warnings about its own internals. `check` tells whether the export is right."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _clips(clips: int, steps: int) -> tuple[Tensor, Tensor]:
    """Frames and frame numbers of synthetic walkers. Clip n has every (n + 1)th frame of its walk."""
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
        what = f"in onnxruntime, the embedding of a {shape[1]}-frame clip"
        for own, truth in zip(torch.from_numpy(got).flatten(1), expected, strict=True):
            largest = max(largest, check_close(what, own, truth, TOLERANCE, "No file was written"))
    return largest
