"""Run by test_distributed.py, alone and under torchrun: `python -m tests.training.worker DATA OUT`.

One launch does all the work, since starting a process takes longer than any of it.
"""

import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
from safetensors.torch import save_file

from gait_kernels import without_triton
from gaitformer import evaluate
from gaitformer.errors import GaitFormerError
from gaitformer.runtime import distributed
from gaitformer.training.batches import draw_batch
from gaitformer.training.loop import Job, run_job
from gaitformer.training.samplers import build_sampler
from gaitformer.training.starting import initial_model
from gaitformer.training.step import Stepper
from tests.helpers import read_subjects, tiny_config
from tests.variants import variant_config

CPU = torch.device("cpu")
# fused, in Triton, micro_batch, and the model if it is not GaitFormer
STEPS = {
    "reference": (False, False, 0),
    "fused": (True, False, 0),
    "triton": (True, True, 0),
    "chunks": (True, False, 2),
    "recipe": (True, False, 2, "recipe"),  # pairs, and a norm that the losses and the embedding share
    "gaitgl": (True, False, 0, "gaitgl-tpa"),  # its norm is in the head
}


def one_step(sequences, fused, triton, micro_batch, variant="full"):
    """9 clips, so that two processes get unequal shares."""
    sizes = {
        "batch__subjects": 3,
        "batch__sequences": 3,
        "batch__frames": 1 if triton else 4,
        "model__blocks": 1,
    }
    config, dtype = (
        variant_config(variant, micro_batch=micro_batch, augment__rotate=0.5, **sizes),
        torch.float32 if triton else torch.float64,
    )
    model = initial_model(config, fused).to(dtype)
    model.backbone.train(not micro_batch)
    batch = draw_batch(build_sampler(config, sequences), config, 1, CPU)
    with nullcontext() if triton else without_triton():
        loss = Stepper(model, config, dtype).gradients(batch._replace(frames=batch.frames.to(dtype)))["loss"]
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    statistics = torch.cat([buffer.flatten() for name, buffer in model.named_buffers() if "running" in name])
    return {"loss": loss.detach(), "gradient": gradient, "statistics": statistics}


def stop_and_resume(sequences, out):
    """The last process alone gets the signal."""
    config = tiny_config(steps=5, model__blocks=1, validation__subjects=2, validation__every=2)
    run_job(config, sequences, Job(out / "unbroken", True, CPU))
    update, calls = Stepper.update, []

    def interrupted(*arguments):
        calls.append(update(*arguments))
        if len(calls) == 3 and distributed.rank() == distributed.size() - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    Stepper.update = interrupted
    messages = []
    for folder, resume in (("stopped", False), ("stopped", True), ("unbroken", False)):
        try:
            run_job(config, sequences, Job(out / folder, True, CPU, resume=resume))
        except GaitFormerError as error:
            messages.append(str(error))
    Stepper.update = update
    (out / f"messages-{distributed.rank()}").write_text("\n".join(messages))


def main(data, out, run):
    sequences = read_subjects(data, "1-4")
    with distributed.join("cpu"):
        names = [name for name in STEPS if name != "triton" or "TRITON_INTERPRET" in os.environ]
        results = {}
        for name in names:
            results |= {f"{name} {key}": x for key, x in one_step(sequences, *STEPS[name]).items()}
        save_file(results, out / f"step-{distributed.rank()}")
        with without_triton():
            stop_and_resume(sequences, out)
            files = {"json": out / "eval.json", "embeddings": out / "eval.npz"}
            evaluate(run, data, subjects="5", all_frames=True, fused=True, device="cpu", **files)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
