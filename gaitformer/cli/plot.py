"""Draw the paper's figures from a run, or from saved embeddings and results.

example:
  gaitformer plot similarity runs/small walks/alice-1 --out similarity.png
  gaitformer plot views results.json --out views.pdf
"""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from pathlib import Path

import gaitformer
from gaitformer.cli import options
from gaitformer.cli.options import positive, whole
from gaitformer.errors import check_exists
from gaitformer.runtime.console import console

_OF_A_WALK = ("similarity", "decomposition", "attention")
# Each kind's description, and the arguments of its example
_KINDS = {
    "similarity": ("Similarity of a walk's frames, with their silhouettes (Figures 4 and 5)", "runs/small"),
    "decomposition": ("A walk's trend and seasonal part", "runs/small walks/alice-1"),
    "attention": ("TAM's attention over a walk's frames", "runs/small walks/alice-1"),
    "afpe": ("AFPE's bases and table (Figure 9)", "runs/small"),
    "tsne": ("t-SNE of a few people's embeddings (Figure 6)", "without-tpa.npz with-tpa.npz"),
    "views": ("Rank-1 for each pair of views", "results.json"),
}


def add_arguments(parser: ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True, metavar="KIND")
    for name, (text, example) in _KINDS.items():
        description = f"{text}.\n\nexample:\n  gaitformer plot {name} {example} --out {name}.png"
        kind = kinds.add_parser(
            name, help=text, description=description, formatter_class=RawDescriptionHelpFormatter
        )
        if name == "tsne":
            kind.add_argument("source", nargs="+", type=Path, metavar="FILE.npz", help="a panel for each")
            kind.add_argument("--people", type=positive, default=10, metavar="N", help="default: 10")
            kind.add_argument("--seed", type=whole, default=0, metavar="N", help="draws them (default: 0)")
        elif name == "views":
            kind.add_argument("source", type=Path, metavar="FILE.json", help="from `eval` or `score`")
        else:
            kind.add_argument("source", type=Path, metavar="RUN", help="a folder that `train` wrote")
        if name in _OF_A_WALK:
            about = "a folder of frames, or one file (default: a synthetic walker)"
            kind.add_argument("walk", nargs="?", type=Path, metavar="SEQUENCE", help=about)
            kind.add_argument(
                "--frames", type=positive, default=90, metavar="N", help="default: the first 90"
            )
        options.add_plugin(kind)
        about = f".png, .pdf or .svg (default: {name}.png)"
        kind.add_argument("--out", type=Path, default=Path(f"{name}.png"), metavar="FILE", help=about)


def run(args: Namespace) -> None:
    check_exists(*(args.source if args.kind == "tsne" else [args.source]), vars(args).get("walk"))
    gaitformer.plot(**options.keywords(args))
    console.print(f"Wrote {args.out}")
