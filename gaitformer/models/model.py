"""Every gait model here: a backbone, pooling into body parts, a temporal module and a head."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves, tree_map

from gait_kernels.clips import check_clips, check_lengths, fill_padding
from gaitformer.config.model import FRAME_HEIGHT, FRAME_WIDTH, ModelConfig
from gaitformer.errors import InputError, is_out_of_memory
from gaitformer.models import chunks
from gaitformer.models.layers import Bands, Peak, Steps
from gaitformer.models.pairs import with_partners
from gaitformer.models.temporal.maximum import Maximum
from gaitformer.registry import asked_for, lookup
from gaitformer.runtime.profiling import stage

_TIMING = "frame_numbers lengths"  # what a backbone or a temporal module can ask for beside its input
_DRY_FRAMES, _DRY_STEPS = 9, 30


class GaitModel(nn.Module):
    """The parts that a config names, joined. Their sizes come from running each once on an empty clip.

    docs/extending.md says what each part takes and returns, and what a backbone can declare of itself.

    Attributes:
        parts: The number of body parts (P).
        token_shape: (P, K, C), what the head gets of a clip.
        embedding_shape: (P * K, D), for K tokens a part.
        chunk_elements: In inference, the most elements that a chunk's largest tensor has.
        cpu_chunk_elements: A further limit on a CPU, to keep the chunks in its cache.
    """

    chunk_elements = cpu_chunk_elements = 2**28

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, chosen = config, config.parts
        with self._building("backbone"):
            self.backbone = chosen["backbone"].build()
            self._backbone_takes, self.peak = asked_for(self.backbone, _TIMING, inputs=1), Peak()
            self._pool = self._attach("pool", getattr(self.backbone, "pooling", Bands)(config.bands))
            features = self._dry_features()
        _, self.parts, _, channels = features.shape
        with self._building("temporal"):
            temporal = chosen["temporal"].build(channels=channels, parts=self.parts, period=config.period)
            self._temporal = self._attach("over_time", temporal)
            self._temporal_takes = asked_for(temporal, _TIMING, inputs=1)
            with _dry(self):
                steps = features[:, :, :1].expand(-1, -1, _DRY_STEPS, -1).contiguous()
                tokens = self.aggregate(Steps(steps, torch.arange(_DRY_STEPS)[None], None))
                _expect(tokens, (4,), "[N, P, K, C]")
        self.parts, self.token_shape = tokens.shape[1], tuple(tokens.shape[1:])
        with self._building("head"):
            self.head = chosen["head"].build(
                parts=self.parts, channels=tokens.shape[3], classes=config.classes
            )
            with _dry(self):
                self.embedding_shape = tuple(
                    _expect(self.head(tokens), (4,), "[N, P, K, D]").flatten(1, 2).shape[1:]
                )

    def forward(
        self, frames: Tensor, frame_numbers: Tensor | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        """Embed a batch of clips.

        Args:
            frames: [N, T, 64, 44] silhouettes in 0..1. With `model.motion_gap`, each is paired with a later
                one of its clip. Training brings the partners itself, as [N, T, 2, 64, 44].
            frame_numbers: [N, T] integers that never decrease. By default 0, 1, 2, ...
            lengths: [N], the frames before each clip's padding, which may hold anything.

        Returns:
            Embeddings [N, P * K, D].
        """
        clips = self._checked(frames, frame_numbers, lengths)
        if clips.lengths is not None and not self.takes_padding:
            return torch.cat([self._embed(clip) for clip in chunks.singly(clips)])
        return self._embed(clips)

    def _embed(self, clips: Steps) -> Tensor:
        with stage("backbone"):
            features = self.encode(*clips)
        with stage("temporal"):
            tokens = self.aggregate(features)
        with stage("head"):
            embeddings = self.head(tokens).flatten(1, 2)
            return _joined(embeddings) if self.config.metric == "cosine" and not self.training else embeddings

    def encode(self, frames: Tensor, frame_numbers: Tensor, lengths: Tensor | None = None) -> Steps:
        """The features of each body part at each step of time, [N, P, T, C]."""
        clips, most = Steps(frames, frame_numbers, lengths), self._chunk_limit(frames) // self.largest_map
        if not _in_chunks(self.backbone, frames.shape[0] * frames.shape[1], most):
            return self._features(*self._prepared(clips))
        if frames.shape[1] <= most or self.reach is None:
            return chunks.join([self._features(*self._prepared(x)) for x in chunks.groups(clips, most)])
        return chunks.join([self._encode_long(self._prepared(clip), most) for clip in chunks.singly(clips)])

    def _prepared(self, clips: Steps) -> Steps:
        """Return whole clips as the backbone takes them: with zeros for padding, and in pairs if it asks."""
        frames = fill_padding(clips.values[:, None], clips.lengths)[:, 0]
        if self.config.motion_gap and frames.ndim == 4:
            frames = with_partners(frames, clips.frame_numbers, self.config.motion_gap, clips.lengths)
        return Steps(frames, *clips[1:])

    def aggregate(self, steps: Steps) -> Tensor:
        """Features [N, P, T, C] -> tokens [N, P, K, C]."""
        temporal, timing = self.temporal, _timing(steps, self._temporal_takes)
        most = self._chunk_limit(steps.values)
        if getattr(temporal, "takes_parts_alone", False) and _in_chunks(temporal, steps.values.numel(), most):
            return chunks.over_parts(lambda x: temporal(x, **timing), steps.values, most)
        return temporal(steps.values, **timing)

    def _chunk_limit(self, x: Tensor) -> int:
        return min(self.chunk_elements, self.cpu_chunk_elements) if x.is_cpu else self.chunk_elements

    def _features(self, frames: Tensor, frame_numbers: Tensor, lengths: Tensor | None) -> Steps:
        return self._pooled(self._maps(Steps(frames, frame_numbers, lengths)))

    def _maps(self, clips: Steps, kept: slice | None = None) -> Steps:
        """The backbone's output. It may be a list of maps, for the backbone's own pooling to join."""
        output = self.backbone(clips.values, **_timing(clips, self._backbone_takes))
        maps: Any
        maps, numbers, lengths = output if isinstance(output, Steps) else (output, *clips[1:])
        if not (torch.is_tensor(maps) or isinstance(maps, list | tuple)):
            raise InputError(f"it must return maps [N, T, C, H, W], and returned a {type(maps).__name__}")
        if kept:
            maps, numbers = tree_map(lambda x: x[:, kept], maps), numbers[:, kept]
        if not self._max_first():
            return Steps(maps, numbers, lengths)
        return Steps(tree_map(lambda x: self.peak(x, lengths), maps), numbers[:, :1], None)

    def _pooled(self, maps: Steps) -> Steps:
        is_pooled = isinstance(maps.values, Tensor) and maps.values.ndim == 4
        return maps if is_pooled else Steps(getattr(self, self._pool)(maps.values), *maps[1:])

    def _encode_long(self, clip: Steps, most: int) -> Steps:
        stretches = chunks.stretches(clip, most, self.reach or 0, getattr(self.backbone, "time_stride", 1))
        maps = (self._maps(*stretch) for stretch in stretches)
        if self._max_first():
            peaks, numbers, _ = next(maps)
            for later in maps:
                peaks = tree_map(torch.maximum, peaks, later.values)
            return self._pooled(Steps(peaks, numbers, None))
        features, all_numbers, _ = zip(*map(self._pooled, maps), strict=True)
        return Steps(torch.cat(features, dim=2), torch.cat(all_numbers, dim=1), None)

    def _max_first(self) -> bool:
        temporal = getattr(self, getattr(self, "_temporal", ""), None)  # the first dry run comes before it
        return getattr(self.backbone, "max_before_bands", False) and temporal.__class__ is Maximum

    def _checked(self, frames: Tensor, frame_numbers: Tensor | None, lengths: Tensor | None) -> Steps:
        pair = (2,) if self.config.motion_gap and frames.ndim == 5 else ()
        if frames.shape[2:] != (*pair, FRAME_HEIGHT, FRAME_WIDTH) or not frames.is_floating_point():
            raise ValueError(
                f"expected floats in 0..1 of shape [N, T, {FRAME_HEIGHT}, {FRAME_WIDTH}], "
                f"got {frames.dtype} {list(frames.shape)}"
            )
        check_clips(frames[:, None, :, 0].flatten(3), frame_numbers, lengths)
        if frame_numbers is None:
            frame_numbers = torch.arange(frames.shape[1], device=frames.device).expand(frames.shape[:2])
        if lengths is None:
            return Steps(frames, frame_numbers, None)
        check_lengths(lengths, frames.shape[1])
        if self._learning():
            _refuse_padding(lengths, frames.shape[1])
            return Steps(frames, frame_numbers, None)
        return Steps(frames, frame_numbers, lengths)

    @property
    def temporal(self) -> nn.Module:
        """The temporal module. It is stored under its class's `key`: TPA is also `model.tpa`."""
        return getattr(self, self._temporal)

    @property
    def retrieval_shape(self) -> tuple[int, ...]:
        """An embedding's shape in evaluation mode: `embedding_shape`, or one part for the cosine metric."""
        return (
            (1, math.prod(self.embedding_shape)) if self.config.metric == "cosine" else self.embedding_shape
        )

    @property
    def reach(self) -> int | None:
        """How many steps to either side a step of the backbone's output depends on, if it has said so."""
        return getattr(self.backbone, "reach", None)

    @property
    def takes_padding(self) -> bool:
        """Whether the parts keep padding out of their results. If not, padded clips go through singly."""
        return (self.reach == 0 or "lengths" in self._backbone_takes) and "lengths" in self._temporal_takes

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def description(self) -> str:
        """The model in words, such as "GaitFormer with TAM and AFPE"."""
        others = [f"the {slot} {name}, " for slot, name in self.config.replaced.items() if slot != "temporal"]
        temporal = getattr(self.temporal, "description", self.config.parts["temporal"].name)
        architecture = lookup("architecture", self.config.architecture)
        return f"{getattr(architecture, 'title', architecture.__name__)} with {''.join(others)}{temporal}"

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def loss_parameters(self) -> list[nn.Parameter]:
        """The head's parameters that only a loss uses, such as the classifier."""
        return getattr(getattr(self, "head", None), "loss_parameters", list)()

    def norms(self) -> list[Any]:
        """The batch norms that an embedding passes through."""
        unseen = self.loss_parameters()
        norms = (module for module in self.modules() if isinstance(module, _BatchNorm))
        return [norm for norm in norms if not any(norm.weight is parameter for parameter in unseen)]

    def _learning(self) -> bool:
        norms = self.norms()
        return any(norm.training for norm in norms) if norms else self.training

    def _attach(self, slot: str, module: nn.Module) -> str:
        self.add_module(name := getattr(module, "key", slot), module)
        return name

    def _dry_features(self) -> Tensor:
        """Run the backbone on an empty clip, and return its features. This also sets `largest_map`."""
        count, sizes = 1 if self.reach == 0 else _DRY_FRAMES, [FRAME_HEIGHT * FRAME_WIDTH]

        def note_size(_: nn.Module, __: Any, output: Any) -> None:
            sizes.extend(x.numel() // count for x in tree_leaves(output) if isinstance(x, Tensor))

        hooks = [module.register_forward_hook(note_size) for module in self.backbone.modules()]
        with _dry(self):
            clip = torch.zeros(1, count, FRAME_HEIGHT, FRAME_WIDTH)
            maps = self._maps(Steps(clip, torch.arange(count)[None], None))
            for values in tree_leaves(maps.values):
                _expect(values, (4, 5), "maps [N, T, C, H, W]")
            features, numbers, _ = self._pooled(maps)
        for hook in hooks:
            hook.remove()
        if features.shape[0] != 1 or features.shape[2] not in (1, numbers.shape[1]):
            raise InputError(
                f"for 1 clip of {count} frames it returned {list(tree_leaves(maps.values)[0].shape)}. "
                "Return maps [N, T, C, H, W] or, if T changes, gaitformer.Steps(maps, frame_numbers, lengths)"
            )
        self.largest_map = max(sizes)
        return features

    @contextmanager
    def _building(self, slot: str) -> Iterator[None]:
        """Names the part whose settings or shapes are at fault."""
        try:
            yield
        except (ValueError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"model.{slot} {self.config.parts[slot].name}: {error}") from error


def _in_chunks(part: nn.Module, size: int, most: int) -> bool:
    """Whether to run a part in chunks: only in inference, and not while a graph is traced."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or size <= most:
        return False
    return not any(module.training for module in part.modules())


@contextmanager
def _dry(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    with torch.no_grad():
        model.eval()
        yield
    for module, mode in modes.items():
        module.training = mode


def _expect(output: Any, ranks: tuple[int, ...], shape: str) -> Tensor:
    if not isinstance(output, Tensor) or output.ndim not in ranks:
        raise InputError(f"it must return {shape}, not {list(getattr(output, 'shape', [])) or type(output)}")
    return output


def _timing(steps: Steps, asked: set[str]) -> dict[str, Tensor | None]:
    timing = {"frame_numbers": steps.frame_numbers, "lengths": steps.lengths}
    return {name: x for name, x in timing.items() if name in asked}


def _joined(embeddings: Tensor) -> Tensor:
    """[N, P, D] -> unit vectors [N, 1, P D], whose squared distance is 2 - 2 x the parts' mean cosine."""
    return F.normalize(embeddings, dim=2).flatten(1)[:, None] * embeddings.shape[1] ** -0.5


def _refuse_padding(lengths: Tensor, steps: int) -> None:
    message = "training takes no padding, which would enter batch norm's statistics: call model.eval() first"
    if torch.compiler.is_compiling():
        torch._assert_async((lengths >= steps).all(), message)
    elif (lengths < steps).any():
        raise ValueError(message)
