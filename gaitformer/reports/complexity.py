"""Counts each model's size and measures its speed, beside the figures of the paper's Tables 5 and 10."""

from functools import partial
from statistics import median
from typing import Any

import torch
from torch.utils.benchmark import Timer

from gait_kernels import describe_backend
from gait_kernels.backend import interpreting
from gaitformer.config.files import load_config
from gaitformer.config.model import FRAME_HEIGHT, FRAME_WIDTH
from gaitformer.config.schema import Config
from gaitformer.errors import InputError
from gaitformer.evaluation.report import Report, format_columns
from gaitformer.fusion.agreement import MAX_ERRORS, check_close
from gaitformer.fusion.report import has_fused_operations
from gaitformer.fusion.transform import fuse
from gaitformer.inference.embedder import Embedder
from gaitformer.models.complexity import CLIP_FRAMES, count_model
from gaitformer.runs.run import build_model
from gaitformer.runtime.console import track
from gaitformer.runtime.devices import describe_device, full_precision, pick_device
from gaitformer.runtime.outputs import COMPLEXITY, PathLike, check_outputs

# The models of the usual table, with the paper's millions of parameters and GMAC where it gives them
PAPER: dict[str, tuple[float | None, float | None]] = {
    "gaitset-oumvlp": (6.3, 12.91),
    "gaitpart-oumvlp": (4.8, 7.93),
    "gaitpart-tpa-oumvlp": (9.8, 8.41),
    "gaitgl-oumvlp": (95.6, 58.64),
    "gaitgl-tpa-oumvlp": (100.6, 59.44),
    "metagait-oumvlp": (95.8, 58.64),
    "metagait-tpa-oumvlp": (99.1, 59.19),
    "gln-casiab": (8.5, 73.55),
    "3dlocal-casiab": (4.3, 11.17),
    "oumvlp": (51.0, 9.62),
    **dict.fromkeys(["cstl-casiab", "geinet-casiab", "gaitbase-oumvlp", "deepgaitv2-oumvlp"], (None, None)),
}
ROUNDS = 5
_COLUMNS = {
    "parameters": ("Parameters", ",d"),
    "paper_million_parameters": ("Paper, M", ".1f"),
    "gmac": ("GMAC", ".2f"),
    "paper_gmac": ("Paper", ".2f"),
    "fused_gmac": ("Fused GMAC", ".2f"),
    "clips_per_second": ("Clips/s", ",.1f"),
    "fused_clips_per_second": ("Fused clips/s", ",.1f"),
}


def complexity(
    *configs: PathLike,
    speed: bool = True,
    clips: int | None = None,
    device: str = "auto",
    json: PathLike | None = None,
) -> Report:
    """Count models' parameters and MACs, and time their embedding. This is `gaitformer complexity`.

    Args:
        *configs: Presets or YAML files. By default, the paper's Tables 5 and 10, and the other baselines.
        speed: Whether to time the models too.
        clips: Clips of 30 frames in a timed batch. By default 64 on a GPU and 2 on a CPU.
        device: "cpu", "cuda" or "cuda:N". By default a GPU if there is one.
        json: A file to write the results to.

    Example:
        gaitformer.complexity("casiab-small", speed=False).models[0]["parameters"]
    """
    models, where = {str(x): load_config(str(x)) for x in configs or PAPER}, pick_device(str(device))
    check_outputs({COMPLEXITY: json})
    clips = clips or (64 if where.type == "cuda" else 2)
    rows = [
        count(name, models[name]) | (measure(models[name], where, clips) if speed else {})
        for name in track(list(models), "Measuring")
    ]
    method = {"counts": "one clip of 30 x 64 x 44, with the classifier"}
    if speed:
        method["speed"] = (
            f"embedding {clips} such clips at a time in fp32, the median of {ROUNDS} rounds, on "
            f"{describe_device(where)} with torch {torch.__version__}; fused is {describe_backend(where)}"
        )
    lines = [_format_table(rows), *(f"{name.title()}: {text}." for name, text in method.items())]
    report = Report("\n".join(lines), method | {"models": rows}, rows)
    report.write_json(json, COMPLEXITY)
    return report


def count(name: str, config: Config) -> dict[str, Any]:
    parameters, macs = count_model(partial(build_model, config, False))
    _, fused_macs = count_model(partial(build_model, config, True))
    paper_parameters, paper_gmac = PAPER.get(name, (None, None))
    row = {"model": name, "parameters": parameters, "gmac": macs / 1e9, "fused_gmac": fused_macs / 1e9}
    return row | {"paper_million_parameters": paper_parameters, "paper_gmac": paper_gmac}


def measure(config: Config, device: torch.device, clips: int) -> dict[str, float | None]:
    """Time the embedding of random masks, plain and fused in turns, after checking that the two agree."""
    if interpreting():
        raise InputError("TRITON_INTERPRET is set, and the interpreter's time is not a speed: unset it")
    model = build_model(config).to(device)
    embedders = [Embedder(model)]
    if has_fused_operations(fuse(model)):
        embedders.append(Embedder(model))
    frames = (torch.rand(clips, CLIP_FRAMES, FRAME_HEIGHT, FRAME_WIDTH, device=device) < 0.3).float()
    with full_precision():
        results = [embed(frames) for embed in embedders]
        check_close(f"{model.description}: the fused path", results[-1], results[0], MAX_ERRORS["fp32"])
        threads = torch.get_num_threads()
        timers = [Timer("f(x)", globals={"f": f, "x": frames}, num_threads=threads) for f in embedders]
        rounds = [
            [timer.blocked_autorange(min_run_time=0.1).median for timer in timers] for _ in range(ROUNDS)
        ]
    rates = [clips / median(seconds) for seconds in zip(*rounds, strict=True)]
    return {"clips_per_second": rates[0], "fused_clips_per_second": rates[1] if rates[1:] else None}


def _format_table(rows: list[dict[str, Any]]) -> str:
    columns = {key: style for key, style in _COLUMNS.items() if any(row.get(key) for row in rows)}
    table = [["Model", *(f" {title}" for title, _ in columns.values())]]
    for row in rows:
        cells = ("-" if row[key] is None else format(row[key], style) for key, (_, style) in columns.items())
        table.append([row["model"], *cells])
    return format_columns(table)
