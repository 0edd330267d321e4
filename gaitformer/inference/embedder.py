"""A trained model made ready for inference."""

import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gaitformer.errors import CannotCapture
from gaitformer.fusion.agreement import check_close
from gaitformer.fusion.layers import is_fused, replay_obstacle
from gaitformer.fusion.transform import fold, frozen_copy
from gaitformer.models.model import GaitModel
from gaitformer.runtime import graphs
from gaitformer.runtime.devices import autocast

GRAPH_FRAMES = 512  # in a larger batch, the GPU's work outlasts the launches that a graph saves
_REMEMBERED_SHAPES = 8

Inputs = tuple[Tensor | None, ...]


class Embedder:
    """Embeds as `model` does in evaluation mode, from a copy of its weights as they are now.

    A fused model is folded. On a GPU, its batches of up to 512 frames are replayed as CUDA graphs once their
    shape has come before. A model that cannot be captured runs plainly, with a warning. Use it from one
    thread at a time.

    Args:
        model: A gait model, fused or not.
        dtype: What the network computes in.

    Example:
        embeddings = gaitformer.Embedder(model, torch.bfloat16)(frames)  # [N, T, 64, 44] -> [N, P * K, D]
    """

    def __init__(self, model: GaitModel, dtype: torch.dtype = torch.float32) -> None:
        self.model = fold(model) if is_fused(model) else frozen_copy(model)
        self.device, self.dtype = model.device, dtype
        if dtype.itemsize == 2:
            self.model.cpu_chunk_elements *= 2  # the cache holds twice as many
        self.uses_graphs = is_fused(model) and graphs.has_graphs(self.device)
        self._graphs: OrderedDict[Any, Graph | None] = OrderedDict()

    def __call__(
        self, frames: Tensor, frame_numbers: Tensor | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        """frames [N, T, 64, 44] in 0..1, frame_numbers [N, T], lengths [N] -> embeddings [N, P * K, D]."""
        inputs = (frames, frame_numbers, lengths)
        looks_at_lengths = lengths is not None and not self.model.takes_padding  # on the host
        if looks_at_lengths or not (self.uses_graphs and 0 < frames.shape[:2].numel() <= GRAPH_FRAMES):
            return self._embed(*inputs)
        shape = tuple(None if x is None else (x.shape, x.dtype, x.device) for x in inputs)
        graph = None
        if shape in self._graphs:
            try:
                recorded = self._graphs.pop(shape) or self._record(inputs)
            except CannotCapture as error:
                warnings.warn(f"The model runs without CUDA graphs, since {error}.", stacklevel=2)
                self.uses_graphs = False
                return self._embed(*inputs)
            graph = recorded if recorded.checked else None
        embeddings = graph.replay(inputs) if graph else self._embed(*inputs)
        self._graphs[shape] = graph
        if len(self._graphs) > _REMEMBERED_SHAPES:
            self._graphs.popitem(last=False)
        return embeddings

    def _record(self, inputs: Inputs) -> "Graph":
        if reason := replay_obstacle(self.model):
            raise CannotCapture(reason)
        return Graph(self._embed, inputs, self.device)

    def _embed(self, *inputs: Any) -> Tensor:
        # Autocast's cache would hand a graph a cast weight that is freed later.
        with torch.inference_mode(False), torch.no_grad(), autocast(self.device, self.dtype, cache=False):
            return self.model(*inputs)


class Graph:
    """`function` for inputs of one shape, recorded once. Its first replay must equal a plain call.

    Where the plain call's result is not finite, nothing can be compared, and the graph is not `checked`.
    """

    def __init__(self, function: Callable[..., Tensor], inputs: Inputs, device: torch.device) -> None:
        with torch.inference_mode(False):  # an inference tensor could not be refilled outside that mode
            self._inputs = [None if x is None else x.detach().clone() for x in inputs]
            expected = function(*self._inputs)
            self._output, self._launch = graphs.capture(lambda: function(*self._inputs), device)
        self.checked = bool(expected.isfinite().all())
        if self.checked:
            limit = 16 * torch.finfo(expected.dtype).eps
            check_close(
                "a CUDA graph's replay", self.replay(inputs), expected, limit, "Embed without --fused"
            )

    @torch.no_grad()
    def replay(self, inputs: Inputs) -> Tensor:
        for own, given in zip(self._inputs, inputs, strict=True):
            if own is not None and given is not None:
                own.copy_(given)
        self._launch()
        return self._output.clone()
