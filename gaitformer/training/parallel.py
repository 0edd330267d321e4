"""One batch over several processes, with the gradients that one process would get."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gait_kernels.backbone.batch_norm.reference import BatchNorm
from gaitformer.fusion.matching import is_usual_norm
from gaitformer.models.model import GaitModel
from gaitformer.runtime import distributed


def synchronize_norms(model: GaitModel) -> None:
    """Make the norms use all processes' statistics. The classifier's norms see the whole batch anyway."""
    if model.device.type == "cuda":  # this keeps the parameters and their names
        for owner in {module for module in model.modules() if {*module.children()} & {*model.norms()}}:
            nn.SyncBatchNorm.convert_sync_batchnorm(owner)
    for norm in model.norms():
        if type(norm) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d) and is_usual_norm(norm):
            norm.__class__ = BatchNorm  # SyncBatchNorm refuses a CPU's tensors
        norm.synchronized = True


def average_gradients(network: nn.Module) -> DistributedDataParallel:
    """Wrap the network so that its gradients are averaged over the processes."""
    for parameter in network.parameters():
        # DDP compares even the stride of an axis of length 1, and warns if it differs.
        if parameter.requires_grad and 1 in parameter.shape:
            parameter.register_hook(lambda grad: grad.flatten().view(grad.shape))
    return _WholeGraph(network, gradient_as_bucket_view=True)


class _WholeGraph(DistributedDataParallel):
    """Keeps torch.compile from cutting the graph into DDP's buckets, which would split the fused TPA."""

    def forward(self, *inputs: Any, **options: Any) -> Any:
        with torch._dynamo.config.patch(optimize_ddp=False):
            return super().forward(*inputs, **options)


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
