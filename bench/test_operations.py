"""pytest-benchmark cases for the operations, forward + backward: `pytest bench/`."""

from typing import Any

import pytest
import torch

from bench.cases import CASES, Contender, Setup, build_work
from bench.measure import check_agreement
from bench.run import default_clips
from gait_kernels.backend import interpreting
from gaitformer.devices import DTYPES, pick_device, pick_precision


@pytest.mark.skipif(interpreting(), reason="the interpreter's time is not a speed")
@pytest.mark.parametrize("contender", ["reference", "fused"])
@pytest.mark.parametrize("name", ["position_add", "decomposition", "cross_attention"])
def test_operation(benchmark: Any, name: str, contender: Contender) -> None:
    device = pick_device()
    setup = Setup(device, DTYPES[pick_precision("auto", device)], *default_clips(device), preset="oumvlp")
    contenders: list[Contender] = ["reference", contender]
    works = {path: build_work(CASES[name], setup, path) for path in contenders}
    check_agreement(CASES[name], setup, works)

    def run() -> None:
        works[contender].run()
        torch.get_device_module(device).synchronize(device)

    benchmark.group = name
    benchmark(run)
