"""Counts, times and tunes kernel launches, by wrapping Triton's launch and PyTorch's dispatcher.

Counting needs no GPU: the work runs as a GPU would run it, but on tensors that have shapes and no values. A
launch counts as reading or writing each of its tensors once. A PyTorch operator is one launch, except that
batch norm reads its inputs twice and a convolution's two gradients are two launches. PyTorch cannot do less.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import gait_kernels.flops  # noqa: F401 (adds our operators to the registry)
from bench.cases import EAGER, MODEL_CASES, TINY, Case, Setup, make_setup
from bench.measure import check, check_fused, expected_results, results_of, seconds
from bench.report import Row
from gait_kernels import settings
from gait_kernels.backbone.maps import to_maps
from gait_kernels.backend import force_backend, interpreting
from gait_kernels.settings import Setting
from gaitformer.config.model import ModelConfig
from gaitformer.errors import Disagreement
from gaitformer.models.layers import PAPER_STAGES

# Factors on the tile and the warps: half and twice the tile, at the same warps and at the same work a thread.
CHANGES = [(0.5, 1), (0.5, 0.5), (2, 1), (2, 2)]
_NO_LAUNCH = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "_local_scalar_dense")
_READ_NOTHING = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "fill_", "zero_")


class Launch(NamedTuple):
    """A launch of a Triton kernel. `start` runs it, and may be called any number of times."""

    kernel: str
    arguments: tuple[Any, ...]
    start: Callable[[], object]


@contextmanager
def intercepting(observer: Callable[[Launch], object]) -> Iterator[None]:
    """Hand each Triton launch to `observer`, in place of running it."""
    from triton.runtime.jit import KernelInterface

    launcher = KernelInterface.__getitem__

    def intercept(kernel: Any, grid: Any, *arguments: Any, **options: Any) -> None:
        start = partial(launcher(kernel, grid), *arguments, **options)
        observer(Launch(kernel.fn.__name__, arguments, start))

    with patch.object(KernelInterface, "__getitem__", lambda kernel, grid: partial(intercept, kernel, grid)):
        yield


def _tensors(*trees: Any) -> list[Tensor]:
    return [x for x in tree_leaves(trees) if isinstance(x, Tensor)]


def _bytes(*trees: Any) -> int:
    """A broadcast tensor counts as the memory that it has."""
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in _tensors(*trees))


def _cost(name: str, args: Any, result: Any) -> tuple[int, int]:
    """The launches of a PyTorch operator, and the bytes that they move."""
    match name:
        case "convolution_backward":
            return sum(args[-1][:2]), sum(args[-1][:2]) * _bytes(args[:3])
        case "native_batch_norm":
            return 1, _bytes(args, args[0], result)
        case "native_batch_norm_backward":
            return 1, _bytes(args, args[:2], result)
        case "_fused_adamw_":
            return 1, 7 * _bytes(args[0])
        case "max_pool2d_with_indices_backward":  # its input gives only a shape
            return 1, _bytes(args[0], args[-1], result)
        case "gather" | "index_select":
            return 1, 2 * _bytes(result)
        case "scatter_" | "scatter_add_":
            return 1, 2 * _bytes(args[2])
    return 1, _bytes(() if name in _READ_NOTHING else args[name == "copy_" :], result)


class Count(TorchDispatchMode):
    """What `count` found. `launches`, `bytes` and `macs` are by the name of a kernel or an operator."""

    def __init__(self) -> None:
        super().__init__()
        self.launches, self.bytes, self.macs = Counter[str](), Counter[str](), Counter[str]()
        self.triton: list[str] = []  # the Triton launches, in order
        self.saved_bytes = 0  # for the backward, without the parameters
        self.peak_bytes = 0  # beyond what was held at the start
        self._held, self._saved = 0, weakref.WeakSet[Any]()

    def note_launch(self, launch: Launch) -> None:
        self.triton.append(launch.kernel)
        self.launches[launch.kernel] += 1
        self.bytes[launch.kernel] += _bytes(launch.arguments)

    def note_saved(self, tensor: Tensor) -> Tensor:
        storage, base = tensor.untyped_storage(), tensor if tensor._base is None else tensor._base
        if storage not in self._saved and not isinstance(base, nn.Parameter):
            self._saved.add(storage)
            self.saved_bytes += storage.nbytes()
        return tensor.detach()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        macs_before, triton_before = self.macs.total(), len(self.triton)
        if func.namespace == "gait_kernels":  # run its body, since its fake would launch nothing
            with self:
                result = func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
            name = next(iter(self.triton[triton_before:]), name)
        elif func.namespace != "aten" or func.is_view:
            return func(*args, **kwargs)
        elif torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            with self:  # inside our operators, these arrive whole
                return func.decompose(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
            self._note_memory(result, (args, kwargs))
            if not name.startswith(_NO_LAUNCH):
                launches, size = _cost(name, args, result)
                self.launches[name] += launches
                self.bytes[name] += size
        if formula := flop_registry.get(func.overloadpacket):  # less what the operators inside it have done
            inside = self.macs.total() - macs_before
            self.macs[name] += formula(*args, **kwargs, out_val=result) // 2 - inside
        return result

    def _note_memory(self, result: Any, inputs: Any) -> None:
        for storage in {x.untyped_storage() for x in _tensors(result)} - {
            x.untyped_storage() for x in _tensors(inputs)
        }:
            self._hold(storage.nbytes())
            weakref.finalize(storage, self._hold, -storage.nbytes())

    def _hold(self, size: int) -> None:
        self._held += size
        self.peak_bytes = max(self.peak_bytes, self._held)


def _convolution_layout(maps: Tensor, weight: Tensor, _backend: Any) -> torch.memory_format:
    """The layout of cuDNN's results. A CPU's depends on the processor."""
    layouts = suggest_memory_format(maps), suggest_memory_format(weight)
    return next((x for x in layouts if x != torch.contiguous_format), torch.contiguous_format)


def count(build: Callable[[], Callable[[], object]]) -> Count:
    """Count the function that `build` returns. Its tensors are made on the CPU, and have no values.

    Example:
        def build():
            model = gaitformer.fuse(MyNetwork())
            return lambda: model(torch.empty(256, 1, 64, 44)).sum().backward()

        print(count(build).saved_bytes)
    """
    as_on_a_gpu = patch.object(FakeTensor, "is_cpu", False)  # batch norm, for one, has a form for CPUs
    as_in_cudnn = patch.object(torch._C, "_conv_determine_backend_memory_format", _convolution_layout)
    with FakeTensorMode(allow_non_fake_inputs=True), force_backend(triton=True), as_on_a_gpu, as_in_cudnn:
        run = build()
        for _ in range(2):  # the first call makes the optimiser's state
            saving = torch.autograd.graph.saved_tensors_hooks((counted := Count()).note_saved, lambda x: x)
            with counted, intercepting(counted.note_launch), saving:
                run()
    return counted


def count_case(case: Case, setup: Setup, contender: str) -> tuple[int, Count]:
    """Count `case` in bf16, with its recipe's whole batch. Return the number of clips too."""
    batch = case.sized(setup).config.batch
    clips = batch.subjects * batch.sequences
    whole = replace(setup, device=torch.device("cpu"), dtype=torch.bfloat16, clips=clips, model_clips=clips)
    return clips, count(lambda: case.build(whole, contender).run)


def count_step(case: Case, setup: Setup) -> list[Row]:
    rows = []
    for name in EAGER:
        clips, counted = count_case(case, setup, name)
        convolutions = counted.bytes["convolution"] + counted.bytes["convolution_backward"]
        rows.append(
            {
                "Case": case.title,
                "Clips": clips,
                "Path": name,
                "Launches": counted.launches.total(),
                "In Triton": len(counted.triton),
                "GB moved": counted.bytes.total() / 1e9,
                "By convolutions": convolutions / 1e9,
                "GB saved": counted.saved_bytes / 1e9,
                "GB at the peak": counted.peak_bytes / 1e9,
                "GMAC": counted.macs.total() / 1e9,
            }
        )
    return rows


def count_launches(case: Case, setup: Setup) -> list[Row]:
    """The fused path's Triton kernels, and the PyTorch operators that move over 0.5% of its bytes."""
    _, counted = count_case(case, setup, "fused")
    return [
        {"Case": case.title, "Kernel": name, "Of": "Triton" if name in counted.triton else "PyTorch"}
        | {"Launches": counted.launches[name], "MB": size / 1e6, "MMAC": counted.macs[name] / 1e6}
        for name, size in counted.bytes.most_common()
        if name in counted.triton or size > counted.bytes.total() / 200
    ]


def time_host(repeats: int) -> list[Row]:
    """Time what the host does to issue a fused step of the paper's model, with nothing to wait for.

    The model has the paper's layers, 8 channels wide. Triton's launches and the convolutions do nothing.
    """

    def convolve(maps: Tensor, weight: Tensor, *_: Any) -> Tensor:
        return to_maps(maps.new_empty(len(maps), *maps.shape[2:], len(weight)))

    def convolve_backward(_: Tensor, maps: Tensor, weight: Tensor, *options: Any) -> list[Tensor | None]:
        return [
            torch.empty_like(x) if wanted else None
            for x, wanted in zip((maps, weight), options[-1], strict=False)
        ]

    narrow: dict[str, Any] = {"backbone": {"stages": [[8] * len(x) for x in PAPER_STAGES], "stem_stride": 4}}
    narrow |= {"temporal": {"ffn_width": 8}, "head": {"embedding_dim": 8}}
    size = TINY._replace(config=replace(TINY.config, model=ModelConfig(bands=[1], values=narrow)))
    step = MODEL_CASES["training_step"].build(make_setup(size, torch.device("cpu"), "fp32"), "fused").run
    stubs = (
        patch.object(torch, "convolution", convolve),
        patch.object(torch.ops.aten, "convolution_backward", convolve_backward),
    )
    with force_backend(triton=True), intercepting(lambda _: None), stubs[0], stubs[1]:
        samples = [1000 * seconds(step) for _ in range(20 * repeats + 3)][3:]
    return [{"Host": "Issuing a fused step", "ms": median(samples)}]


def _launch_ms(launch: Launch) -> float | None:
    """Run the launch, and time it with a cold cache. The interpreter's time is not a speed."""
    from triton.testing import do_bench

    launch.start()
    return None if interpreting() else do_bench(launch.start, warmup=1, rep=5, return_mode="median")


def time_kernels(case: Case, setup: Setup, copy_gb_per_second: float) -> list[Row]:
    """A row for each kernel that `case` launches, at each size."""
    check_fused(case, setup)
    times: dict[tuple[str, int], float | None] = {}

    def observer(launch: Launch) -> None:
        times[launch.kernel, _bytes(launch.arguments)] = _launch_ms(launch)

    with intercepting(observer):
        case.build(setup, "fused").results()
    return [
        {"Case": case.title, "Kernel": kernel, "MB": size / 1e6, "ms": ms, "GB/s": ms and size / ms / 1e6}
        | {"% of copy": ms and size / ms / 1e4 / copy_gb_per_second}
        for (kernel, size), ms in times.items()
    ]


def sweep(case: Case, setup: Setup) -> list[Row]:
    """The time of each family of kernels in `case`, under its present launch setting and under others."""
    from triton.runtime.errors import OutOfResources

    from gait_kernels import tiles

    target = settings.target(setup.device, setup.dtype)
    present, expected = settings.DEFAULTS | settings.tuned().get(target, {}), expected_results(case, setup)
    work = case.build(setup, "fused")

    def attempt(trial: dict[str, Setting]) -> dict[str, float]:
        times: dict[str, float] = defaultdict(float)
        families: list[str] = []  # `tiles.run` looks up a launch's family just before the launch

        def observer(launch: Launch) -> None:
            times[families[-1]] += _launch_ms(launch) or 0

        def setting(family: str, like: Tensor) -> Setting:
            families.append(family)
            return settings.setting(family, like)

        trying = patch.dict(settings.tuned(), {target: present | trial})
        with trying, patch.object(tiles, "setting", setting), intercepting(observer):
            check(results_of(work), expected, case, setup)
        return times

    def row(family: str, setting: Setting, **outcome: Any) -> Row:
        return {"case": case.title, "target": target, "family": family, "setting": list(setting)} | outcome

    def rows(trial: dict[str, Setting]) -> list[Row]:
        """Families do not affect each other's time, so all try a change at once, unless that fails."""
        try:
            times = attempt(trial)
        except (OutOfResources, Disagreement) as error:
            if len(trial) == 1:
                return [row(*next(iter(trial.items())), failure=str(error))]
            return [found for family in trial for found in rows({family: trial[family]})]
        return [row(family, setting, ms=times[family]) for family, setting in trial.items()]

    shipped = attempt({})
    found = [row(family, present[family], ms=ms, shipped=True) for family, ms in shipped.items()]
    for tile, warps in CHANGES:
        trial = {x: Setting(int(present[x].tile * tile), int(present[x].warps * warps)) for x in shipped}
        found += rows({family: x for family, x in trial.items() if settings.is_allowed(family, x)})
    return found
