"""Our residual backbones: forked outputs, and the fused maximum over time."""

from copy import deepcopy

import pytest
import torch

import gait_kernels
from gait_kernels import Fork
from gaitformer import build_model, explain, fuse
from gaitformer.errors import Disagreement
from gaitformer.fusion.agreement import check_paths_agree
from gaitformer.fusion.report import operations_run
from gaitformer.models.backbones.gaitbase import Block
from gaitformer.models.layers import Peak
from gaitformer.runtime.devices import DTYPES
from tests.fusion.test_fuse import assert_same, results
from tests.fusion.test_rules import edit_source
from tests.variants import variant_config

FRAMES = torch.rand(2, 3, 64, 44, generator=torch.Generator().manual_seed(0))


def small(name):
    return build_model(variant_config(name, model__stem_stride=4, model__bands=[1]))


@pytest.mark.parametrize("name", ["gaitbase", "deepgaitv2", "deepgaitv2-3d"])
def test_forks_and_the_maximum_in_triton_give_the_plain_gradients(name, interpreter, triton_device):
    plain, frames = small(name).to(triton_device), FRAMES[:, [0, 1, 1]].to(triton_device)  # with ties in time
    fused = fuse(deepcopy(plain))
    torch.testing.assert_close(results(fused, frames), results(plain, frames), rtol=1e-3, atol=1e-4)
    assert sum(isinstance(chain.next_conv, Fork) for chain in operations_run(fused, frames)) >= 2
    assert "shortcut + maximum over time" in explain(fused, frames).replace(" + ReLU", "")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("operation", ["norm_add_fork", "norm_add_peak"])
def test_the_check_before_training_covers_them(triton_device, monkeypatch, operation, precision):
    model, right = fuse(small("gaitbase").to(triton_device)), getattr(gait_kernels, operation)
    inputs = model, FRAMES.to(triton_device), None, DTYPES[precision]
    assert check_paths_agree(*inputs) < 100 * torch.finfo(DTYPES[precision]).eps
    monkeypatch.setattr(gait_kernels, operation, lambda x, *rest: right(0.9 * x + 0.1 * x.detach(), *rest))
    with pytest.raises(Disagreement, match=r"gradient of .* input"):
        check_paths_agree(*inputs)


class Keeping(Block):
    def forward(self, maps):
        self.kept = maps
        return super().forward(maps)


def test_a_block_of_the_user_s_sees_the_whole_gradient_of_its_input(triton_device):
    plain, gradients = small("gaitbase").to(triton_device), []
    plain.backbone.stages[2][0].__class__ = Keeping
    for model in (fuse(deepcopy(plain)), plain):
        loss = model(FRAMES.to(triton_device)).square().sum()
        gradients += torch.autograd.grad(loss, model.backbone.stages[2][0].kept)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Peak runs unfused")
def test_an_edit_to_the_maximum_s_source_takes_effect(monkeypatch):
    edit_source(monkeypatch, Peak.forward, lambda self, x, lengths=None: x.mean(dim=1, keepdim=True))
    plain = small("gaitbase").double()
    assert_same(fuse(deepcopy(plain)), plain, FRAMES.double())
