"""A fused training step of one batch, taken in smaller and smaller chunks."""

import statistics
from dataclasses import replace
from typing import Any

from bench.cases import CASES, build_work
from bench.measure import check_fused
from bench.timing import interleaved_ms, peak_bytes
from bench.work import Setup


def by_chunk_size(setup: Setup, repeats: int) -> list[dict[str, Any]]:
    """Only the whole batch is checked here, since each chunk has its own norm statistics."""
    check_fused(CASES["training_step"], setup)
    clips, rows = max(setup.model_clips, 8), []
    for chunk in (clips, clips // 2, clips // 4, clips // 8):
        sized = replace(setup, model_clips=clips, whole=replace(setup.whole, micro_batch=chunk))
        run = build_work(CASES["training_step"], sized, "fused").run
        run()
        peak = peak_bytes(run, setup.device) / 2**20
        median = statistics.median(interleaved_ms({chunk: run}, setup.device, repeats)[chunk])
        rows.append({"clips": clips, "micro_batch": chunk, "peak_mib": peak, "median_ms": median})
    return rows
