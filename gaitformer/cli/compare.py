"""Set results side by side as a Markdown, LaTeX or CSV table, with the mean and spread over seeds.

A RESULT is the JSON file of `eval` or `score`, or a folder of `ablate`. Files whose paths differ only in a
seed, such as mine/seed-0/eval.json and mine/seed-1/eval.json, make one row. NAME=RESULT puts a file in the
row NAME. Results of different protocols or test subjects are refused.

example:
  gaitformer compare results/gaitset.json results/ours-seed*.json --format latex
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import gaitformer
from gaitformer.runtime.console import console, print_error


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("results", nargs="+", metavar="[NAME=]RESULT")
    parser.add_argument("--format", choices=["markdown", "latex", "csv"], default="markdown")


def run(args: Namespace) -> None:
    results = [x if "=" not in x or Path(x).exists() else tuple(x.split("=", 1)) for x in args.results]
    table = gaitformer.compare(results, args.format)
    console.print(str(table))
    print_error("\n".join(table.notes))
