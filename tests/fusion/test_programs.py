"""Ordinary programs around a fused module give the plain module's results."""

import gc
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gait_kernels.backbone.batch_norm.reference import BatchNorm
from gaitformer import TPA, fold, fuse
from tests.fusion.blocks import Skip, narrow_resnet, unit

MAPS = torch.randn(4, 4, 8, 8, generator=torch.Generator().manual_seed(0))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block = unit(), Skip(unit(activation=nn.Identity), nn.Identity(), nn.ReLU())

    def forward(self, x, between=lambda _: None):
        between(feature := self.stem(x))
        return SimpleNamespace(feature=feature, output=self.block(feature))


def weights_change_before_a_feature_is_read(model, x):
    with torch.no_grad():
        result = model.eval()(x)
    for parameter in model.parameters():
        parameter.data.mul_(2)  # as an EMA does, which no version counter sees
    with torch.no_grad():
        return result.feature, result.output, model(x).output


@torch.no_grad()
def one_convolution_at_three_dilations(model, x):
    outputs, conv = [], model.eval().stem[0]
    for size in (1, 2, 3):
        conv.dilation = conv.padding = size, size
        outputs.append(model.stem(x))
    return outputs


@torch.no_grad()
def weights_swapped_for_one_call(model, x):
    others = {name: 2 * weight for name, weight in model.eval().named_parameters()}
    return model(x).output, torch.func.functional_call(model, others, x).output, model(x).output


def grad_cam(model, x):
    result = model(x)
    return torch.autograd.grad(result.output.square().sum(), result.feature)


def a_late_tensor_hook(model, x):
    result = model(x)
    result.feature.register_hook(lambda grad: -2 * grad)
    return torch.autograd.grad(result.output.square().sum(), model.stem[0].weight)


def logging_under_inference_mode(model, x):
    output = model(x, torch.inference_mode()(torch.mean)).output
    return torch.autograd.grad(output.square().sum(), model.stem[0].weight)


def a_compiled_activation(model, x):
    model.stem[2] = torch.compile(nn.ReLU(), backend="eager")
    model.block.activation.compile(backend="eager")
    return model(x).output


def checkpointed_by_keyword(model, x):
    output = checkpoint(
        lambda *, shortcut: model.block(x=shortcut), shortcut=model.stem(x), use_reentrant=False
    )
    return torch.autograd.grad(output.square().sum(), model.stem[0].weight), dict(model.named_buffers())


def scripted_and_traced(model, x):
    layers = nn.Sequential(model.stem, model.block).eval()
    return (
        torch.jit.script(model.stem)(x),
        torch.jit.trace(layers, x)(x[:2]),
        torch.fx.symbolic_trace(model.stem)(x),
    )


def per_sample_gradients(model, x):
    def loss(weights, one):
        return torch.func.functional_call(model.stem.eval(), weights, one[None]).square().sum()

    return torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.stem.named_parameters()), x)


def from_two_threads(model, x):
    with ThreadPoolExecutor(2) as threads:
        return [y.output for y in threads.map(model.eval(), [x, x + 1] * 2)]


PROGRAMS = {
    "empty batch": lambda model, x: [model(x[:0]).output, model.eval()(x[:0]).output],
    "meta device": lambda model, x: model.to("meta")(x.to("meta")).output.shape,
    "forward-mode derivative": lambda model, x: torch.func.jvp(model.stem.eval(), (x,), (x.sin(),)),
    "unbatched": lambda model, x: model.stem[:1](x[0]),
}
for program in (
    weights_change_before_a_feature_is_read,
    one_convolution_at_three_dilations,
    weights_swapped_for_one_call,
    grad_cam,
    a_late_tensor_hook,
    logging_under_inference_mode,
    a_compiled_activation,
    checkpointed_by_keyword,
    scripted_and_traced,
    per_sample_gradients,
    from_two_threads,
):
    PROGRAMS[program.__name__] = program


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("in_triton", [False, True], ids=["pytorch", "triton"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gets_the_plain_result(name, in_triton, request, monkeypatch):
    device = request.getfixturevalue("triton_device") if in_triton else "cpu"
    if name == "from_two_threads" and in_triton and device.type == "cpu":
        pytest.skip("Triton's interpreter runs in one thread")
    monkeypatch.setattr("gaitformer.fusion.matching.fewest_values_to_fold", lambda *_: 0)
    plain, x = Network().to(device), MAPS.to(device)
    got, expected = (PROGRAMS[name](model, x) for model in (fuse(deepcopy(plain)), plain))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def penalty(model, x):
    """The gradient of a gradient's norm."""
    first = torch.autograd.grad(model(x).sin().sum(), [*model.parameters()], create_graph=True)
    return torch.autograd.grad(sum(y.square().sum() for y in first), [*model.parameters()], allow_unused=True)


@pytest.mark.parametrize("training", [True, False])
def test_second_derivatives_through_pytorch_s_operations_are_right(training):
    plain = unit(activation=nn.LeakyReLU).double().train(training)
    ours = fuse(deepcopy(plain))
    ours[1].__class__ = BatchNorm
    expected = penalty(deepcopy(plain), MAPS.double())
    torch.testing.assert_close([penalty(x, MAPS.double()) for x in (fuse(plain), ours)], [expected] * 2)


@pytest.mark.parametrize("build", [unit, lambda: TPA(8, blocks=1)], ids=["maps", "TPA"])
def test_the_kernels_refuse_a_second_derivative(build, triton_device):
    with pytest.raises(NotImplementedError, match="no second derivative"):
        penalty(fuse(build().to(triton_device)), MAPS.to(triton_device))


@pytest.mark.parametrize("in_triton", [False, True], ids=["pytorch", "triton"])
@pytest.mark.parametrize("spoilt", ["pixel", "weight"])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU])
@pytest.mark.parametrize("pool", [nn.Identity(), nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1)], ids=["1", "2", "3"])
def test_nan_stays_nan(spoilt, activation, pool, in_triton, request, monkeypatch):
    device = request.getfixturevalue("triton_device") if in_triton else "cpu"
    monkeypatch.setattr("gaitformer.fusion.matching.fewest_values_to_fold", lambda *_: 0)
    plain, x = unit(8, 4, activation).append(pool).to(device).eval(), torch.randn(2, 8, 8, 8, device=device)
    (x if spoilt == "pixel" else plain[0].weight).data[1, 2, 1, 1] = torch.nan
    with torch.no_grad():
        got, expected = [fuse(deepcopy(plain))(x), fold(plain)(x)], plain(x)
    assert expected.isnan().any()
    torch.testing.assert_close(got, [expected] * 2, equal_nan=True)


def test_fold_holds_the_same_tensors_whatever_sizes_it_sees():
    def held():
        gc.collect()
        return sum(x.numel() for x in gc.get_objects() if type(x) is torch.Tensor)

    plain = narrow_resnet(channels=(8, 64, 128, 128)).eval()
    folded, sizes = fold(plain), []
    for side in (64, 32, 96, 128, 320, 48):
        torch.testing.assert_close(folded(x := torch.rand(1, 3, side, side)), plain(x), rtol=1e-3, atol=1e-4)
        del x
        sizes.append(held())
    assert max(sizes) <= 1.05 * sizes[0]
