"""Scores a run by its data set's protocol, and notes each search whose nearest sequence is someone else's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gaitformer.data.footage import Videos
from gaitformer.data.labels import Naming
from gaitformer.data.source import load_sequences
from gaitformer.evaluation.distances import Comparisons
from gaitformer.evaluation.protocols import protocol_of
from gaitformer.evaluation.scoring import Scoring, who_is_scored
from gaitformer.inference.evaluate import check_unsure, open_for, split_to_test
from gaitformer.inference.recognizer import Recognizer
from gaitformer.masks.sequence import Sequence
from gaitformer.runtime.console import console, counting


class Failure(NamedTuple):
    probe: int
    nearest: int
    match: int  # the nearest sequence of the right person
    nearest_distance: float
    match_distance: float


class Failures(NamedTuple):
    sequences: list[Sequence]
    worst: list[Failure]  # one for each failed probe, by how much nearer the wrong person is
    probes: int
    table: str


class _Recorder(Comparisons):
    """Notes the failed searches of any protocol, since all of them pass through `_chunks`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.failures: dict[int, Failure] = {}
        self.probes: set[int] = set()
        self._views = torch.arange(len(self.labels))  # a probe never meets those of its own number
        self._by_view, self._sizes = False, list[int]()

    def match_ranks_by_view(self, probes: list[int], gallery: list[int]) -> Iterator[list[list[int]]]:
        """Search as usual, and note only failures across views, as the headline score counts them."""
        self._leave_out_own_view()
        return super().match_ranks_by_view(probes, gallery)

    def first_matches(
        self, probes: list[int], galleries: list[list[int]], counted: bool = True
    ) -> NDArray[np.int64]:
        """Search each view's gallery as usual, and note the failures outside the probe's own view."""
        self._leave_out_own_view()
        self._sizes = list(map(len, galleries))
        found, self._sizes = super().first_matches(probes, galleries, counted), []
        return found

    def _leave_out_own_view(self) -> None:
        if not self._by_view:
            views = {view: number for number, view in enumerate({label.view for label in self.labels})}
            own = [views[x.view] if x.view else -1 - index for index, x in enumerate(self.labels)]
            self._views, self._by_view = torch.tensor(own), True

    def _chunks(self, probes: list[int], gallery: list[int], counted: bool = True) -> Iterator[Tensor]:
        done, sizes = 0, self._sizes or [len(gallery)]
        for rows in super()._chunks(probes, gallery, counted):
            own = torch.tensor(probes[done : (done := done + len(rows))])
            for columns, distances in zip(
                torch.tensor(gallery).split(sizes), rows.split(sizes, 1), strict=True
            ):
                self._search(own, columns, distances)
            yield rows

    def _search(self, probes: Tensor, gallery: Tensor, distances: Tensor) -> None:
        allowed = self._views[gallery] != self._views[probes, None]
        is_own = self._subjects[gallery] == self._subjects[probes, None]
        wrong, right = (distances.where(allowed & x, torch.inf).min(dim=1) for x in (~is_own, is_own))
        fields = probes, gallery[wrong.indices], gallery[right.indices], wrong.values, right.values
        for search in zip(*(x[right.values.isfinite()].tolist() for x in fields), strict=True):
            self._note(Failure(*search))

    def _note(self, search: Failure) -> None:
        self.probes.add(search.probe)
        if search.nearest_distance <= search.match_distance:
            self.failures[search.probe] = min(search, self.failures.get(search.probe, search), key=_margin)


def _margin(failure: Failure) -> float:
    return failure.nearest_distance / (failure.match_distance or 1)


def find_failures(
    model: Recognizer, path: Path, scoring: Scoring, naming: Naming, axes: str, videos: Videos
) -> Failures:
    with open_for(model.run, path, scoring, naming, axes, videos) as data:
        check_unsure(data, model.run, scoring)
        split = split_to_test(data, model.run, scoring)
        chosen = scoring.select(data.dataset, data.labels, split, path, probes=False)
        sequences = load_sequences(data, chosen, split.test, "test")
    console.print(model.path)
    with counting("Embedding", len(sequences)) as advance:
        values = model.batches(sequences, advance)
    recorder = _Recorder(values, [x.label for x in sequences], torch.device("cpu"))
    scores = protocol_of(data.dataset).score(recorder, split).text
    table = f"Test subjects: {who_is_scored(split, recorder.labels)}.\n{scores}"
    return Failures(sequences, sorted(recorder.failures.values(), key=_margin), len(recorder.probes), table)
