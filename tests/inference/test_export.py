"""The export's libraries are imported within the tests, so that a machine without them can run the others."""

import re

import pytest
import torch

from gaitformer import load
from gaitformer.errors import GaitFormerError
from gaitformer.models.backbones import local3d
from gaitformer.runs.run import build_model
from tests.helpers import gaitformer, relative_error
from tests.processes import ROOT, run_python
from tests.variants import variant_config


@pytest.fixture(scope="module")
def exported(tiny_run, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    assert gaitformer("export", tiny_run, path) == 0
    return path.read_bytes()


@pytest.mark.parametrize(("clips", "steps"), [(1, 5), (4, 30), (1, 600)])
def test_any_batch_and_length_agree_with_pytorch(exported, tiny_run, clips, steps):
    from gaitformer.inference.export import open_session

    frames, numbers = torch.rand(clips, steps, 64, 44), torch.randint(5, (clips, steps)).cumsum(1)
    (got,) = open_session(exported).run(
        ["embeddings"], {"frames": frames.numpy(), "frame_numbers": numbers.numpy()}
    )
    assert relative_error(torch.from_numpy(got), load(tiny_run, device="cpu").model(frames, numbers)) < 1e-4


def test_telemetry_is_off_while_onnxruntime_loads_and_the_environment_is_left_as_it_was(tiny_run, tmp_path):
    script = f"""
import os, sys, gaitformer
del os.environ["ORT_DISABLE_TELEMETRY"]
def stop(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"))
        raise KeyboardInterrupt
sys.addaudithook(stop)
try:
    gaitformer.load({str(tiny_run)!r}).export({str(tmp_path / "a.onnx")!r}, "int8")
except KeyboardInterrupt:
    print(os.environ.get("ORT_DISABLE_TELEMETRY"))
"""
    assert run_python("-c", script).stdout.split() == ["1", "None"]


def test_the_file_is_standard_and_lean_and_names_no_local_path(exported, tiny_run):
    import onnx

    file = onnx.load_from_string(exported)
    assert {node.domain for node in file.graph.node} == {""} and not file.functions
    assert "BatchNormalization" not in {node.op_type for node in file.graph.node}
    assert [3, 4, 8] not in [list(tensor.dims) for tensor in file.graph.initializer]  # the classifier
    shapes = [
        [x.dim_param or x.dim_value for x in y.type.tensor_type.shape.dim]
        for y in (*file.graph.input, *file.graph.output)
    ]
    assert shapes == [["batch", "length", 64, 44], ["batch", "length"], ["batch", 3, 8]]
    assert {x.key: x.value for x in file.metadata_props}["weights"] == load(tiny_run).weights
    assert str(ROOT).encode() not in exported and b"site-packages" not in exported


def test_a_file_that_disagrees_is_not_written(exported, tiny_run, tmp_path, monkeypatch):
    import onnx

    monkeypatch.setattr("gaitformer.inference.export._trace", lambda _: onnx.load_from_string(exported))
    model = load(tiny_run)
    model.model.head.projection.data *= 1.001
    (tmp_path / "model.onnx").write_bytes(exported)
    with pytest.raises(GaitFormerError, match=r"off by 0\.001, where"):
        model.export(tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").read_bytes() == exported


@pytest.mark.parametrize(
    ("precision", "kind", "least", "most"),
    [("int8", "INT8", 1e-5, 2**-5), ("bf16", "BFLOAT16", 1e-4, 2e-2), ("fp16", "FLOAT16", 1e-5, 3e-3)],
)
def test_smaller_weights(precision, kind, least, most, exported, tiny_run, tmp_path, monkeypatch, capsys):
    import onnx

    monkeypatch.setattr("gaitformer.inference.export._trace", lambda _: onnx.load_from_string(exported))
    assert gaitformer("export", tiny_run, tmp_path / "model.onnx", "--precision", precision) == 0
    assert least < float(re.search(r"relative\s+error\s+([^)]+)", capsys.readouterr().out)[1]) < most
    file = onnx.load(tmp_path / "model.onnx")
    filters = [x.data_type for x in file.graph.initializer if x.dims[2:] in ([3, 3], [5, 5])]
    assert filters == [getattr(onnx.TensorProto, kind)] * 3
    assert {x.key: x.value for x in file.metadata_props}["precision"] == precision


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("recipe", {}),
        ("gaitset", {}),
        ("gaitpart", {}),
        *[(name, {}) for name in ("deepgaitv2", "gln", "cstl", "3dlocal", "metagait", "geinet")],
        ("gaitgl", {"model__temporal": "decoder", "model__position": "sinusoidal", "model__tokens": 2}),
    ],
)
def test_the_baselines_and_ablations_pass_the_check(name, settings, tmp_path, monkeypatch):
    from gaitformer.inference.export import export_onnx

    monkeypatch.setattr(local3d, "BODY_PARTS", {"head": local3d.BODY_PARTS["head"]})  # tracing six is slow
    model = build_model(variant_config(name, model__blocks=1, **settings))
    assert export_onnx(model, tmp_path / "model.onnx", {}) < 1e-4
