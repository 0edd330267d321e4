"""Plots of saved results: t-SNE of embeddings (Figure 6), and rank-1 for each pair of views."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from gaitformer.errors import InputError
from gaitformer.evaluation.cross_view import Cell, ViewGrid
from gaitformer.evaluation.distances import part_distances
from gaitformer.evaluation.embeddings_file import read_embeddings
from gaitformer.evaluation.report import format_score, read_results
from gaitformer.masks.sequence import people as named_people
from gaitformer.reports.plots.figures import new_figure

MAX_PEOPLE = 30
_MAX_SEQUENCES = 150  # of each person
_MARKERS = "o^s"


def tsne(paths: list[Path], people: int, seed: int) -> Figure:
    """Draw a panel for each embeddings file. All show the same people, whom `seed` chooses."""
    if not 2 <= people <= MAX_PEOPLE or seed >= 2**32:
        raise InputError(f"--people must be from 2 to {MAX_PEOPLE}, and --seed below 2^32")
    from sklearn.manifold import TSNE  # it is slow to import, and only this plot needs it

    files, rng = list(map(read_embeddings, paths)), np.random.default_rng(seed)
    shared = sorted(set.intersection(*(set(named_people(file.labels)) for file in files)))
    if len(shared) < 2:
        raise InputError(f"t-SNE needs at least 2 subjects that are in every file, and found {len(shared)}")
    chosen = sorted(rng.permutation(shared)[:people].tolist())
    figure = new_figure(f"t-SNE of {len(chosen)} people: a point is a sequence", 1.5 + 5.5 * len(files), 5.5)
    for axes, path, file in zip(figure.subplots(1, len(files), squeeze=False)[0], paths, files, strict=True):
        subjects = np.array([label.subject for label in file.labels])
        groups = [rng.permutation(np.flatnonzero(subjects == name))[:_MAX_SEQUENCES] for name in chosen]
        kept = np.concatenate(groups)
        distances = part_distances(file.values[kept], file.values[kept])
        if not distances.isfinite().all():
            raise InputError(f"{path} holds embeddings that are not finite")
        perplexity = min(30, (len(kept) - 1) / 3)
        method = TSNE(perplexity=perplexity, metric="precomputed", init="random", random_state=seed)
        points = method.fit_transform(distances.numpy())
        handles = [
            axes.scatter(*points[subjects[kept] == name].T, s=12, c=f"C{n % 10}", marker=_MARKERS[n // 10])
            for n, name in enumerate(chosen)
        ]
        axes.set(title=str(path), xlabel="t-SNE 1", ylabel="t-SNE 2")
    figure.legend(handles, chosen, title="Subject", loc="outside right center", ncols=1 + (len(chosen) > 15))
    return figure


def _read_grids(path: Path) -> dict[str, ViewGrid]:
    kinds = read_results(path).get("cells")
    try:
        grids = {
            kind: ViewGrid({view: {x: Cell(**row[x]) for x in row} for view, row in cells.items()})
            for kind, cells in (kinds or {}).items()
            if cells
        }
    except (TypeError, AttributeError):
        grids = {}
    if not grids:
        raise InputError(f"{path} has no scores by view; only a cross-view protocol gives them")
    return grids


def views(path: Path) -> Figure:
    """Draw a heat map for each probe set in the JSON of `eval` or `score`."""
    grids = _read_grids(path)
    names = sorted({x for grid in grids.values() for view, row in grid.cells.items() for x in (view, *row)})
    side = 1.6 + 0.32 * len(names)
    figure = new_figure(f"Rank-1 by view: {path}", 1 + side * len(grids), side + 0.7)
    panels = figure.subplots(1, len(grids), squeeze=False)[0]
    for axes, (kind, grid) in zip(panels, grids.items(), strict=True):
        cells = [[grid.cells.get(probe, {}).get(gallery) for gallery in names] for probe in names]
        scores = np.array([[cell and cell.rank1() for cell in row] for row in cells], float)
        image = axes.imshow(scores, vmin=0, vmax=100)
        for (row, column), score in np.ndenumerate(scores):
            if np.isfinite(score):
                colour = "white" if score < 60 else "black"
                axes.text(column, row, f"{score:.0f}", ha="center", va="center", size="x-small", color=colour)
        axes.set_xticks(range(len(names)), names, rotation=90)
        axes.set_yticks(range(len(names)), names)
        title = f"{kind}: {format_score(grid.score())} without the diagonal"
        axes.set(title=title, xlabel="Gallery view (degrees)", ylabel="Probe view (degrees)")
    figure.colorbar(image, ax=panels, label="Rank-1 (%)", shrink=0.8)
    return figure
