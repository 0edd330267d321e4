"""Times embedding on a CPU against ONNX Runtime and OpenVINO, in each precision that they have there.

The peers run our fp32 export, so they have TPA's algebra too. Each makes its own int8 of that file, with its
own tool. They are told the shapes, and take the clips together or one at a time, whichever is quicker.
"""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import mkdtemp
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.cases import SMALL_PRESET, TINY, Setup
from bench.measure import Jobs, Plan, seconds
from bench.report import Row
from gait_kernels.cpu.int8 import weight_limit
from gaitformer import Embedder, fuse
from gaitformer.config.model import FRAME_HEIGHT, FRAME_WIDTH
from gaitformer.data.sampling import model_input
from gaitformer.fusion.agreement import MAX_ERRORS, check_close
from gaitformer.inference.export import INPUTS, export_onnx, quiet
from gaitformer.inference.int8 import Int8Embedder, sample_clips
from gaitformer.models.model import GaitModel
from gaitformer.runtime.devices import cpu_has_bf16
from gaitformer.simulation.walkers import synthetic_walk

# All three libraries report to their makers from the moment that they are imported, unless this stops them.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

_WALK_FRAMES = 100  # about as long as a walk of CASIA-B
_REST = 0.05  # seconds, in which one runtime's threads stop spinning before the next one's turn

Run = Callable[[Tensor, Tensor], Any]
Builder = Callable[[int, int], Run]  # for so many clips and frames


def _feed(*clips: Tensor) -> dict[str, Any]:
    return {name: x.numpy() for name, x in zip(INPUTS, clips, strict=True)}


def _samples() -> list[dict[str, Any]]:
    """What the peers calibrate on: the walkers that our own int8 uses."""
    return [_feed(frames[None], numbers[None]) for frames, numbers in zip(*sample_clips(), strict=True)]


def _onnxruntime(path: Path) -> dict[str, Builder]:
    import onnxruntime
    from onnxruntime.quantization import QuantType, quantize_static

    def build(file: Path, clips: int, frames: int) -> Run:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        options.add_free_dimension_override_by_name("batch", clips)
        options.add_free_dimension_override_by_name("length", frames)
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        return lambda *inputs: session.run(None, _feed(*inputs))[0]

    quantize_static(
        path,
        small := path.with_stem("int8"),
        SimpleNamespace(get_next=partial(next, iter(_samples()), None)),
        op_types_to_quantize=["Conv", "LeakyRelu", "Relu", "MaxPool"],
        activation_type=QuantType.QUInt8,
        per_channel=True,
        reduce_range=not torch.cpu._is_vnni_supported(),
    )
    return {"fp32": partial(build, path), "int8": partial(build, small)}


def _openvino(path: Path) -> dict[str, Builder]:
    import nncf
    import openvino

    def build(model: Any, precision: str, clips: int, frames: int) -> Run:
        model = model.clone()
        model.reshape({INPUTS[0]: [clips, frames, FRAME_HEIGHT, FRAME_WIDTH], INPUTS[1]: [clips, frames]})
        options = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": precision}
        request = core.compile_model(model, "CPU", options).create_infer_request()
        return lambda *inputs: request.infer(_feed(*inputs), share_inputs=True)[0]

    core = openvino.Core()
    model, native = core.read_model(path), core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    hints = {
        name: hint
        for name, hint in (("fp32", "f32"), ("bf16", "bf16"), ("fp16", "f16"))
        if name.upper() in native
    }
    builders: dict[str, Builder] = {name: partial(build, model, hint) for name, hint in hints.items()}
    # By default NNCF quantises TPA too, and the embeddings are then off by more than half their norm.
    others = {node.get_type_name() for node in model.get_ops()} - {"Convolution", "PRelu", "Relu", "MaxPool"}
    scope = nncf.IgnoredScope(types=sorted(others), validate=False)
    overflow = nncf.OverflowFix.FIRST_LAYER if weight_limit() == 127 else nncf.OverflowFix.ENABLE  # no VNNI
    options = {"ignored_scope": scope, "advanced_parameters": nncf.AdvancedQuantizationParameters(overflow)}
    small = nncf.quantize(model, nncf.Dataset(_samples()), subset_size=len(_samples()), **options)
    return builders | {"int8": partial(build, small, hints.get("bf16", "f32"))}


def _quickest(build: Builder, frames: Tensor, numbers: Tensor) -> Callable[[], Tensor]:
    def in_batches(size: int) -> Callable[[], Tensor]:
        run, batches = (
            build(size, frames.shape[1]),
            list(zip(frames.split(size), numbers.split(size), strict=True)),
        )
        return lambda: torch.cat([torch.from_numpy(run(*batch)) for batch in batches])

    return min(map(in_batches, (len(frames), 1)), key=lambda work: min(_turn(work) for _ in range(2)))


def _turn(work: Callable[[], object]) -> float:
    time.sleep(_REST)
    return seconds(work)


def _contenders(setup: Setup, scratch: Path, clips: tuple[Tensor, Tensor]) -> dict[tuple[str, str], Any]:
    """By runtime and precision. The eager reference comes first."""
    torch.manual_seed(0)
    model = GaitModel(replace(setup.config.model, classes=1))
    # With the statistics that a norm starts with, the maps would fade, and no error in them would show.
    for norm in model.norms():
        norm.momentum = 1.0
    with torch.no_grad():
        model(*sample_clips())
    model.eval()
    export_onnx(model, path := Path(mkdtemp(dir=scratch), "peers.onnx"), {})
    ours = {("PyTorch, the reference", "fp32"): Embedder(model), ("fused", "fp32"): Embedder(fuse(model))}
    if cpu_has_bf16():
        ours["fused", "bf16"] = Embedder(model, torch.bfloat16)
    ours["fused", "int8"] = Int8Embedder(model)
    works: dict[tuple[str, str], Any] = {key: partial(embedder, *clips) for key, embedder in ours.items()}
    with quiet():
        for runtime, builders in (("ONNX Runtime", _onnxruntime), ("OpenVINO", _openvino)):
            works |= {(runtime, name): _quickest(build, *clips) for name, build in builders(path).items()}
    return works


def _compete(setup: Setup, length: int, scratch: Path, repeats: int) -> list[Row]:
    count = 2 if setup.size == TINY else 8
    frames = torch.from_numpy(np.stack([synthetic_walk(length, seed).frames for seed in range(count)]))
    works = _contenders(setup, scratch, (model_input(frames), torch.arange(length).repeat(count, 1)))
    keys, expected = list(works), next(iter(works.values()))()
    errors = {key: check_close(" in ".join(key), works[key](), expected, MAX_ERRORS[key[1]]) for key in keys}
    samples = {key: list[float]() for key in keys}
    for turn in range(repeats):
        for key in keys[turn:] + keys[:turn]:
            samples[key].append(1000 * _turn(works[key]))
    ms = {key: median(times) for key, times in samples.items()}
    return [
        {"Work": f"{setup.preset or setup.size.name}, {count} x {length} frames"}
        | {"Precision": key[1], "Runtime": key[0], "ms": ms[key]}
        | {"Speed-up over the reference": ms[keys[0]] / ms[key]}
        | {"Time over fused's": ms[key] / ms["fused", key[1]] if ("fused", key[1]) in ms else None}
        | {"Relative error": errors[key], "_samples_ms": samples[key]}
        for key in keys
    ]


def peer_jobs(plan: Plan) -> Jobs:
    """The paper's model on clips, and the model that CPU users have on clips and on whole walks."""
    works = [(plan.setup, plan.setup.frames)]
    if plan.setup.size != TINY:
        small = replace(plan.setup, preset=plan.setup.preset or SMALL_PRESET)
        works = [*works[: plan.setup.preset is None], (small, 30), (small, _WALK_FRAMES)]
    return {
        f"{setup.preset or setup.size.name}, {length} frames": partial(
            _compete, setup, length, plan.scratch, plan.repeats
        )
        for setup, length in works
    }
