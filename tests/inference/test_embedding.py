import json

import numpy as np
import pytest
import torch

from gaitformer.data.sampling import Sampling, model_input
from gaitformer.errors import GaitFormerError
from gaitformer.inference.embedding import BatchEmbedder, plan_batches
from gaitformer.runtime.devices import pick_device
from gaitformer.training.starting import initial_model
from tests.helpers import gaitformer, read_subjects, relative_error, tiny_config


def embed_sequences(model, sequences, frames, batch_size=None, precision="fp32"):
    return BatchEmbedder(model, Sampling(frames, 30), batch_size, precision)(sequences)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("frames", [5, 0], ids=["centres", "all frames"])
def test_an_embedding_does_not_depend_on_its_batch(walkers, fused, frames):
    model = initial_model(tiny_config(), fused).to(pick_device())
    sequences = read_subjects(walkers, "1-7")[::-19]  # of several lengths, the longest first
    alone = torch.cat([embed_sequences(model, [sequence], frames) for sequence in sequences])
    for batch_size in (3, 100):
        torch.testing.assert_close(embed_sequences(model, sequences, frames, batch_size), alone)


def test_segment_centres_go_in_with_their_frame_numbers(walkers):
    model, sequence = initial_model(tiny_config(), False), read_subjects(walkers, "4")[0]
    centres = torch.tensor([[5, 15, 25, 35]])  # of 40 frames
    got = embed_sequences(model, [sequence], 4)
    model.eval()
    torch.testing.assert_close(got, model(model_input(torch.from_numpy(sequence.frames)[centres]), centres))


def test_batches_are_bounded_in_sequences_and_in_frames():
    assert plan_batches([50, 9000, 30, 30, 4000, 30, 4100], 3) == [[2, 3, 5], [0, 4], [6], [1]]


def test_a_faulty_kernel_stops_embedding(walkers, triton_device, monkeypatch):
    from gait_kernels.backbone.horizontal_pool import kernel

    model, sequences = initial_model(tiny_config(), True).to(triton_device), read_subjects(walkers, "1")[:1]
    assert embed_sequences(model, sequences, 2).isfinite().all()
    right = kernel.forward
    monkeypatch.setattr(kernel, "forward", lambda *arguments: right(*arguments) + 0.1)
    with pytest.raises(GaitFormerError, match="kernels' embedding is off"):
        embed_sequences(model, sequences, 2)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("precision", "least", "most"), [("bf16", 1e-3, 2e-2), ("fp16", 1e-4, 3e-3)])
def test_16_bits_give_fp32_embeddings_near_the_exact_ones(walkers, fused, precision, least, most):
    model, sequences = initial_model(tiny_config(), fused).to(pick_device()), read_subjects(walkers, "1")[:5]
    got, exact = (embed_sequences(model, sequences, 4, precision=name) for name in (precision, "fp32"))
    assert got.dtype == torch.float32 and least < relative_error(got, exact) < most


def test_an_overflow_in_any_batch_names_the_precision(walkers):
    model, (dark, bright) = initial_model(tiny_config(), False), read_subjects(walkers, "1")[:2]
    dark.frames[:] = 0
    model.backbone.stages[0][0][0].weight.data.fill_(6e4)
    assert embed_sequences(model, [dark], 4, 1, "fp16").isfinite().all()
    with pytest.raises(GaitFormerError, match=r"in fp16.*not finite.*--precision fp32"):
        embed_sequences(model, [dark, bright], 4, 1, "fp16")


def test_a_model_that_strays_in_16_bits_is_refused(walkers):
    """Features with a large offset that the head takes out again."""
    model = initial_model(tiny_config(model__temporal="max"), False)
    model.norms()[-1].bias.data.fill_(100)
    model.head.projection.data -= model.head.projection.mean(dim=1, keepdim=True)
    with pytest.raises(GaitFormerError, match=r"in bf16.*off by"):
        embed_sequences(model, read_subjects(walkers, "1")[:1], 4, precision="bf16")


def test_eval_embed_and_identify_take_a_precision(tiny_run, walkers, tmp_path, capsys):
    gallery = walkers / "005"
    for name in ("fp32", "bf16"):
        assert (
            gaitformer("embed", tiny_run, gallery, "--out", tmp_path / f"{name}.npz", "--precision", name)
            == 0
        )
    exact, rounded = (
        torch.from_numpy(np.load(tmp_path / f"{x}.npz")["embeddings"]) for x in ("fp32", "bf16")
    )
    assert rounded.dtype == torch.float32 and 1e-4 < relative_error(rounded, exact) < 2e-2
    capsys.readouterr()
    other = walkers / "006/nm-01/090"
    assert (
        gaitformer("identify", tiny_run, other, "--gallery", tmp_path / "fp32.npz", "--precision", "fp16")
        == 0
    )
    assert ", fp16." in capsys.readouterr().out
    results = tmp_path / "results.json"
    assert gaitformer("eval", tiny_run, "--data", walkers, "--precision", "bf16", "--json", results) == 0
    assert json.loads(results.read_text())["path"].endswith(", bf16.")
