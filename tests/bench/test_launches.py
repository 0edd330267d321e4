"""Counting and tuning. Counts are exact, so the memory target can be a test."""

import pytest
import torch

from bench import launches
from bench.cases import CASES, CONTENDERS, PAPER, TINY, make_setup, stepper_and_batch
from bench.report import RESULTS, read_record
from gait_kernels import settings

pytest.importorskip("triton")
CPU, STEP, POOL = torch.device("cpu"), CASES["training_step"], CASES["horizontal_pool"]


@pytest.fixture(scope="module")
def paper():
    """The rows of the reference and of the fused path."""
    return launches.count_step(STEP, make_setup(PAPER, CPU, "fp32"))


def test_a_fused_step_stays_within_its_bytes_and_launches(paper):
    reference, fused = paper
    assert fused["In Triton"] > 0 == reference["In Triton"]
    assert fused["GB saved"] <= 0.35 * reference["GB saved"]
    assert fused["GB moved"] <= 79.49 and fused["Launches"] <= 543


def test_and_so_does_gaitbase_s():
    reference, fused = launches.count_step(CASES["gaitbase_step"], make_setup(PAPER, CPU, "fp32"))
    assert fused["GB moved"] <= 128
    assert fused["GB saved"] <= 0.7 * reference["GB saved"]


def test_and_deepgaitv2_s():
    counted = launches.count_case(CASES["deepgaitv2_step"], make_setup(PAPER, CPU, "fp32"), "fused")[1]
    assert counted.bytes.total() <= 158e9


def test_the_convolutions_bytes(paper):
    """Each reads its input and writes its output, and so does each gradient but the frames'."""
    outputs, inputs = 405_504, 259_072  # elements for each frame, without the frame itself
    expected = 2 * 7680 * (3 * (outputs + inputs) + 2 * 2816 - 90_112) / 1e9
    assert paper[0]["By convolutions"] == pytest.approx(expected, rel=2e-3)
    assert paper[1]["By convolutions"] <= paper[0]["By convolutions"]


def test_the_published_counts_are_current(paper):
    published = [row for row in read_record(RESULTS / "counts.json")["counts"] if row["Case"] == STEP.title]
    for row, expected in zip(paper, published, strict=True):  # releases of torch differ a little
        assert list(row.values())[3:] == pytest.approx(list(expected.values())[3:], rel=0.03)


def test_a_network_small_enough_to_count_on_paper():
    def build():
        layer, x = torch.nn.Linear(20, 30, bias=False), torch.empty(10, 20)
        return lambda: layer(x).relu()

    counted = launches.count(build)
    assert counted.launches == {"mm": 1, "relu": 1} and counted.macs == {"mm": 10 * 20 * 30}
    assert counted.bytes == {"mm": 4 * (200 + 600 + 300), "relu": 4 * (300 + 300)}
    assert (counted.saved_bytes, counted.peak_bytes) == (4 * (200 + 300), 4 * (300 + 300))


def test_a_triton_kernel_gets_its_operator_s_macs():
    rows = launches.count_launches(CASES["cross_attention"], make_setup(TINY, CPU, "fp32"))
    clips, parts, heads, frames, channels = 32, 3, 4, 2, 8
    forward = next(row for row in rows if row["Kernel"] == "_attend")
    assert forward["MMAC"] == 2 * clips * parts * heads * frames * channels / 1e6


def test_tensors_without_values_save_what_real_ones_do(triton_device):
    counted = launches.count(lambda: STEP.build(make_setup(TINY, CPU, "fp32"), "fused").run)
    stepper, batch = stepper_and_batch(make_setup(TINY, triton_device, "fp32"), CONTENDERS["fused"])
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        stepper.losses(*batch)
    weights = {parameter.data_ptr() for parameter in stepper.model.parameters()}
    real = sum(storage.nbytes() for address, storage in saved.items() if address not in weights)
    assert real == pytest.approx(counted.saved_bytes, rel=0.01)


def test_each_launch_gets_its_bytes_and_the_interpreter_no_time(triton_device, interpreter):
    rows = launches.time_kernels(POOL, make_setup(TINY, triton_device, "fp32"), 1000)
    frames, parts = 4, 3
    size = next(row["MB"] for row in rows if row["Kernel"] == "_pool_bands")
    assert size == 4 * 8 * (frames * 16 * 11 + frames * parts + 6) / 1e6
    assert all(row["ms"] is None if interpreter else row["ms"] > 0 for row in rows)


def test_the_sweep_rejects_only_the_setting_that_disagrees(triton_device, monkeypatch):
    from gait_kernels.backbone.horizontal_pool import kernel

    shipped, right = dict(settings.tuned()), kernel.forward

    def forward(maps, *others):
        return right(maps, *others) + (settings.setting("horizontal_pool", maps).tile == 2048)

    monkeypatch.setattr(launches, "CHANGES", [(2, 1)])
    monkeypatch.setattr(kernel, "forward", forward)
    rows = launches.sweep(POOL, make_setup(TINY, triton_device, "fp32"))
    assert {(row["family"], row["setting"][0]): "ms" in row for row in rows} == {
        ("moments", 4096): True,
        ("moments", 8192): True,
        ("horizontal_pool", 1024): True,
        ("horizontal_pool", 2048): False,
    }
    assert "output 0 is off" in rows[-1]["failure"] and shipped == settings.tuned()
