"""pytest-benchmark cases for the operations, forward + backward: `pytest bench/`."""

from typing import Any

import pytest
import torch

from bench.cases import CASES, build_work
from bench.measure import check_agreement
from bench.run import make_setup, parse_arguments
from bench.work import Contender
from gait_kernels.backend import interpreting

OPERATIONS = [
    "position_add",
    "decomposition",
    "cross_attention",
    "two_streams",
    "norm_activation",
    "horizontal_pool",
]


@pytest.mark.skipif(interpreting(), reason="the interpreter's time is not a speed")
@pytest.mark.parametrize("contender", ["reference", "fused"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_operation(benchmark: Any, name: str, contender: Contender) -> None:
    setup = make_setup(parse_arguments([]))
    contenders: list[Contender] = ["reference", contender]
    works = {path: build_work(CASES[name], setup, path) for path in contenders}
    check_agreement(CASES[name], setup, works)

    def run() -> None:
        works[contender].run()
        torch.get_device_module(setup.device).synchronize(setup.device)

    benchmark.group = name
    benchmark(run)
