"""An imported model computes what its checkpoint did, and a checkpoint that does not fit is refused."""

import os

import pytest
import torch
import torch.nn.functional as F

from gaitformer import Embedder, fuse, import_opengait, load
from gaitformer.errors import InputError
from gaitformer.opengait.names import places_in
from tests.helpers import gaitformer, relative_error
from tests.models.test_residual import VECTORS
from tests.opengait.files import MODELS, config_of, imported, weights_of, write_checkpoint, write_config
from tests.opengait.networks import forward


@pytest.mark.parametrize("name", MODELS)
def test_embeddings_and_logits_are_those_of_the_checkpoint(tmp_path, name):
    run, weights = imported(tmp_path, config := config_of(name))
    model, frames, lengths = run.model, torch.rand(4, 7, 64, 44), torch.tensor([7, 3, 2, 1])
    with torch.no_grad():
        padded = model(frames, lengths=lengths)
        for clip, length, batched in zip(frames, lengths, padded, strict=True):
            embedding, logits = forward(weights, clip[:length], config["model_cfg"])
            assert relative_error(batched, embedding[0].T) < 1e-5
            alone = model(clip[None, :length])
            assert relative_error(alone, embedding.mT) < 1e-5
        if logits is not None and "emb2" not in name:
            features, classifier = model.head.class_features(alone[:, :, None]), model.head.classifier
            if "SeparateBNNecks" in config["model_cfg"]:
                features, classifier = F.normalize(features, dim=2), F.normalize(classifier, dim=2)
            assert relative_error(torch.einsum("npd,pcd->ncp", features, classifier), logits) < 1e-5
    assert relative_error(Embedder(fuse(model))(frames, lengths=lengths), padded) < 1e-5
    assert run.step == 30

    for place in places_in(model).values():  # no tensor keeps its random start
        place.view.fill_(5)
    assert all((tensor == 5).all() for tensor in model.state_dict().values())


@pytest.mark.parametrize(
    ("name", "backbone", "preset"),
    [("gaitbase", "backbone_cfg", "gaitbase-casiab"), ("deepgaitv2-p3d", "Backbone", "deepgaitv2-casiab")],
)
def test_full_size_checkpoints_give_what_opengait_gave(tmp_path, name, backbone, preset):
    sizes = {f"{backbone}.channels": [64, 128, 256, 512], f"{backbone}.layers": [1] * 4}
    sizes |= {"SeparateBNNecks.class_num": 74, "SeparateBNNecks.in_channels": 256}
    sizes |= {"SeparateFCs.in_channels": 512, "SeparateFCs.out_channels": 256} if name == "gaitbase" else {}
    run, _ = imported(tmp_path, config_of(name, {f"model_cfg.{key}": x for key, x in sizes.items()}), True)
    t, h, w = torch.meshgrid(torch.arange(4), torch.arange(64), torch.arange(44), indexing="ij")
    with torch.no_grad():
        e = run.model(((h * h + 3 * w * w + 5 * t * t + h * w + 7 * t * w) % 17)[None] / 16)
        features = run.model.head.class_features(e[:, :, None])
        cosine = F.cosine_similarity(features[0, 3], run.model.head.classifier[3, 5], dim=0)
    *values, norm, expected_cosine = VECTORS[preset]
    assert [*e[0, [0, 7, 15], [0, 100, 255]], cosine] == pytest.approx([*values, expected_cosine], abs=1e-5)
    assert e.double().norm() == pytest.approx(norm, rel=1e-6)


def test_an_imported_model_exports(tmp_path):
    """GaitGL has the most to trace: it repeats short clips, and here compares by cosine."""
    run, _ = imported(tmp_path, config_of("gaitgl", {"evaluator_cfg.metric": "cos"}))
    assert load(run, device="cpu").export(tmp_path / "model.onnx") < 1e-4


@pytest.fixture
def refusal(tmp_path):
    """Imports a checkpoint as the small GaitBase, and returns the error's text."""

    def attempt(checkpoint):
        with pytest.raises(InputError) as caught:
            import_opengait(
                checkpoint, config=write_config(tmp_path, config_of("gaitbase")), out=tmp_path / "run"
            )
        assert not (tmp_path / "run").exists()
        return str(caught.value)

    return attempt


def test_missing_extra_and_misshapen_tensors_are_all_named(tmp_path, refusal):
    weights = weights_of(config_of("gaitbase"))
    del weights["Backbone.forward_block.layer2.1.bn2.running_var"]
    weights["BNNecks.fc_bin"] = weights["BNNecks.fc_bin"].mT
    weights["FCs.fc_bin"] = weights["FCs.fc_bin"].to_sparse()
    weights["Attention.weight"] = torch.ones(3)
    assert refusal(write_checkpoint(tmp_path, weights)).splitlines()[1:] == [
        "  Missing: Backbone.forward_block.layer2.1.bn2.running_var",
        "  Extra: Attention.weight",
        "  Not a dense tensor of real numbers: FCs.fc_bin",
        "  Misshapen: BNNecks.fc_bin is [16, 4, 5], not [16, 5, 4]",
    ]


def test_weights_that_are_not_finite_are_named(tmp_path, refusal):
    weights = weights_of(config_of("gaitbase"))
    weights["BNNecks.bn1d.bias"][3] = torch.nan
    assert refusal(write_checkpoint(tmp_path, weights)).endswith("not finite: BNNecks.bn1d.bias")


def test_no_code_in_a_checkpoint_is_run(tmp_path, refusal, monkeypatch):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save(
        {"model": dict(weights_of(config_of("gaitbase"))), "scheduler": MakesFolder()}, tmp_path / "x.pt"
    )
    assert "could run code" in refusal(tmp_path / "x.pt")
    assert not (tmp_path / "made").exists()


def test_other_files_are_refused(tmp_path, refusal):
    whole = write_checkpoint(tmp_path, weights_of(config_of("gaitbase"))).read_bytes()
    for content in (b"", b"<html>Not found</html>", b"hello", whole[: len(whole) // 2]):
        (tmp_path / "x.pt").write_bytes(content)
        assert "not a PyTorch checkpoint" in refusal(tmp_path / "x.pt")
    for content in ([torch.ones(1)], {"state_dict": {}}, {"model": None}):
        torch.save(content, tmp_path / "x.pt")
        assert "has no state dict" in refusal(tmp_path / "x.pt")


def test_a_bare_state_dict_in_the_old_format_and_in_fp16_imports(tmp_path):
    weights = weights_of(config := config_of("gaitset"))
    torch.save(
        {name: x.half() for name, x in weights.items()},
        tmp_path / "x.pt",
        _use_new_zipfile_serialization=False,
    )
    run = import_opengait(tmp_path / "x.pt", config=write_config(tmp_path, config), out=tmp_path / "run")
    assert torch.equal(run.model.head.projection, weights["Head.fc_bin"].half().float())


def test_an_existing_run_is_kept(tmp_path, capsys):
    run, weights = imported(tmp_path, config_of("gaitset"))
    before = (run.folder / "model.safetensors").read_bytes()
    weights["Head.fc_bin"] += 1
    arguments = (
        write_checkpoint(tmp_path, weights),
        "--config",
        tmp_path / "opengait.yaml",
        "--out",
        run.folder,
    )
    assert gaitformer("import", *arguments) == 1
    assert "already holds a run" in capsys.readouterr().err
    assert (run.folder / "model.safetensors").read_bytes() == before


def test_a_git_lfs_pointer_is_named(tmp_path):
    (pointer := tmp_path / "a.pt").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    )
    with pytest.raises(InputError, match="git lfs pull"):
        import_opengait(pointer, config=write_config(tmp_path, config_of("gaitset")), out=tmp_path / "run")
