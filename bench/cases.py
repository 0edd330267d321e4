"""What is measured: the contenders (`CONTENDERS`), and the work that they compete on (`CASES`).

A case's builder makes the same work, from the same inputs and weights, for any contender. Tensors of features
are [clips, parts, frames, channels], and feature maps are [frames of all clips, channels, height, width].
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gait_kernels
from gait_kernels import Conv
from gait_kernels.arcface.reference import arcface_loss
from gait_kernels.backbone.horizontal_pool.reference import pool_bands
from gait_kernels.backbone.maps import to_maps, to_pixels
from gait_kernels.backbone.max_pool.reference import pooled_size
from gait_kernels.backbone.norm_activation.reference import norm_activate
from gait_kernels.backbone.norm_add.reference import norm_add_activate
from gait_kernels.backbone.stem.reference import stem_activate
from gait_kernels.temporal.decomposition.reference import decompose
from gait_kernels.temporal.position_add.reference import add_position
from gait_kernels.temporal.two_streams.reference import open_streams
from gaitformer import TPA, Embedder, fuse
from gaitformer.config.model import FRAME_HEIGHT, FRAME_WIDTH, ModelConfig
from gaitformer.config.schema import BatchConfig, Config, LossConfig, OptimizerConfig
from gaitformer.errors import CannotCapture
from gaitformer.fusion.agreement import Results, off_the_grid, tied_maps
from gaitformer.models.model import GaitModel
from gaitformer.models.temporal.tam import CrossAttention
from gaitformer.runtime.devices import DTYPES, autocast
from gaitformer.training.replay import Replayer, capturable
from gaitformer.training.step import Batch, Stepper

LEARNING_RATE = 1e-5
SMALL_PRESET = "casiab-small"
_PERIOD = 30


class Size(NamedTuple):
    """The model that a run measures, and the shapes that it gives TPA and the single operations."""

    name: str
    config: Config
    first_maps: tuple[int, int, int]  # channels, height and width before the first pool
    last_maps: tuple[int, int, int]
    bands: list[int]
    heads: int
    blocks: int
    ffn_width: int


# The `oumvlp` preset without its data set, spelled out because a bare machine has no YAML reader.
_OUMVLP = Config(model=ModelConfig(classes=5153), batch=BatchConfig(32, 8))
_TOY_PARTS: dict[str, Any] = {
    "backbone": {"stages": [[4], [8]], "stem_stride": 2},
    "temporal": {"heads": 4, "blocks": 1, "ffn_width": 96},
    "head": {"embedding_dim": 48},
}
_TOY = Config(model=ModelConfig(bands=[2, 1], values=_TOY_PARTS), batch=BatchConfig(8, 4, frames=2))
PAPER = Size("oumvlp", _OUMVLP, (32, 64, 44), (256, 16, 11), [16, 8, 4, 2, 1], 8, 6, 512)
TINY = Size("tiny", _TOY, (4, 32, 22), (8, 16, 11), [2, 1], 4, 1, 96)


def residual_config(architecture: str, size: Size) -> Config:
    """The model, loss and optimiser of gaitbase-casiab or deepgaitv2-casiab, or a toy of that kind."""
    model = ModelConfig(architecture, bands=[16])
    if size == TINY:
        toy: dict[str, Any] = {"stages": [[4], [8]], "stem_stride": 2}
        model = ModelConfig(architecture, bands=[2], values={"backbone": toy, "head": _TOY_PARTS["head"]})
    loss = LossConfig(arcface_weight=1, values={"classifier": {"scale": 16, "margin": 0}})
    return Config(model=model, loss=loss, optimizer=OptimizerConfig("sgd", "stepped", 0.1))


@dataclass(frozen=True)
class Setup:
    """Where a case runs, and how large it is."""

    size: Size
    device: torch.device
    dtype: torch.dtype
    clips: int
    model_clips: int  # takes the place of `clips` in a `heavy` case
    frames: int
    preset: str | None = None  # a model in place of the size's own
    residual: str | None = None  # an architecture for `residual_config`, in place of either
    micro_batch: int = 0

    @property
    def config(self) -> Config:
        if self.residual:
            return residual_config(self.residual, self.size)
        if self.preset is None:
            return self.size.config
        from gaitformer.config.files import load_config

        return load_config(self.preset)

    @property
    def weight_dtype(self) -> torch.dtype:
        """16 bits come from autocast, over fp32 weights."""
        return torch.promote_types(self.dtype, torch.float32)

    def place(self, module: nn.Module) -> Any:
        """Move a new module. `to` fails on the tensors that are only counted, and those need no move."""
        in_place = (self.device.type, self.weight_dtype) == ("cpu", torch.float32)
        return module if in_place else module.to(self.device, self.weight_dtype)

    def random(self, *shape: int) -> Tensor:
        """Values that every precision holds exactly, so that all contenders start from the same ones."""
        return (torch.randint(-128, 129, shape, device=self.device, dtype=torch.int16) / 64).to(self.dtype)

    def features(self, frames: int | None = None) -> Tensor:
        return self.random(self.clips, sum(self.size.bands), frames or self.frames, self.size.last_maps[0])

    def frame_numbers(self) -> Tensor:
        """Clips are sampled from longer sequences, so their frame numbers skip."""
        return (3 * torch.arange(self.frames) + torch.randint(3, (self.clips, self.frames))).to(self.device)


def make_setup(size: Size, device: torch.device, precision: str, clips: int | None = None) -> Setup:
    """Unless `clips` is given, a large GPU takes the paper's batch for OU-MVLP, and other devices less."""
    usual = (2, 2) if size == TINY else (16, 4)
    if device.type == "cuda" and size != TINY:
        gibibytes = torch.cuda.mem_get_info(device)[1] / 2**30
        usual = 256 if gibibytes > 30 else 64, 256 if gibibytes > 60 else 16
    counts = (clips, clips) if clips else usual
    return Setup(size, device, DTYPES[precision], *counts, size.config.batch.frames)


class _WrittenOutAttention(CrossAttention):
    """SDPA's kernels pad one query to a tile of many. The compiler fuses these sums, and pads nothing."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        scores = (q[:, :, :, None] * k[:, :, None]).sum(dim=4) * q.shape[3] ** -0.5
        weights = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(dim=3)
        return (weights[..., None] * v[:, :, None]).sum(dim=3).to(v.dtype)


class Contender(NamedTuple):
    """One way to run a case: the fused or the plain function, and then `transform` of it, if there is one."""

    fused: bool
    transform: Callable[..., Any] | None = None
    tolerance: float = 0.0  # the relative error that it may have by design, as int8 would
    written_out: bool = False  # attention is a softmax between two sums of products, in place of SDPA

    def adapt(self, module: Any) -> Any:
        """Make a new plain module this contender's, in place."""
        for layer in module.modules():
            if self.written_out and isinstance(layer, CrossAttention):
                layer.__class__ = _WrittenOutAttention
        return fuse(module) if self.fused else module

    def prepare(self, function: Any, **options: Any) -> Any:
        return self.transform(function, **options) if self.transform else function


_compile = partial(torch.compile, fullgraph=True, dynamic=False)
_without_triton: Any = gait_kernels.without_triton()  # as a decorator, it applies at every call
CONTENDERS = {
    "reference": Contender(fused=False),
    "compiled": Contender(False, _compile),
    "written-out": Contender(False, _compile, written_out=True),
    "algebra": Contender(True, lambda function: _without_triton(_compile(function))),
    "fused": Contender(fused=True),
    "fused+compile": Contender(True, _compile),
}
EAGER = ("reference", "fused")
COMPILED = ("compiled", "written-out")  # the plain model under torch.compile. The faster one is the rival


class Work(NamedTuple):
    run: Callable[[], object]  # what is timed
    results: Callable[[], Results]  # what is compared with the reference. It changes no weight


def _forward_backward(forward: Callable[[], Any], grads: list[Tensor], **leaves: Iterable[Tensor]) -> Work:
    """The gradients are returned, not accumulated: storing one can cost a copy that the model never makes."""
    groups = {name: [leaf.requires_grad_() for leaf in group] for name, group in leaves.items()}
    inputs = [leaf for group in groups.values() for leaf in group]

    def run() -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        outputs = forward()
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return outputs, torch.autograd.grad(outputs, inputs, grads)

    def results() -> Results:
        outputs, gradients = run()
        rest = iter(gradients)
        return {f"output {index}": output.detach() for index, output in enumerate(outputs)} | {
            f"the gradient of the {name}": _join(islice(rest, len(group))) for name, group in groups.items()
        }

    return Work(run, results)


def _join(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _operation(contender: Contender, reference: Callable[..., Any], fused: Callable[..., Any]) -> Any:
    return contender.prepare(fused if contender.fused else reference)


def position_add(setup: Setup, contender: Contender) -> Work:
    frames, table = setup.features(), setup.random(_PERIOD, setup.size.last_maps[0])
    function = _operation(contender, add_position, gait_kernels.add_position)
    forward = partial(function, frames, table, setup.frame_numbers())
    return _forward_backward(forward, [setup.features()], frames=[frames], table=[table])


def decomposition(setup: Setup, contender: Contender) -> Work:
    frames, function = setup.features(), _operation(contender, decompose, gait_kernels.decompose)
    forward = partial(function, frames, setup.frame_numbers(), _PERIOD)
    return _forward_backward(forward, [setup.features(), setup.features()], frames=[frames])


def _sdpa(frames: Tensor, queries: Tensor, _lengths: None = None) -> Tensor:
    return F.scaled_dot_product_attention(queries, frames, frames, scale=1.0)


def cross_attention(setup: Setup, contender: Contender) -> Work:
    frames, queries = setup.features(), setup.features(setup.size.heads) / 16
    forward = partial(_operation(contender, _sdpa, gait_kernels.cross_attend), frames, queries)
    return _forward_backward(forward, [setup.random(*queries.shape)], frames=[frames], queries=[queries])


def two_streams(setup: Setup, contender: Contender) -> Work:
    """All that TPA does to the frames: the position add, the split, and every block's two attentions."""
    size, frames, numbers = setup.size, setup.features(), setup.frame_numbers()
    clips, parts, _, channels = frames.shape
    table, shape = setup.random(_PERIOD, channels), (2, size.heads, clips, parts, 1, channels)
    queries = [setup.random(*shape) / 16 for _ in range(size.blocks)]
    reference = partial(open_streams, tokens=1, operations=(add_position, decompose, _sdpa))
    fused = partial(gait_kernels.open_streams, heads=size.heads, tokens=1, blocks=size.blocks)

    def forward() -> tuple[Tensor, ...]:
        streams = (fused if contender.fused else reference)(frames, table, numbers, None)
        return streams.trend, *[streams.attend(rows) for rows in queries]

    grads = [setup.features(1), *(setup.random(*shape) for _ in queries)]
    leaves = {"frames": [frames], "table": [table], "queries": queries}
    return _forward_backward(contender.prepare(forward), grads, **leaves)


def _maps_and_norm(setup: Setup, shape: tuple[int, int, int]) -> tuple[Tensor, Any]:
    maps = tied_maps(setup.clips * setup.frames, *shape, setup.device)
    return maps.to(setup.dtype), setup.place(off_the_grid(maps))


def norm_activation(setup: Setup, contender: Contender, pool: int = 2) -> Work:
    """Batch norm, LeakyReLU and a max pool, at the end of the backbone's first stage."""
    channels, height, width = setup.size.first_maps
    maps, norm = _maps_and_norm(setup, (channels, height, width))
    forward = partial(_operation(contender, norm_activate, gait_kernels.norm_activate), maps, norm, pool)
    grad = to_maps(setup.random(len(maps), *pooled_size((height, width), pool), channels))
    return _forward_backward(forward, [grad], maps=[maps], norm=norm.parameters())


def horizontal_pool(setup: Setup, contender: Contender) -> Work:
    """A frame's pixels all differ, since eager and compiled PyTorch share a tie's gradient differently."""
    (channels, height, width), count = setup.size.last_maps, setup.clips * setup.frames
    ranks = torch.rand(count, height * width, channels, device=setup.device).argsort(dim=1)
    maps = to_maps((ranks.view(count, height, width, channels) - height * width // 2) / 32).to(setup.dtype)
    norm = setup.place(off_the_grid(maps, zero_at=1 / 64))
    function = _operation(contender, pool_bands, gait_kernels.pool_bands)
    forward = partial(function, maps, setup.frames, setup.size.bands, norm)
    return _forward_backward(forward, [setup.features()], maps=[maps], norm=norm.parameters())


def stem(setup: Setup, contender: Contender, pool: int = 1, inputs: int = 1) -> Work:
    """The first 5x5 convolution with its norm and LeakyReLU. Its weights keep the maps off the kink."""
    channels, height, width = setup.size.first_maps
    frames = (tied_maps(setup.clips * setup.frames, inputs, height, width, setup.device) > 1).to(setup.dtype)
    first = Conv(
        tied_maps(channels, inputs, 5, 5, setup.device).sign().div(4).to(setup.weight_dtype), padding=2
    )
    norm = setup.place(off_the_grid(first.apply(frames[:64].float())))
    function = _operation(contender, stem_activate, gait_kernels.stem_activate)
    grad = to_maps(setup.random(len(frames), *pooled_size((height, width), pool), channels))
    if pool > 1 and not gait_kernels.uses_triton(setup.device):
        # With these weights, different patches tie. Folding the norm rounds them apart, and either may win.
        maps = (
            first.apply(frames.to(first.weight.dtype)).double() * norm.weight.detach().sign()[:, None, None]
        )
        ramp = torch.linspace(0, 0.1, height * width, device=setup.device).view(height, width)
        picks = [F.max_pool2d(maps + x, pool, 2, pool - 2, return_indices=True)[1] for x in (ramp, -ramp)]
        grad *= picks[0] == picks[1]
    leaves = {"convolution": [first.weight], "norm": norm.parameters()}
    return _forward_backward(lambda: function(frames, first, norm, pool, None, 0.01)[0], [grad], **leaves)


def residual(setup: Setup, contender: Contender) -> Work:
    """The end of a residual block: batch norm, the shortcut and ReLU."""
    maps, norm = _maps_and_norm(setup, setup.size.last_maps)
    shortcut, grad = maps.flip(0), to_maps(setup.random(*to_pixels(maps).shape))
    function = _operation(contender, norm_add_activate, gait_kernels.norm_add_activate)
    forward = partial(function, maps, norm, shortcut, None, 0.0)
    return _forward_backward(forward, [grad], maps=[maps], shortcut=[shortcut], norm=norm.parameters())


def arcface(setup: Setup, contender: Contender) -> Work:
    parts, width, classes = sum(setup.size.bands), setup.size.last_maps[0], setup.size.config.model.classes
    shapes = (setup.clips, parts, width), (parts, classes, width)
    features, classifier = (setup.random(*shape).to(setup.weight_dtype) for shape in shapes)
    labels = torch.arange(setup.clips, device=setup.device) % classes
    function = _operation(
        contender, arcface_loss, partial(gait_kernels.arcface_loss, half=setup.dtype.itemsize == 2)
    )
    forward = partial(function, features, classifier, labels, 32.0, 0.3, 0.1)
    return _forward_backward(forward, [features.new_ones(())], features=[features], classifier=[classifier])


def tpa(setup: Setup, contender: Contender) -> Work:
    size = setup.size
    shape: dict[str, Any] = {"heads": size.heads, "blocks": size.blocks, "ffn_width": size.ffn_width}
    module = contender.adapt(setup.place(TPA(size.last_maps[0], **shape)))
    function, features, numbers = contender.prepare(module), setup.features(), setup.frame_numbers()

    def forward() -> Tensor:
        with autocast(setup.device, setup.dtype):
            return function(features[:], numbers)  # a view, because the MAC counter cannot follow a leaf

    grad = setup.features(1).to(setup.weight_dtype)
    return _forward_backward(forward, [grad], features=[features], weights=module.parameters())


def _batch(setup: Setup, config: Config) -> Batch:
    masks = torch.rand(setup.clips, setup.frames, FRAME_HEIGHT, FRAME_WIDTH, device=setup.device) < 0.3
    per_subject = max(1, min(config.batch.sequences, setup.clips // 2))
    labels = torch.arange(setup.clips, device=setup.device) // per_subject % config.model.classes
    return Batch(masks.to(setup.weight_dtype), setup.frame_numbers(), labels)


def _model(setup: Setup, contender: Contender, config: ModelConfig) -> GaitModel:
    return contender.adapt(setup.place(GaitModel(config)))


def stepper_and_batch(setup: Setup, contender: Contender) -> tuple[Stepper, Batch]:
    config = replace(setup.config, micro_batch=setup.micro_batch)
    stepper = Stepper(_model(setup, contender, config.model), config, setup.dtype)
    stepper.network = contender.prepare(stepper.network)
    return stepper, _batch(setup, config)


def training_step(setup: Setup, contender: Contender) -> Work:
    stepper, batch = stepper_and_batch(setup, contender)

    def run() -> None:
        stepper.gradients(batch)
        with capturable(stepper.optimizer) if setup.device.type == "cuda" else nullcontext():
            stepper.update(LEARNING_RATE)

    def results() -> Results:
        with patch.object(stepper, "scaler", torch.amp.GradScaler(enabled=False)):
            loss = stepper.gradients(batch)["loss"].detach()
            gradient = _join(x.grad for x in stepper.model.parameters() if x.grad is not None)
            stepper.update(0.0)  # allocates the optimiser's state
        return {"the loss": loss, "the gradient of the weights": gradient}

    return Work(run, results)


def replayed_step(setup: Setup, contender: Contender) -> Work:
    """On a GPU, the fused step is replayed as a CUDA graph, as in training. So is the compiled model."""
    on_gpu, said = setup.device.type == "cuda", list[str]()
    if on_gpu and contender.transform:
        contender = contender._replace(transform=partial(contender.transform, mode="reduce-overhead"))
    stepper, batch = stepper_and_batch(setup, contender)
    replayer = Replayer(stepper, said.append)

    def run() -> None:
        replayer.step(batch, LEARNING_RATE)
        for _ in range(100):  # the first call takes the steps after which the graph is checked
            if said or not (contender.fused and on_gpu):
                break
            replayer.step(batch, LEARNING_RATE)
        if contender.fused and on_gpu and not replayer.replays:
            raise CannotCapture(said[0] if said else "no step changed the weights")

    return Work(run, lambda: {"the loss": stepper.step(batch, 0.0)["loss"].clone()})


def embedding(setup: Setup, contender: Contender) -> Work:
    """For one clip on a GPU, the fused path replays a CUDA graph, so the compiled rival gets one too."""
    config = setup.config
    embedder: Any = Embedder(_model(setup, contender, replace(config.model, classes=1)), setup.dtype)
    embedder.uses_graphs &= contender.transform is None
    options = {"mode": "reduce-overhead"} if setup.clips == 1 and setup.device.type == "cuda" else {}
    embedder.model, batch = contender.prepare(embedder.model, **options), _batch(setup, config)

    def run() -> Results:
        return {"the embeddings": embedder(batch.frames, batch.frame_numbers).clone()}

    return Work(run, run)


@dataclass(frozen=True)
class Case:
    """One piece of work, and who competes on it."""

    title: str
    builder: Callable[[Setup, Contender], Work]
    contenders: tuple[str, ...] = ("reference", "compiled", "fused")
    heavy: bool = False  # it holds the backbone's maps, so a small device gives it fewer clips
    most_clips: int | None = None
    changes: dict[str, Any] = field(default_factory=dict)  # to the fields of the run's `Setup`
    # On an H100 in bf16 at 256 clips: the speed-up that `fused` should reach over each rival, and under
    # "memory", the largest share that it should take of the reference's peak. "compiled" is all of COMPILED.
    targets: dict[str, float] = field(default_factory=dict)
    tolerance: float = 0.0  # for work that rounding moves by more than its precision usually allows
    graphed: bool = False  # on a GPU, each contender is also timed as one CUDA graph, as training runs
    huge: bool = False  # too large to run in a wider precision, so `fused` is checked against the reference

    def sized(self, setup: Setup) -> Setup:
        setup = replace(replace(setup, clips=setup.model_clips) if self.heavy else setup, **self.changes)
        return replace(setup, clips=min(setup.clips, self.most_clips or setup.clips))

    def build(self, setup: Setup, contender: str) -> Work:
        torch.manual_seed(0)
        return self.builder(self.sized(setup), CONTENDERS[contender])


_WITH_ALGEBRA = ("reference", "compiled", "algebra", "fused")
_WITH_SOFTMAX, _WITH_BOTH = ("reference", *COMPILED, "fused"), ("reference", *COMPILED, "algebra", "fused")
# The most telling cases come first, in case a run is cut short.
MODEL_CASES = {
    "training_step": Case(
        "Training step",
        training_step,
        (*_WITH_BOTH, "fused+compile"),
        heavy=True,
        graphed=True,
        targets={"reference": 2.8, "compiled": 2, "memory": 0.4},
        tolerance=1e-3,  # rounding can switch a maximum, a LeakyReLU or a triplet
    ),
    "tpa": Case(
        "TPA", tpa, _WITH_BOTH, targets={"reference": 6, "compiled": 3, "algebra": 1.5}, graphed=True
    ),
    "embedding": Case(
        "Embedding", embedding, _WITH_BOTH, heavy=True, targets={"reference": 2, "compiled": 1.3}
    ),
    "one_clip": Case(
        "Embedding one clip",
        embedding,
        _WITH_SOFTMAX,
        changes={"clips": 1},
        targets={"reference": 5, "compiled": 1},
    ),
    "replayed_small_step": Case(
        "Training step as a graph, 8 clips",
        replayed_step,
        _WITH_SOFTMAX,
        changes={"clips": 8},
        tolerance=1e-3,
    ),
}
RESIDUAL_CASES = {
    f"{title.lower()}_{name}": Case(
        f"{title}, {name}",
        builder,
        heavy=True,
        graphed=MODEL_CASES[like].graphed,
        most_clips=128,  # their recipe's batch
        changes={"residual": title.lower()},
        tolerance=MODEL_CASES[like].tolerance,
    )
    for name, builder, like in (
        ("step", training_step, "training_step"),
        ("embedding", embedding, "embedding"),
    )
    for title in ("GaitBase", "DeepGaitV2")
}
OPERATION_CASES = {
    "two_streams": Case("Both streams", two_streams, _WITH_ALGEBRA),
    "norm_activation": Case("Norm, activation, pool", norm_activation, heavy=True),
    "wide_pool": Case("Norm, activation, 3x3 pool", partial(norm_activation, pool=3), heavy=True),
    "stem": Case("Stem", stem, heavy=True),
    "stem_on_pairs": Case("Stem on frame pairs", partial(stem, inputs=2), heavy=True),
    "pooled_stem": Case("Stem with a 3x3 pool", partial(stem, pool=3), heavy=True),
    "residual": Case("Norm, shortcut, activation", residual, heavy=True),
    "arcface": Case("ArcFace", arcface),
    "horizontal_pool": Case("Horizontal pooling", horizontal_pool, heavy=True),
    "position_add": Case("Position add", position_add),
    "decomposition": Case("Decomposition", decomposition),
    "cross_attention": Case("Cross-attention", cross_attention, _WITH_ALGEBRA),
}
CASES = MODEL_CASES | RESIDUAL_CASES | OPERATION_CASES
# For a CPU, with its recipe's batch. It is apart from CASES, since a bare GPU machine cannot read a preset.
SMALL_STEP = Case(
    f"Training step, {SMALL_PRESET}",
    training_step,
    _WITH_SOFTMAX,
    changes={"preset": SMALL_PRESET, "clips": 32, "frames": 8},
    tolerance=1e-3,
)
TRAINING_CASES = [case for case in CASES.values() if case.builder is training_step]
# Between them, these launch every Triton kernel. Long clips have attention kernels of their own.
KERNEL_CASES = [
    *TRAINING_CASES,
    *OPERATION_CASES.values(),
    Case("Cross-attention, 90 frames", cross_attention, changes={"frames": 90}),
]


def scaling_cases(setup: Setup) -> list[Case]:
    """TPA and embedding with up to ten times the clips, and up to ten times the frames."""
    clips, frames = setup.model_clips if setup.device.type == "cuda" else 2, setup.frames
    sizes = [(a * clips, b * frames) for a, b in ((1, 1), (3, 1), (1, 3), (10, 1), (1, 10))]
    return [
        Case(f"{case.title}, {n} x {t}", case.builder, EAGER, changes={"clips": n, "frames": t}, huge=True)
        for n, t in sizes
        for case in (CASES["tpa"], CASES["embedding"])
    ]
