"""Write a run's model as ONNX, after checking it against PyTorch in onnxruntime.

The file takes `frames` [batch, length, 64, 44] in 0..1 and `frame_numbers` [batch, length], and gives
`embeddings` [batch, parts, dim].

example:
  gaitformer export runs/small model.onnx
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import gaitformer
from gaitformer.cli import options
from gaitformer.runs.folder import check_run
from gaitformer.runtime.console import console


def add_arguments(parser: ArgumentParser) -> None:
    options.add_run(parser)
    parser.add_argument("file", type=Path, metavar="FILE.onnx")
    options.add_precision(parser, "int8 quantises the convolutions, and 16 bits halve the file")


def run(args: Namespace) -> None:
    check_run(args.run)
    model = gaitformer.load(args.run, device="cpu")
    error = model.export(args.file, args.precision)
    console.print(
        f"Wrote {args.file} ({args.file.stat().st_size / 1e6:.1f} MB, {args.precision}). "
        "In onnxruntime it agrees with PyTorch at several batch sizes and lengths "
        f"(relative error {error:.1e}).\n"
        f"Sample as this run does: {model.sampling}."
    )
