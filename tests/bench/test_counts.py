"""Counts at the paper's size. They are exact, so the memory target can be a test."""

import json
from dataclasses import asdict

import pytest
import torch

from bench import counts
from bench.networks import model_and_batch
from bench.plan import make_setup
from bench.publish import RESULTS
from gaitformer.training.step import Stepper

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def paper():
    setup = counts.counted_setup(make_setup("oumvlp", torch.device("cpu"), "fp32"))
    return {name: counts.count_step(setup, name) for name in ("reference", "fused")}


def test_a_fused_step_saves_at_most_60_percent_of_the_reference_s_bytes(paper):
    assert paper["fused"].triton_launches > 0 == paper["reference"].triton_launches
    assert paper["fused"].saved_bytes <= 0.6 * paper["reference"].saved_bytes


def test_both_paths_count_the_same_convolutions(paper):
    """Each reads its input and writes its output, and so does each gradient but the frames'."""
    outputs, inputs = 405_504, 259_072  # elements for each frame, without the frame itself
    expected = 2 * 7680 * (3 * (outputs + inputs) + 2 * 2816 - 90_112)
    assert paper["fused"].convolution_bytes == paper["reference"].convolution_bytes
    assert paper["fused"].convolution_bytes == pytest.approx(expected, rel=2e-3)


def test_the_published_counts_are_current(paper):
    published = json.loads((RESULTS / "cpu.json").read_bytes())["counts"]
    for name, count in paper.items():
        assert asdict(count) == pytest.approx(published[name], rel=0.03)  # releases of torch differ a little


def test_tensors_without_values_save_what_real_ones_do(triton_device):
    setup = make_setup("tiny", torch.device("cpu"), "fp32")
    counted = counts.count_step(setup, "fused").saved_bytes
    model, batch = model_and_batch(setup, "fused")
    stepper, saved = Stepper(model.to(triton_device), setup.whole, torch.float32), {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        stepper.losses(*(tensor.to(triton_device) for tensor in batch))
    weights = {parameter.data_ptr() for parameter in model.parameters()}
    assert sum(x.nbytes() for key, x in saved.items() if key not in weights) == pytest.approx(
        counted, rel=0.01
    )
