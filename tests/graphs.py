"""CUDA graphs for tests: the real ones on a GPU, and a stand-in on a CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gaitformer.runtime import graphs


def record_on_the_cpu(work, _):
    """As with CUDA, a replay repeats the recorded operators on the recorded memory, and nothing else."""
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func.namespace != "profiler":
                calls.append((func, args, kwargs or {}, result))
            return result

    @torch.no_grad()
    def replay():
        for func, args, kwargs, recorded in calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)

    with Recorder():
        return work(), replay


def allow_graphs(monkeypatch):
    """Returns a list that gains an item at each recording."""
    record, recordings = graphs.record if torch.cuda.is_available() else record_on_the_cpu, []
    # That form reads a value on the host, and no GPU runs it.
    monkeypatch.setattr(
        "gait_kernels.backbone.norm_activation.algebra.is_eager_cpu_training", lambda _: False
    )
    monkeypatch.setattr(graphs, "has_graphs", lambda _: True)
    monkeypatch.setattr(graphs, "record", lambda *arguments: recordings.append(1) or record(*arguments))
    return recordings
