import pytest
import torch

from gaitformer.devices import pick_precision, repeatable

CUDA = torch.device("cuda")


@pytest.mark.parametrize(("has_bf16", "expected"), [(True, "bf16"), (False, "fp16")])
def test_auto_is_bf16_where_the_card_has_it(monkeypatch, has_bf16, expected):
    monkeypatch.setattr(torch.cuda, "device", lambda _: torch.no_grad())
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16 or including_emulation
    )
    assert [pick_precision("auto", device) for device in (CUDA, torch.device("cpu"))] == [expected, "fp32"]


@pytest.mark.parametrize("wanted", [True, False])
def test_a_gpu_is_asked_for_algorithms_that_repeat(monkeypatch, wanted):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with torch.backends.cudnn.flags(enabled=True), repeatable(wanted, CUDA, fused=False):
        assert torch.are_deterministic_algorithms_enabled() == torch.backends.cudnn.deterministic == wanted
        assert torch.backends.cudnn.benchmark != wanted
    assert not torch.are_deterministic_algorithms_enabled()
