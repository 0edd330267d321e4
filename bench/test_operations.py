"""pytest-benchmark cases for the operations, forward + backward: `pytest bench/`."""

from typing import Any

import pytest
import torch

from bench.cases import CASES, OPERATION_CASES, build_work
from bench.measure import check_fused
from bench.plan import make_setup
from bench.work import Contender
from gait_kernels.backend import interpreting
from gaitformer.devices import pick_device, pick_precision


@pytest.mark.skipif(interpreting(), reason="the interpreter's time is not a speed")
@pytest.mark.parametrize("contender", ["reference", "fused"])
@pytest.mark.parametrize("name", OPERATION_CASES)
def test_operation(benchmark: Any, name: str, contender: Contender) -> None:
    device = pick_device()
    setup = make_setup("oumvlp", device, pick_precision("auto", device))
    check_fused(CASES[name], setup)
    work = build_work(CASES[name], setup, contender)

    def run() -> None:
        work.run()
        torch.get_device_module(setup.device).synchronize(setup.device)

    benchmark.group = name
    benchmark(run)
