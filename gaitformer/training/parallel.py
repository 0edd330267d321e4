"""One batch over several processes, with the gradients that one process would get."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gait_kernels.batch_norm.reference import BatchNorm
from gaitformer import distributed
from gaitformer.fusion.matching import is_usual_norm
from gaitformer.models.model import GaitModel


def synchronize_norms(model: GaitModel) -> None:
    """Those that an embedding passes through. Every process runs the classifier's on the whole batch."""
    if model.device.type == "cuda":  # this keeps the parameters and their names
        for owner in {module for module in model.modules() if {*module.children()} & {*model.norms()}}:
            nn.SyncBatchNorm.convert_sync_batchnorm(owner)
    for norm in model.norms():
        if type(norm) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d) and is_usual_norm(norm):
            norm.__class__ = BatchNorm  # SyncBatchNorm refuses a CPU's tensors
        norm.synchronized = True


def average_gradients(network: nn.Module) -> DistributedDataParallel:
    # Under torch.compile, DDP would cut the graph into buckets, between TPA's slots and their readers.
    torch._dynamo.config.optimize_ddp = False
    for parameter in network.parameters():
        if (
            parameter.requires_grad and 1 in parameter.shape
        ):  # DDP compares even the stride of such an axis, and warns
            parameter.register_hook(lambda grad: grad.flatten().view(grad.shape))
    return DistributedDataParallel(network, gradient_as_bucket_view=True)


def whole_batch(own: Tensor, count: int) -> Tensor:
    """Every process's embeddings, in order. Gradients reach its own, scaled so that DDP's mean is a sum."""
    if (size := distributed.size()) == 1:
        return own
    padded = own.new_zeros(-(-count // size), *own.shape[1:])
    padded[: len(own)] = own.detach()
    parts = [torch.empty_like(padded) for _ in range(size)]
    dist.all_gather(parts, padded)
    parts = [part[: len(range(count)[distributed.share(count, rank)])] for rank, part in enumerate(parts)]
    parts[distributed.rank()] = own = own.view_as(own)
    own.register_hook(lambda grad: grad * size)
    return torch.cat(parts)
