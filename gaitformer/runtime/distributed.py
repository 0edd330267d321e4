"""Several processes under torchrun. Without it, everything here is that of a single process."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gaitformer.errors import GaitFormerError, InputError, Stopped
from gaitformer.runtime.devices import pick_device

Result = TypeVar("Result")

_PATIENCE = timedelta(hours=1)  # the others wait while the first process saves, or scores a validation


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@contextmanager
def join(device_name: str) -> Iterator[torch.device]:
    """Join torchrun's other processes, if any, and yield this one's device. Only the first prints."""
    from gaitformer.runtime.console import console  # a training step needs torch alone

    device = pick_device(device_name)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield device
        return
    if device.type == "cuda":
        local = int(os.environ["LOCAL_RANK"])
        if device.index is not None or local >= torch.cuda.device_count():
            raise InputError(
                f"each process takes the GPU of its local rank ({local} of {torch.cuda.device_count()}): "
                "start one for each GPU, and choose GPUs with CUDA_VISIBLE_DEVICES"
            )
        torch.cuda.set_device(device := torch.device("cuda", local))
    # Flags and messages go through gloo on a GPU too, so that they never wait for it.
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    console.quiet = rank() > 0
    try:
        console.print(f"{size()} processes, over {'NCCL' if device.type == 'cuda' else 'gloo'}.")
        yield device
        dist.destroy_process_group()
    except Stopped:  # by all together. After any other error, taking leave could wait for ever
        dist.destroy_process_group()
        raise
    finally:
        console.quiet = False


def share(count: int, of_rank: int | None = None) -> slice:
    """One process's part of `count` things. Parts differ in size by at most one."""
    own = rank() if of_rank is None else of_rank
    return slice(own * count // size(), (own + 1) * count // size())


def gather(value: Any) -> list[Any]:
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values


def largest(value: int) -> int:
    if size() == 1:
        return value
    dist.all_reduce(tensor := torch.tensor(value), dist.ReduceOp.MAX)
    return int(tensor)


def on_first(work: Callable[[], Result]) -> Result | None:
    """Run `work` in the first process alone. If it fails, all fail, and none is left waiting."""
    result, failure = None, None
    try:
        result = work() if rank() == 0 else None
    except (GaitFormerError, OSError) as error:
        failure = error
    message = gather(failure and str(failure))[0]
    if failure:
        raise failure
    if message is not None:
        raise GaitFormerError(message)
    return result
