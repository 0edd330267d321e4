"""Finds what would make the host wait for a GPU, with or without one."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# A value goes to the host, or decides a shape.
_READS = {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2", "bincount"}


class _Refuser(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        masks = (
            name.startswith("index")
            and isinstance(args[1], list)
            and any(index is not None and index.dtype == torch.bool for index in args[1])
        )
        uploads = name == "lift_fresh" and args[0].ndim > 0  # torch.tensor([...]) copies from pageable memory
        if name in _READS or masks or uploads:
            raise RuntimeError(f"{func} would synchronize")
        return func(*args, **kwargs or {})


@contextmanager
def refuse_host_reads(device):
    if device.type != "cuda":
        with _Refuser():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
