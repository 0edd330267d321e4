"""Fills torch.compile's cache on disk: `python -m bench.warm_up CASE:PATH ... [run.py's options]`."""

import sys
from typing import cast

import torch

from bench.cases import CASES, build_work
from bench.run import make_setup, parse_arguments
from bench.work import Contender


def main(arguments: list[str]) -> None:
    setup = make_setup(parse_arguments([word for word in arguments if ":" not in word]))
    for case, contender in (word.split(":") for word in arguments if ":" in word):
        torch.compiler.reset()
        build_work(CASES[case], setup, cast(Contender, contender)).run()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(sys.argv[1:])
