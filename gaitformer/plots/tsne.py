"""Figure 6: t-SNE of a few people's sequences, by the distance that retrieval uses."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from gaitformer.data.labels import people as named_people
from gaitformer.errors import InputError
from gaitformer.evaluation.distances import part_distances
from gaitformer.evaluation.embeddings_file import read_embeddings
from gaitformer.plots.figures import new_figure

MAX_PEOPLE = 30
_MAX_SEQUENCES = 150  # of each person
_MARKERS = "o^s"


def tsne(paths: list[Path], people: int, seed: int) -> Figure:
    """A panel for each file, of the same people, whom `seed` draws."""
    if not 2 <= people <= MAX_PEOPLE or seed >= 2**32:
        raise InputError(f"--people must be from 2 to {MAX_PEOPLE}, and --seed below 2^32")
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
