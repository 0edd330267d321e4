"""The loop that embeds sequences in batches. Evaluation, validation, `embed` and `identify` all use it."""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from gait_kernels import uses_triton
from gaitformer.data.sampling import Clips, Sampling, model_input, stack_clips
from gaitformer.errors import InputError
from gaitformer.fusion.agreement import MAX_ERRORS, check_close
from gaitformer.fusion.layers import is_fused
from gaitformer.fusion.report import count_winograd, describe_path, has_fused_operations
from gaitformer.fusion.transform import plain_copy
from gaitformer.inference.embedder import Embedder
from gaitformer.inference.int8 import Int8Embedder
from gaitformer.masks.sequence import Sequence
from gaitformer.models.model import GaitModel
from gaitformer.runtime import distributed
from gaitformer.runtime.cores import in_order
from gaitformer.runtime.devices import DTYPES, cpu_has_bf16, full_precision

_GPU_LOADERS = 2
_BATCH_FRAMES = 8192  # padding included; a longer sequence goes alone


def check_precision(precision: str) -> None:
    if precision not in MAX_ERRORS:
        raise InputError(f"precision must be one of {', '.join(MAX_ERRORS)}, got {precision!r}")


def device_for(device: str | torch.device, precision: str) -> str:
    """The name of the device to embed on. For int8, `auto` is the CPU."""
    check_precision(precision)
    if precision == "int8" and str(device) not in ("auto", "cpu"):
        raise InputError(f"int8 runs on a CPU, not on {device}. On a GPU, use --precision bf16 or fp16")
    return "cpu" if precision == "int8" else str(device)


def plan_batches(lengths: list[int], batch_size: int) -> list[list[int]]:
    """Group the indices of sequences into batches of similar length, which need the least padding."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batches and len(batches[-1]) < min(batch_size, _BATCH_FRAMES // lengths[index]):
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


def _cpu_batch(model: GaitModel) -> int:
    """Return a CPU's batch size: larger for a small folded model, whose time is otherwise Python's."""
    return min(32, max(6, 2**19 // model.largest_map)) if is_fused(model) and model.reach == 0 else 4


class BatchEmbedder:
    """Embeds lists of sequences with one model, sampling and precision.

    With Triton kernels or in less than fp32, the first batch is checked against the plain model in fp32.
    """

    def __init__(
        self, model: GaitModel, sampling: Sampling, batch_size: int | None = None, precision: str = "fp32"
    ) -> None:
        self.embedder = Int8Embedder(model) if precision == "int8" else Embedder(model, DTYPES[precision])
        self.sampling, self.precision, self.shape = sampling, precision, model.retrieval_shape
        self._on_gpu = model.device.type == "cuda"
        self._batch_size = batch_size or (64 if self._on_gpu else _cpu_batch(model))
        self._unchecked = (is_fused(model) and uses_triton(model.device)) or precision != "fp32"
        self._exact = plain_copy(model) if precision == "int8" else self.embedder.model

    @cached_property
    def path(self) -> str:
        """The line that says what computes the embeddings."""
        return describe_path(self.embedder.model, self.precision, "" if self._on_gpu else self._cpu_method())

    def _cpu_method(self) -> str:
        model = self.embedder.model
        if isinstance(self.embedder, Int8Embedder):
            return self.embedder.description
        if self.precision == "bf16" and not cpu_has_bf16():
            return "bf16 is emulated on this processor, and slower than fp32"
        if self.precision != "fp32" or not has_fused_operations(model) or uses_triton(model.device):
            return ""
        count = count_winograd(model)
        return f"{count} convolutions by Winograd's algorithm" if count else "direct convolutions"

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
        expected = _embed(Embedder(plain_copy(self._exact)), clips)
        if expected.isfinite().all():
            what, advice = f"in {self.precision}, this model's embedding", "Run with --precision fp32"
            if self.precision == "fp32":
                what, advice = "the Triton kernels' embedding", "Run without --fused"
            limit = getattr(self.embedder, "limit", MAX_ERRORS[self.precision])
            check_close(what, got, expected, limit, advice)


def _embed(embedder: Embedder, clips: Clips) -> Tensor:
    clips = clips.to(embedder.device)
    with full_precision():
        return embedder(model_input(clips.frames), clips.frame_numbers, clips.lengths).float().cpu()
