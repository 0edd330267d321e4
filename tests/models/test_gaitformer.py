import pytest
import torch

from gaitformer import TPA, build_model
from gaitformer.models.backbone import horizontal_pool
from gaitformer.models.complexity import count_macs
from gaitformer.models.gaitformer import GaitFormer
from tests.helpers import tiny_config


def test_oumvlp_has_the_size_of_table_5():
    model = build_model("oumvlp").eval()
    frames = torch.rand(1, 30, 64, 44)
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(51.0e6, rel=0.02)
    assert count_macs(lambda: model.head.cosines(model(frames)[:, :, None])) == pytest.approx(
        9.62e9, rel=0.02
    )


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
    model = GaitFormer(tiny_config(model__tokens=2).model, fused).eval()
    frames = torch.rand(2, 8, 64, 44)
    frames[1, 3:] = torch.nan
    embeddings = model(frames, lengths=torch.tensor([8, 3]))
    assert embeddings.shape == (2, 3 * 2, 8)
    torch.testing.assert_close(embeddings[1], model(frames[1:, :3])[0])
    embeddings.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.backbone.parameters())


def test_training_refuses_padding():
    model, frames = GaitFormer(tiny_config().model), torch.rand(2, 4, 64, 44)
    assert model(frames, lengths=torch.tensor([4, 4])).shape == (2, 3, 8)
    with pytest.raises(ValueError, match="batch norm"):
        model(frames, lengths=torch.tensor([4, 3]))


@pytest.mark.parametrize("frames", [torch.zeros(1, 4, 64, 64), torch.zeros(1, 4, 64, 44, dtype=torch.uint8)])
def test_uncut_or_unscaled_frames_are_refused(frames):
    with pytest.raises(ValueError, match=r"floats in 0..1 of shape \[N, T, 64, 44\]"):
        GaitFormer(tiny_config().model)(frames)


def test_horizontal_pooling_is_mean_plus_max_of_each_band():
    maps = torch.arange(8.0).view(1, 1, 4, 2)
    assert horizontal_pool(maps, [4, 2, 1]).flatten().tolist() == [1.5, 5.5, 9.5, 13.5, 4.5, 12.5, 10.5]
