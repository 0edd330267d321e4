"""The loop that embeds sequences in batches. Evaluation, validation, `embed` and `identify` all use it."""

from collections.abc import Callable, Generator
from contextlib import closing

import torch
import torch.distributed as dist
from torch import Tensor

from gait_kernels import uses_triton, without_triton
from gaitformer import distributed
from gaitformer.data.sampling import Clips, Sampling, model_input, stack_clips
from gaitformer.data.sequence import Sequence
from gaitformer.data.source import in_order
from gaitformer.devices import DTYPES, full_precision
from gaitformer.fusion.agreement import MAX_ERRORS, check_close
from gaitformer.fusion.embedder import Embedder
from gaitformer.fusion.transform import is_fused
from gaitformer.models.model import GaitModel

_GPU_LOADERS = 2
_BATCH_FRAMES = 8192  # padding included; a longer sequence goes alone


def plan_batches(lengths: list[int], batch_size: int) -> list[list[int]]:
    """Group the indices of sequences into batches of similar length, which need the least padding."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batches and len(batches[-1]) < min(batch_size, _BATCH_FRAMES // lengths[index]):
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


class BatchEmbedder:
    """Embeds lists of sequences with one model, sampling and precision.

    With Triton kernels or in 16 bits, the first batch is checked against PyTorch's operations in fp32.
    """

    def __init__(
        self, model: GaitModel, sampling: Sampling, batch_size: int | None = None, precision: str = "fp32"
    ) -> None:
        self.embedder, self.sampling, self.precision = Embedder(model, DTYPES[precision]), sampling, precision
        self.shape = model.retrieval_shape
        self._on_gpu = model.device.type == "cuda"
        self._batch_size = batch_size or (64 if self._on_gpu else 4)
        self._unchecked = (is_fused(model) and uses_triton(model.device)) or precision != "fp32"

    def __call__(
        self, sequences: list[Sequence], advance: Callable[[int], None] | None = None, shared: bool = False
    ) -> Tensor:
        """Return the embeddings [N, parts, dim], in fp32 on the CPU and in the order of `sequences`.

        Args:
            advance: Is told how many more sequences are done, for a progress bar.
            shared: Under torchrun, let the processes take turns at the batches. The first process gets all
                the embeddings, and the others an empty tensor.
        """
        rank, size = (distributed.rank(), distributed.size()) if shared else (0, 1)
        batches = plan_batches([self.sampling.count(len(x.frames)) for x in sequences], self._batch_size)
        embeddings = torch.empty(0 if rank else len(sequences), *self.shape)
        with closing(self._load(sequences, batches[rank::size])) as loaded:
            for turn, clips in enumerate(loaded):
                values = self._embed_checked(clips)
                if rank:
                    dist.send(values.contiguous(), 0)
                    continue
                for sender, batch in enumerate(batches[turn * size : (turn + 1) * size]):
                    if sender:
                        dist.recv(values := torch.empty(len(batch), *self.shape), sender)
                    embeddings[batch] = values
                    if advance:
                        advance(len(batch))
        return embeddings

    def _load(self, sequences: list[Sequence], batches: list[list[int]]) -> Generator[Clips, None, None]:
        """Sample and stack each batch's frames. While a GPU works on one batch, threads load the next."""

        def load(index: int) -> Clips:
            batch = [sequences[member] for member in batches[index]]
            return stack_clips(batch, [self.sampling.indices(len(x.frames)) for x in batch])

        order = range(len(batches))
        yield from in_order(load, order, _GPU_LOADERS) if self._on_gpu else map(load, order)

    def _embed_checked(self, clips: Clips) -> Tensor:
        embeddings = _embed(self.embedder, clips)
        # fp16 can overflow in any batch, not only in the first.
        if self._unchecked or (self.precision != "fp32" and not embeddings.isfinite().all()):
            self._check(clips, embeddings)
            self._unchecked = False
        return embeddings

    def _check(self, clips: Clips, got: Tensor) -> None:
        with without_triton():
            expected = _embed(Embedder(self.embedder.model), clips)
        if expected.isfinite().all():
            what, advice = f"in {self.precision}, this model's embedding", "Run with --precision fp32"
            if self.precision == "fp32":
                what, advice = "the Triton kernels' embedding", "Run without --fused"
            check_close(what, got, expected, MAX_ERRORS[self.precision], advice)


def _embed(embedder: Embedder, clips: Clips) -> Tensor:
    clips = clips.to(embedder.device)
    with full_precision():
        return embedder(model_input(clips.frames), clips.frame_numbers, clips.lengths).float().cpu()
