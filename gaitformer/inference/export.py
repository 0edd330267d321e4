"""Exports a model as one ONNX file of standard operators, for any batch size and clip length."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import onnx
import torch
from torch import Tensor

from gait_kernels import without_triton
from gaitformer.data.sampling import model_input
from gaitformer.errors import GaitFormerError
from gaitformer.fusion.agreement import MAX_ERRORS, check_close
from gaitformer.fusion.transform import fold, plain_copy
from gaitformer.inference.int8 import error_limit, sample_clips
from gaitformer.models.model import GaitModel
from gaitformer.runtime.devices import DTYPES, environment
from gaitformer.runtime.outputs import MODEL, check_outputs, write_output
from gaitformer.simulation.walkers import synthetic_walk

FORMAT_VERSION = "1"
OPSET = 18
TOLERANCE = 1e-4  # in fp32: of each embedding, relative to its norm
CHECKED_SHAPES = ((1, 1), (3, 2), (1, 30), (2, 47))
INPUTS = ("frames", "frame_numbers")


@environment("ORT_DISABLE_TELEMETRY", "1")  # without it, onnxruntime reports to its maker once it is imported
def export_onnx(model: GaitModel, path: Path, metadata: dict[str, str], precision: str = "fp32") -> float:
    """Write the file only if onnxruntime agrees with plain PyTorch. Return the largest relative error."""
    check_outputs({MODEL: path})
    reference = plain_copy(model).cpu()
    graph = _trace(fold(reference))
    tolerance = TOLERANCE if precision == "fp32" else MAX_ERRORS[precision]
    if precision == "int8":
        graph, tolerance = quantize(graph), error_limit(reference(*sample_clips()))
    elif precision != "fp32":
        _store_in_16_bits(graph.graph, precision)
    onnx.helper.set_model_props(graph, metadata | {"format_version": FORMAT_VERSION, "precision": precision})
    content = graph.SerializeToString()
    error = check(content, reference, tolerance)
    write_output(path, MODEL, content)
    return error


def quantize(graph: Any) -> Any:
    """Quantise the convolutions to int8, with the activations and pools between them.

    The weights get 7 bits, since 8 can overflow on a processor without VNNI, and the file may run anywhere.
    """
    from onnxruntime.quantization import QuantType, quantize_static

    batches = iter([{name: x.numpy() for name, x in zip(INPUTS, sample_clips(), strict=True)}])
    with TemporaryDirectory() as folder, quiet():
        onnx.save(graph, source := Path(folder, "fp32.onnx"))
        quantize_static(
            source,
            path := Path(folder, "int8.onnx"),
            SimpleNamespace(get_next=lambda: next(batches, None)),
            op_types_to_quantize=["Conv", "LeakyRelu", "Relu", "MaxPool"],
            activation_type=QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,
        )
        return onnx.load(path)


def _store_in_16_bits(body: Any, precision: str) -> None:
    """Round the weights, and widen them in the graph: onnxruntime has no 16-bit convolution for x86."""
    kinds = onnx.TensorProto
    for tensor in body.initializer:
        if tensor.data_type == kinds.FLOAT and len(tensor.dims) > 1:
            rounded = torch.tensor(onnx.numpy_helper.to_array(tensor)).to(DTYPES[precision])
            name, content = f"{tensor.name} in {precision}", rounded.view(torch.int16).numpy().tobytes()
            body.node.insert(0, onnx.helper.make_node("Cast", [name], [tensor.name], to=kinds.FLOAT))
            kind = kinds.BFLOAT16 if precision == "bf16" else kinds.FLOAT16
            tensor.CopyFrom(onnx.helper.make_tensor(name, kind, rounded.shape, content, raw=True))


def _trace(model: GaitModel) -> Any:
    sizes, named = dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC), {0: "batch", 1: "length"}
    with torch.no_grad(), without_triton(), quiet():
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
def quiet() -> Iterator[None]:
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
def check(content: bytes, reference: GaitModel, tolerance: float) -> float:
    onnx.checker.check_model(content)
    session, largest = open_session(content), 0.0
    for shape in CHECKED_SHAPES:
        clips = _clips(*shape)
        expected = reference(*clips).flatten(1)
        (got,) = session.run(None, {name: x.numpy() for name, x in zip(INPUTS, clips, strict=True)})
        what = f"in onnxruntime, the embedding of a {shape[1]}-frame clip"
        for own, truth in zip(torch.from_numpy(got).flatten(1), expected, strict=True):
            largest = max(largest, check_close(what, own, truth, tolerance, "No file was written"))
    return largest
