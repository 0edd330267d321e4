"""The single operations, forward + backward, under pytest-benchmark: `pytest bench/`."""

from typing import Any

import pytest
from torch.utils.benchmark import timer

from bench.cases import EAGER, OPERATION_CASES, PAPER, make_setup
from bench.measure import check_fused
from gait_kernels.backend import interpreting
from gaitformer.runtime.devices import pick_device, pick_precision


@pytest.mark.skipif(interpreting(), reason="the interpreter's time is not a speed")
@pytest.mark.benchmark(timer=timer)
@pytest.mark.parametrize("contender", EAGER)
@pytest.mark.parametrize("name", OPERATION_CASES)
def test_operation(benchmark: Any, name: str, contender: str) -> None:
    case, device = OPERATION_CASES[name], pick_device()
    setup = make_setup(PAPER, device, pick_precision("auto", device))
    check_fused(case, setup)
    benchmark.group = name
    benchmark(case.build(setup, contender).run)
