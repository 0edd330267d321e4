"""A fused training step of one batch, taken in smaller and smaller chunks."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bench.cases import CASES, build_work
from bench.timing import interleaved_ms, peak_bytes
from bench.work import Setup


def by_chunk_size(setup: Setup, repeats: int) -> Iterator[dict[str, Any]]:
    """Each chunk has its own norm statistics, so the results differ. The tests check them."""
    clips = max(setup.model_clips, 8)
    for chunk in (clips, clips // 2, clips // 4, clips // 8):
        sized = replace(setup, model_clips=clips, whole=replace(setup.whole, micro_batch=chunk))
        run = build_work(CASES["training_step"], sized, "fused").run
        run()
        peak = peak_bytes(run, setup.device) / 2**20
        median = statistics.median(interleaved_ms({chunk: run}, setup.device, repeats)[chunk])
        yield {"clips": clips, "micro_batch": chunk, "peak_mib": peak, "median_ms": median}
