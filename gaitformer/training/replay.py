"""Replays the whole training step as a CUDA graph, once that has been seen to equal an ordinary step.

The first step is ordinary, and makes the optimiser's state. The second is ordinary too, and shows whether a
step sets attributes, which a replay would not. The third is taken both ways from the same state.
The graph is recorded with another batch and another rate, so the comparison also shows that those reach it.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import optimizer as torch_optimizer

from gaitformer.errors import CannotCapture, Disagreement
from gaitformer.fusion.agreement import check_close
from gaitformer.fusion.layers import Watch, is_fused, replay_obstacle
from gaitformer.runtime import distributed, graphs
from gaitformer.training.step import Batch, Stepper

# Of what a step changes in a tensor. Deterministic steps agree exactly; in others, atomics add in any order.
_LIMIT = 0.01

Losses = dict[str, Tensor]


class Replayer:
    """Takes training steps, as a CUDA graph where it can. Otherwise it tells `say` the reason.

    Args:
        traced: A profiler watches the steps, and could not see the stages of a replay.
    """

    def __init__(self, stepper: Stepper, say: Callable[[str], object], traced: bool = False) -> None:
        self.stepper, self._say = stepper, say
        self._trying = is_fused(stepper.model) and graphs.has_graphs(stepper.device)
        self._taken, self._check_at = 0, 3
        self._batch: Batch | None = None  # the graph's input
        self._graph: tuple[Losses, Callable[[], None]] | None = None
        if self._trying and _can_be_captured(stepper.optimizer):
            # Whether or not steps are replayed, so that the rate is rounded alike and a run repeats exactly.
            for group in stepper.optimizer.param_groups:
                group["lr"] = torch.tensor(float(group["lr"]), device=stepper.device)
        if self._trying and (reason := "they are profiled" if traced else _obstacle(stepper)):
            self._give_up(reason)

    @property
    def replays(self) -> bool:
        return self._graph is not None

    def step(self, batch: Batch, lr: float) -> Losses:
        """Update the weights, and return the batch's losses."""
        self._taken += 1
        if self._batch and any(x.shape != y.shape for x, y in zip(batch, self._batch, strict=True)):
            self._give_up("the batch's shape changes from step to step")
        if self._graph:
            return self._replay(batch, lr)
        if self._trying and self._taken == 1:
            self._batch = Batch(*(x.clone() for x in batch))
        elif self._trying and self._taken == 2:
            return self._watched_step(batch, lr)
        elif self._trying and self._taken == self._check_at:
            return self._checked_step(batch, lr)
        return self.stepper.step(batch, lr)

    def _give_up(self, reason: str) -> None:
        self._say(f"Steps are not replayed as a CUDA graph, since {reason}.")
        self._trying, self._graph, self._batch = False, None, None

    def _replay(self, batch: Batch, lr: float) -> Losses:
        assert self._graph and self._batch
        for own, given in zip(self._batch, batch, strict=True):
            own.copy_(given)
        self.stepper.set_rate(lr)
        losses, launch = self._graph
        launch()
        return {name: loss.clone() for name, loss in losses.items()}

    def _watched_step(self, batch: Batch, lr: float) -> Losses:
        watch, device = (
            Watch([*self.stepper.model.modules(), *self.stepper.objective.modules()]),
            self.stepper.device,
        )
        if device.type == "cuda":  # in the first step, cuDNN may have tried algorithms with large workspaces
            torch.cuda.reset_peak_memory_stats(device)
        losses = self.stepper.step(batch, lr)
        if watch.has_changed(exactly=True):
            self._give_up("a step changes an attribute of the model or of a loss in Python")
        elif reason := _obstacle(self.stepper):
            self._give_up(reason)
        elif (
            device.type == "cuda"
            and 2 * torch.cuda.max_memory_allocated(device) > torch.cuda.mem_get_info(device)[1]
        ):
            self._give_up("a graph would keep over half of the GPU's memory to itself")
        return losses

    def _checked_step(self, batch: Batch, lr: float) -> Losses:
        """Take an ordinary step, then try the graph from the same state. The ordinary step's result stays."""
        stepper, before = self.stepper, _Snapshot(self.stepper)
        losses, after = stepper.step(batch, lr), _Snapshot(stepper)
        if not after.has_learned_since(before):  # as when fp16 overflows; nothing could be compared
            self._check_at *= 2
            return losses
        try:
            stepper.set_rate(lr / 2)
            # The check before training leaves autograd graphs as garbage. Until that is freed, their weights'
            # gradients are added on the default stream, which breaks a recording.
            gc.collect()
            self._graph = graphs.capture(self._recorded_step, stepper.device)
            before.restore()
            for name, loss in self._replay(batch, lr).items():
                check_close(f"its {name}", loss, losses[name], _LIMIT)
            _Snapshot(stepper).check_changes(after, before)
            self._say("Steps are replayed as a CUDA graph, which agrees with an ordinary step.")
        except CannotCapture as error:
            self._give_up(str(error))
        except Disagreement as error:
            self._give_up(f"a replay disagrees with an ordinary step: {error}")
        stepper.discard_gradients()
        after.restore()
        return losses

    def _recorded_step(self) -> Losses:
        assert self._batch
        with capturable(self.stepper.optimizer):
            return self.stepper.step(self._batch, None)


def _obstacle(stepper: Stepper) -> str | None:
    """Return why this step cannot be recorded as a CUDA graph, or None."""
    optimizer, batch = stepper.optimizer, stepper.config.batch
    weights = [x for group in optimizer.param_groups for x in group["params"]]
    hooks = [x._backward_hooks or x._post_accumulate_grad_hooks for x in weights]
    hooks += [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    hooks += [torch_optimizer._global_optimizer_pre_hooks, torch_optimizer._global_optimizer_post_hooks]
    reasons = {
        "several processes share the batch": distributed.size() > 1,
        "torch.compile builds the model": stepper.network is not stepper.model,
        "the batch is split into micro-batches": stepper.chunk_count(batch.subjects * batch.sequences) > 1,
        "hooks must run at every step": any(hooks),
        "the optimiser has neither fused=True nor capturable=True": not _can_be_captured(optimizer),
    }
    parts = (
        stepper.model,
        stepper.objective,
        optimizer,
        *(term for _, term in stepper.objective.terms.values()),
    )
    return next((reason for reason, holds in reasons.items() if holds), None) or replay_obstacle(*parts)


def _can_be_captured(optimizer: torch.optim.Optimizer) -> bool:
    return all(group.get("fused") or group.get("capturable") for group in optimizer.param_groups)


@contextmanager
def capturable(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Set the flag that a fused Adam needs to be recorded, for the time of the recording."""
    groups = [group for group in optimizer.param_groups if group.get("capturable") is False]
    for group in groups:
        group["capturable"] = True
    optimizer._warned_capturable_if_run_uncaptured = True  # type: ignore[attr-defined]
    try:
        yield
    finally:
        for group in groups:
            group["capturable"] = False


class _Snapshot:
    """All that a step changes on the device, copied to the host."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._scaler = stepper, stepper.scaler.state_dict()
        on_gpu = stepper.device.type == "cuda"
        self._generator = (
            torch.cuda.default_generators[stepper.device.index] if on_gpu else torch.default_generator
        )
        self._random = self._generator.get_state()
        owners = nn.ModuleDict({"model": stepper.model, "loss": stepper.objective})
        self._weights = dict(owners.named_parameters())
        self._live: dict[str, Tensor] = {**self._weights} | dict(owners.named_buffers())
        for name, weight in self._weights.items():
            state = stepper.optimizer.state.get(weight, {})
            self._live |= {f"{key} of {name}": x for key, x in state.items() if isinstance(x, Tensor)}
        self._values = {name: x.detach().to("cpu", copy=True) for name, x in self._live.items()}

    @torch.no_grad()
    def restore(self) -> None:
        for name, tensor in self._live.items():
            tensor.copy_(self._values[name])
        self._stepper.scaler.load_state_dict(self._scaler)
        self._generator.set_state(self._random)

    def has_learned_since(self, before: "_Snapshot") -> bool:
        pairs = [(self._values[name], before._values[name]) for name in self._weights]
        return all(x.isfinite().all() for x, _ in pairs) and not all(torch.equal(x, y) for x, y in pairs)

    def check_changes(self, expected: "_Snapshot", before: "_Snapshot") -> None:
        for name, start in before._values.items():
            got, wanted = self._values[name], expected._values[name]
            if not torch.equal(got, wanted):
                check_close(f"the change in {name}", got.double() - start, wanted.double() - start, _LIMIT)
