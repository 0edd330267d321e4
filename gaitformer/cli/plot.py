"""Draw the paper's figures from a run, or from saved embeddings and results.

example:
  gaitformer plot similarity runs/small walks/alice-1 --out similarity.png
  gaitformer plot views results.json --out views.pdf
"""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from pathlib import Path
from typing import TYPE_CHECKING

from gaitformer.cli.options import add_run, check_exists, positive, whole
from gaitformer.console import console
from gaitformer.errors import InputError, needs_extra
from gaitformer.outputs import PLOT, check_outputs
from gaitformer.run_folder import check_run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMATS = (".png", ".pdf", ".svg")
_MAX_FRAMES = 1000
_OF_A_WALK = ("similarity", "decomposition", "attention")
# Each kind, and the arguments of its example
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
        if name in (*_OF_A_WALK, "afpe"):
            add_run(kind)
        if name in _OF_A_WALK:
            about = "a walk's folder of frames, or its one file (default: a synthetic walker)"
            kind.add_argument("sequence", nargs="?", type=Path, metavar="SEQUENCE", help=about)
            kind.add_argument(
                "--frames", type=positive, default=90, metavar="N", help="the first N (default: 90)"
            )
        if name == "tsne":
            kind.add_argument("files", nargs="+", type=Path, metavar="FILE.npz", help="a panel for each")
            kind.add_argument("--people", type=positive, default=10, metavar="N", help="default: 10")
            kind.add_argument("--seed", type=whole, default=0, metavar="N", help="draws them (default: 0)")
        if name == "views":
            kind.add_argument("results", type=Path, metavar="FILE.json", help="from `eval` or `score`")
        about = f"{', '.join(_FORMATS)} (default: {name}.png)"
        kind.add_argument("--out", type=Path, default=Path(f"{name}.png"), metavar="FILE", help=about)


def run(args: Namespace) -> None:
    if args.out.suffix.lower() not in _FORMATS:
        raise InputError(f"--out must end in {' or '.join(_FORMATS)}, got {args.out}")
    if args.kind in _OF_A_WALK and args.frames > _MAX_FRAMES:
        raise InputError(f"--frames must be at most {_MAX_FRAMES}, got {args.frames}")
    given = vars(args)
    if "run" in given:
        check_run(args.run)
    inputs = [given.get("sequence"), given.get("results"), *given.get("files", ())]
    check_exists(*inputs)
    check_outputs({PLOT: args.out}, inputs)

    with needs_extra("plot"):
        from gaitformer.plots.figures import plain_text, save

        with plain_text():
            save(draw(args), args.out)
    console.print(f"Wrote {args.out}")


def draw(args: Namespace) -> "Figure":
    if args.kind == "tsne":
        from gaitformer.plots.results import tsne

        return tsne(args.files, args.people, args.seed)

    from gaitformer.data.reading import read_sequence
    from gaitformer.data.walkers import synthetic_walk
    from gaitformer.plots import afpe, inside, results, walk
    from gaitformer.runs import load_run

    if args.kind == "views":
        return results.views(args.results)
    model = load_run(args.run).model
    if args.kind == "afpe":
        return afpe.afpe(model, str(args.run))
    sequence = read_sequence(args.sequence) if args.sequence else synthetic_walk(args.frames)
    title = f"{model.config.description}, on {args.sequence or 'a synthetic walker'}"
    return getattr(walk, args.kind)(inside.look_inside(model, sequence, args.frames, title))
