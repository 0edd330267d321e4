"""`gaitformer.plot` draws one of the paper's figures."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaitformer.errors import InputError, needs_extra
from gaitformer.masks.reading import read_sequence
from gaitformer.runs.run import load_run
from gaitformer.runtime.outputs import PLOT, PLOT_MAKER, PathLike, check_outputs, writing
from gaitformer.simulation.walkers import synthetic_walk

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KINDS = ("similarity", "decomposition", "attention", "afpe", "tsne", "views")
_FORMATS = (".png", ".pdf", ".svg")
_MAX_FRAMES = 1000
# A $ in a path or in a subject's name must not start a formula.
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "axes.titlesize": "medium"}


def plot(
    kind: str,
    source: PathLike | list[PathLike],
    walk: PathLike | None = None,
    *,
    out: PathLike | None = None,
    frames: int = 90,
    people: int = 10,
    seed: int = 0,
) -> "Figure":
    """Draw one of the paper's figures, and return it as a Matplotlib figure. This is `gaitformer plot`.

    Args:
        kind: "similarity", "decomposition", "attention", "afpe", "tsne" or "views".
        source: A run. For "tsne", one or more embeddings files; for "views", the JSON of `evaluate`.
        walk: For the first three kinds, the walk to show. By default a synthetic one.
        out: A .png, .pdf or .svg file to write.
        frames: How many frames to show from the start of the walk, up to 1,000.
        people, seed: For "tsne", how many people to show, and the seed that draws them.

    Example:
        gaitformer.plot("similarity", "runs/small", "walks/alice-1", out="similarity.png")
    """
    paths = list(map(Path, source if isinstance(source, list) else [source]))
    if kind not in _KINDS:
        raise InputError(f"there is no plot called {kind!r}; the kinds are {', '.join(_KINDS)}")
    if out and Path(out).suffix.lower() not in _FORMATS:
        raise InputError(f"--out must end in {' or '.join(_FORMATS)}, got {out}")
    if not 1 <= frames <= _MAX_FRAMES:
        raise InputError(f"--frames must be at least 1 and at most {_MAX_FRAMES}, got {frames}")
    check_outputs({PLOT: out}, [*paths, walk])

    with needs_extra("plot"):
        from matplotlib import rc_context

        with rc_context(_STYLE):
            figure = _draw(kind, paths, walk, frames, people, seed)
            if out:
                with writing(out, PLOT) as file:
                    suffix = Path(out).suffix[1:].lower()
                    figure.savefig(file, format=suffix, dpi=110, metadata={"Creator": PLOT_MAKER})
    return figure


def _draw(
    kind: str, paths: list[Path], path: PathLike | None, frames: int, people: int, seed: int
) -> "Figure":
    from gaitformer.reports.plots import model as of_model
    from gaitformer.reports.plots import results

    if kind == "tsne":
        return results.tsne(paths, people, seed)
    if kind == "views":
        return results.views(paths[0])
    model = load_run(paths[0]).model
    if kind == "afpe":
        return of_model.afpe(model, str(paths[0]))
    sequence = read_sequence(path) if path else synthetic_walk(frames)
    title = f"{model.description}, on {path or 'a synthetic walker'}"
    return getattr(of_model, kind)(of_model.look_inside(model, sequence, frames, title))
