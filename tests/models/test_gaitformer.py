from copy import deepcopy

import pytest
import torch

from bench.measure import peak_bytes
from gait_kernels import without_triton
from gaitformer import TPA, build_model
from gaitformer.config.schema import Config
from gaitformer.models.complexity import count_macs
from gaitformer.training.losses import Objective
from tests.helpers import relative_error, tiny_config


def test_oumvlp_has_the_size_of_table_5():
    model = build_model("oumvlp").eval()
    frames = torch.rand(1, 30, 64, 44)
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(51.0e6, rel=0.02)
    macs = count_macs(lambda: Objective(Config().loss, model)(model, model(frames), torch.tensor([0])))
    assert macs == pytest.approx(9.62e9, rel=0.02)


def test_fused_tpa_counts_six_times_fewer_macs():
    features = torch.rand(1, 31, 30, 256)
    reference, fused = count_macs(lambda: TPA(256)(features)), count_macs(lambda: TPA(256, True)(features))
    assert reference == pytest.approx(1.64e9, rel=0.01)
    assert reference >= 6 * fused


def test_one_state_dict_serves_both_paths():
    reference, fused = build_model("casiab-small").eval(), build_model("casiab-small", fused=True).eval()
    fused.load_state_dict(reference.state_dict())
    frames = torch.rand(2, 5, 64, 44)
    torch.testing.assert_close(fused(frames), reference(frames))


@pytest.mark.parametrize("fused", [False, True])
def test_padded_frames_reach_neither_embeddings_nor_gradients(fused):
    model = build_model(tiny_config(model__tokens=2), fused).eval()
    frames = torch.rand(2, 8, 64, 44)
    frames[1, 3:] = torch.nan
    embeddings = model(frames, lengths=torch.tensor([8, 3]))
    assert embeddings.shape == (2, 3 * 2, 8)
    torch.testing.assert_close(embeddings[1], model(frames[1:, :3])[0])
    embeddings.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.backbone.parameters())


def test_training_refuses_padding():
    model, frames = build_model(tiny_config()), torch.rand(2, 4, 64, 44)
    assert model(frames, lengths=torch.tensor([4, 4])).shape == (2, 3, 8)
    with pytest.raises(ValueError, match="batch norm"):
        model(frames, lengths=torch.tensor([4, 3]))


@pytest.mark.parametrize("frames", [torch.zeros(1, 4, 64, 64), torch.zeros(1, 4, 64, 44, dtype=torch.uint8)])
def test_uncut_or_unscaled_frames_are_refused(frames):
    with pytest.raises(ValueError, match=r"floats in 0..1 of shape \[N, T, 64, 44\]"):
        build_model(tiny_config())(frames)


def test_triton_counts_the_same_macs_as_pytorch(triton_device):
    model, frames = build_model(tiny_config(), True).to(triton_device), torch.rand(2, 1, 64, 44)

    def count():
        return count_macs(lambda: model(frames.to(triton_device)).sum().backward())

    with without_triton():
        expected = count()
    queries_again = (len(model.tpa.blocks) - 1) * 2 * len(frames) * model.parts * model.tpa.channels**2
    assert count() == pytest.approx(expected + queries_again, rel=1e-3)


@pytest.mark.parametrize("training", [True, False])
def test_the_fused_model_traces_as_one_graph(triton_device, training):
    model = build_model(tiny_config(model__stages=[[4], [6]], model__blocks=1), True).to(triton_device)
    models = model.train(training), torch.compile(deepcopy(model), fullgraph=True, backend="aot_eager")
    frames, lengths = (
        torch.rand(2, 2, 64, 44, device=triton_device),
        torch.tensor([2, 2], device=triton_device),
    )

    def results(model):
        with torch.set_grad_enabled(training):
            output = model(frames, lengths=lengths)
        weights = [x for name, x in model.named_parameters() if "head" not in name]
        return output, list(model.buffers()), training and torch.autograd.grad(output.sin().sum(), weights)

    torch.testing.assert_close(*map(results, models))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("frames_at_once", [0, 3, 15])
def test_chunks_change_no_embedding(fused, frames_at_once):
    model = build_model(tiny_config(model__stages=[[1], [64]], model__bands=[16, 1]), fused).eval()
    frames, lengths = torch.rand(5, 7, 64, 44), torch.tensor([7, 1, 4, 7, 6])
    expected = model(frames, lengths=lengths)
    model.chunk_elements = frames_at_once * model.largest_map
    with torch.no_grad():
        assert relative_error(model(frames, lengths=lengths), expected) < 1e-6


@pytest.mark.parametrize("fused", [False, True])
def test_a_long_sequence_needs_little_beyond_its_features(fused):
    model = build_model(tiny_config(model__stages=[[16], [16]], model__bands=[16]), fused).eval()
    model.chunk_elements = 2**17
    frames = torch.rand(1, 1, 64, 44).expand(1, 4000, -1, -1)
    features = 4000 * 16 * 16 * 4  # the first convolution's output is 44 times this, and a T x T matrix 16
    with torch.no_grad():
        assert peak_bytes(lambda: model(frames), frames.device) < 3 * features
