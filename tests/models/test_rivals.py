"""GLN, CSTL, 3DLocal, MetaGait and GEINet: their sizes, and each against its description written out."""

import math

import pytest
import torch
import torch.nn.functional as F

from gaitformer.config.files import load_config
from gaitformer.errors import InputError
from gaitformer.models.backbones.gaitgl import GlobalLocalEncoder
from gaitformer.models.backbones.local3d import BODY_PARTS
from gaitformer.models.complexity import count_model
from gaitformer.runs.run import build_model
from gaitformer.training.losses import Objective, triplet_loss
from tests.helpers import relative_error
from tests.models.test_baselines import assert_embeds_as, clip, convolve, model_of, strips
from tests.variants import variant_config


@pytest.mark.parametrize(
    ("preset", "settings", "parameters", "gmac"),
    [
        ("gln-casiab", {}, 8_541_984, 5.53),
        ("gln-casiab", {"model.head": "compact"}, 14_703_904, 5.53),
        ("cstl-casiab", {}, 9_091_360, 6.43),
        ("3dlocal-casiab", {}, 4_264_862, 11.22),
        ("metagait-casiab", {}, 3_132_000, 12.62),
        ("metagait-oumvlp", {}, 95_756_512, 58.64),
        ("geinet-casiab", {}, 23_246_539 + 74 * 1_025, 0.07),
    ],
)
def test_sizes(preset, settings, parameters, gmac):
    counted, macs = count_model(lambda: build_model(load_config(preset, settings)))
    assert counted == parameters and macs / 1e9 == pytest.approx(gmac, abs=0.01)


def with_statistics(model):
    """So that a misplaced norm shows."""
    for norm in model.norms():
        norm.running_mean.normal_(0, 0.1), norm.running_var.uniform_(0.5, 1.5), norm.bias.data.normal_(0, 0.1)
    return model


def test_gln():
    model, frames = model_of("gln"), clip(3)
    (first, second, third), pyramid = model.backbone.stages, model.pyramid
    f1 = convolve(first, frames[:, None])
    f2 = convolve(second, F.max_pool2d(f1, 2))
    m1, m2, m3 = (x.amax(dim=0)[None] for x in (f1, f2, convolve(third, F.max_pool2d(f2, 2))))
    s2 = convolve(pyramid.set_stages[0], F.max_pool2d(m1, 2)) + m2
    s3 = convolve(pyramid.set_stages[1], F.max_pool2d(s2, 2)) + m3

    def doubled(x):
        return x.repeat_interleave(2, dim=2).repeat_interleave(2, dim=3)

    p3 = pyramid.lateral[2](torch.cat([m3, s3], dim=1))
    p2 = pyramid.lateral[1](torch.cat([m2, s2], dim=1)) + doubled(p3)
    p1 = pyramid.lateral[0](torch.cat([m1, m1], dim=1)) + doubled(p2)
    levels = [strips(conv(x)[0]) for conv, x in zip(pyramid.smooth, (p1, p2, p3), strict=True)]
    assert_embeds_as(model, frames, torch.cat(levels))


def test_cstl():
    model, f = with_statistics(model_of("cstl")).context, torch.randn(3, 12, 7, dtype=torch.float64)

    def run(layers, x):
        """On [P, C, T]."""
        return layers(x.flatten(0, 1)[None])[0].unflatten(0, (3, -1))

    def mean(x, gates, dim):
        return (x * gates).sum(dim) / gates.sum(dim)

    a = run(model.first, f)
    s = a + run(model.second, a)
    long = mean(f, run(model.long_gate, f).sigmoid(), 2)[..., None].expand_as(f)
    stack = torch.stack([f, f + s, f + s + long], dim=1)
    u = F.leaky_relu(mean(stack, run(model.scale_gate, stack.flatten(1, 2)).sigmoid().view_as(stack), (1, 3)))
    stack = torch.cat([f, s, long], dim=1)
    scores = run(model.score, stack).sigmoid()
    v = mean(run(model.reduce, stack), scores, 2)
    w = torch.stack([f[part, :, scores[part, 0].argmax()] for part in range(3)])
    assert relative_error(model(f.mT[None])[0, :, 0], torch.cat([u, v, w], dim=1)) < 1e-12


def test_cstl_s_triplet_loss_sees_the_embedding_and_its_classifier_the_scored_mean():
    config, model = variant_config("cstl", loss__label_smoothing=0), model_of("cstl").train()
    head, tokens, labels = model.head, torch.randn(4, 3, 1, 36).double(), torch.tensor([0, 0, 1, 1])
    losses = Objective(config.loss, model)(model, head(tokens).flatten(1, 2), labels)
    scored = F.batch_norm(tokens[:, :, 0, 12:24].flatten(1), None, None, training=True).view(12, 12)
    expected = F.cross_entropy(scored @ head.classifier_weight.T, labels.repeat_interleave(3))
    torch.testing.assert_close(losses["cross-entropy"], expected)
    torch.testing.assert_close(losses["triplet"], triplet_loss(head.eval()(tokens), labels, 0.2)[0])


def test_cstl_s_head_says_what_it_needs():
    with pytest.raises(InputError, match=r"model\.head cstl: it needs .* model\.temporal cstl"):
        build_model(load_config("cstl-casiab", {"model.temporal": "max"}))


@pytest.mark.parametrize("steps", [1, 9])
def test_3dlocal(steps):
    model, frames = with_statistics(model_of("3dlocal")), clip(steps)
    first, second, third = model.backbone.frames.stages
    f2 = F.max_pool2d(convolve(second, F.max_pool2d(convolve(first, frames[:, None]), 2)), 2)
    f2, f3 = (x.transpose(0, 1)[None] for x in (f2, convolve(third, f2)))

    def gaussians(centre, step, variance, count, size):
        places = [centre + (i - count / 2) * step for i in range(count)]
        powers = [[-((j - x) ** 2) / (2 * variance) for j in range(size)] for x in places]
        return torch.tensor(powers, dtype=torch.float64).softmax(dim=1)

    results = [f3]
    for (h, w, x, y), rows, branch in zip(
        BODY_PARTS.values(), (6, 9, 11, 11, 13, 13), model.backbone.branches.values(), strict=True
    ):
        layers = branch.locate
        found = layers[10:12](F.max_pool3d(layers[3:9](F.max_pool3d(layers[:2](f3), 3, 2, 1)), 3, 2, 1))
        a = [None, *layers[13:](F.adaptive_max_pool3d(found, 2).flatten(1))[0].tolist()]
        variance, step = 0.1 * math.exp(a[4]), math.exp(a[6]) * w / 11
        part = torch.einsum(
            "st,ih,jw,ncthw->ncsij",
            gaussians((1 + math.tanh(a[1])) * steps / 2, 0.4 * math.exp(a[5]), variance, steps, steps),
            gaussians(16 * y + math.tanh(a[3]) * h / 2, step, variance, rows, 16),
            gaussians(11 * x + math.tanh(a[2]) * w / 2, step, variance, 11, 11),
            f2 / (1 + math.exp(-a[7])),
        )
        results.append(branch.convolve(F.pad(part, (0, 0, (16 - rows) // 2, (17 - rows) // 2))))
    expected = model.backbone.join(torch.cat(results, dim=1)).relu().transpose(1, 2)
    assert relative_error(model.backbone(frames[None]), expected) < 1e-12


def test_metagait():
    backbone, inputs = model_of("metagait").backbone, (clip(7)[None], torch.arange(7)[None])
    gate, maps = backbone.gate, GlobalLocalEncoder.forward(backbone, *inputs).values[0]
    m = maps.mean(dim=(0, 2, 3))
    g1 = (gate.whole[2].weight @ F.leaky_relu(gate.whole[0].weight @ m)).sigmoid()
    scales = gate.scales[1](gate.scales[0](m)).sigmoid().repeat_interleave(6).view(3, 12)
    weights = (gate.mixing * scales) @ m
    g2 = sum(x * conv(m[None])[0].sigmoid() for x, conv in zip(weights, gate.local, strict=True))
    assert relative_error(backbone(*inputs).values[0], maps * (g1 + g2)[:, None, None]) < 1e-12


def test_geinet():
    model, frames = model_of("geinet"), 100 * clip(3)  # large enough for the response norm to matter
    first, second, linear = (model.backbone.layers[index] for index in (0, 4, 9))
    x = F.interpolate(frames.mean(dim=0)[None, None], scale_factor=2, mode="bilinear")
    x = F.local_response_norm(F.max_pool2d(first(x).relu(), 2), 5, alpha=1e-4, beta=0.75)
    x = F.local_response_norm(F.max_pool2d(second(x).relu(), 3, 2), 5, alpha=1e-4, beta=0.75)
    assert relative_error(model(frames[None])[0], linear(x.flatten(1))) < 1e-12
