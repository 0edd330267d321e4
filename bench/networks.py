"""TPA and the whole model."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bench.work import Contender, Setup, Work, as_contender, forward_backward, is_fused, join
from gaitformer.config.model import FRAME_HEIGHT, FRAME_WIDTH
from gaitformer.devices import autocast
from gaitformer.models.embedder import Embedder
from gaitformer.models.gaitformer import GaitFormer
from gaitformer.training.agreement import Results
from gaitformer.training.step import Batch, Stepper

LEARNING_RATE = 1e-5


def tpa(setup: Setup, contender: Contender) -> Work:
    model = GaitFormer(replace(setup.operations.model, classes=1), is_fused(contender))
    assert model.tpa is not None
    module = setup.place(model.tpa)
    function, features, numbers = (
        as_contender(contender, module),
        setup.features(),
        setup.frame_numbers(setup.clips),
    )

    def forward() -> Tensor:
        with autocast(setup.device, setup.dtype):
            return function(features[:], numbers)  # a view: the MAC counter cannot follow a leaf

    leaves = {"features": [features], "weights": list[Tensor](module.parameters())}
    return forward_backward(forward, leaves, [setup.features(1).detach().to(setup.weight_dtype)])


def model_and_batch(
    setup: Setup, contender: Contender, classes: int | None = None
) -> tuple[GaitFormer, Batch]:
    clips, config = setup.model_clips, setup.whole.model
    frames = torch.rand(clips, setup.steps, FRAME_HEIGHT, FRAME_WIDTH, device=setup.device) < 0.3
    per_subject = max(1, min(setup.whole.batch.sequences, clips // 2))
    labels = torch.arange(clips, device=setup.device) // per_subject % config.classes
    batch = Batch(frames.to(setup.weight_dtype), setup.frame_numbers(clips), labels)
    model = GaitFormer(replace(config, classes=classes or config.classes), is_fused(contender))
    return setup.place(model), batch


def training_step(setup: Setup, contender: Contender) -> Work:
    model, batch = model_and_batch(setup, contender)
    stepper = Stepper(model, setup.whole, setup.dtype)
    stepper.network = as_contender(contender, model)

    def run() -> None:
        stepper.gradients(batch)
        stepper.update(LEARNING_RATE)

    def results() -> Results:
        loss = stepper.losses(*batch)["loss"]
        gradients = join(torch.autograd.grad(loss, list(model.parameters())))
        return {"the loss": loss.detach(), "the gradient of the weights": gradients}

    return Work(run, results)


def embedding(setup: Setup, contender: Contender, **compile_options: Any) -> Work:
    model, batch = model_and_batch(setup, contender, classes=1)
    embedder: Any = Embedder(model, setup.dtype)
    embedder.uses_graphs &= contender == "fused"
    embedder.model = as_contender(contender, embedder.model, **compile_options)

    def run() -> Results:
        return {"the embeddings": embedder(batch.frames, batch.frame_numbers).clone()}

    return Work(run, run)


def one_clip(setup: Setup, contender: Contender) -> Work:
    """The compiled rival gets CUDA graphs too."""
    mode = "reduce-overhead" if setup.device.type == "cuda" else "default"
    return embedding(replace(setup, model_clips=1), contender, mode=mode)
