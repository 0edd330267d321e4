"""Times each family of kernels under other launch settings, and chooses the fastest."""

from collections import defaultdict
from functools import partial
from typing import Any
from unittest.mock import patch

from bench.cases import Case, build_work
from bench.launches import replay_ms, watch
from bench.measure import check_fused
from bench.work import Setup
from gait_kernels import settings
from gait_kernels.settings import DEFAULTS, Setting
from gaitformer.devices import full_precision
from gaitformer.errors import TrainingError
from gaitformer.outputs import Kind, json_with
from gaitformer.training.agreement import ERROR_FLOORS, compare

TUNED = Kind("a file of launch settings", json_with("targets"))
# Factors on the tile and the warps: half and twice the tile, at the same warps and at the same work a thread.
CHANGES = [(1, 1), (0.5, 1), (0.5, 0.5), (2, 1), (2, 2)]
_LEAST_GAIN = 0.03  # less would be noise
Row = dict[str, Any]


def sweep(case: Case, setup: Setup) -> list[Row]:
    """Each family's time in `case` under each setting. One that does not fit or agree has a `failure`."""
    from triton.runtime.errors import OutOfResources

    check_fused(case, setup)
    work, target = build_work(case, setup, "fused"), settings.target(setup.device, setup.dtype)
    present, rows = DEFAULTS | settings.tuned().get(target, {}), list[Row]()
    # Families do not affect each other's time, so all try the same change at once.
    for change in CHANGES:
        trial = {family: _changed(family, setting, *change) for family, setting in present.items()}
        times: dict[str, Row] = defaultdict(lambda: {"ms": 0.0})
        try:
            with patch.dict(settings.tuned(), {target: trial}), full_precision():
                launches, got = watch(case, work.results, partial(replay_ms, setup.device))
            if not rows:
                expected = got
            compare(got, expected, expected, ERROR_FLOORS[setup.dtype])
            for launch in launches:
                times[launch.family]["ms"] += launch.ms
        except (OutOfResources, TrainingError) as error:
            if not rows:
                raise
            times = {row["family"]: {"failure": f"{case.title}: {error}"} for row in rows}
        rows += [
            {
                "target": target,
                "family": family,
                **trial[family]._asdict(),
                "shipped": change == (1, 1),
                **time,
            }
            for family, time in times.items()
            if change == (1, 1) or trial[family] != present[family]
        ]
    return rows


def _changed(family: str, setting: Setting, tile: float, warps: float) -> Setting:
    changed = Setting(int(setting.tile * tile), int(setting.warps * warps))
    return changed if settings.is_allowed(family, changed) else setting


def choose(rows: list[Row]) -> list[Row]:
    """For each family: the shipped setting and the chosen one, with their times summed over the cases."""
    choices = []
    for family in dict.fromkeys(row["family"] for row in rows):
        trials: dict[Setting, list[Row]] = defaultdict(list)
        for row in (row for row in rows if row["family"] == family):
            trials[Setting(row["tile"], row["warps"])].append(row)
        shipped = next(setting for setting, own in trials.items() if own[0]["shipped"])
        ms = {
            setting: sum(row["ms"] for row in own)
            for setting, own in trials.items()
            if all(row.get("ms") for row in own)
        }
        best = min(ms, key=ms.__getitem__, default=shipped)
        best = best if ms and ms[best] < (1 - _LEAST_GAIN) * ms[shipped] else shipped
        failed = sum(any("failure" in row for row in own) for own in trials.values())
        choices.append(
            {"family": family, "shipped": shipped, "chosen": best, "failed": failed}
            | {"shipped_ms": ms.get(shipped), "chosen_ms": ms.get(best)}
        )
    return choices


def tuned_file(record: dict[str, Any]) -> dict[str, Any]:
    """The content of the settings that the kernels read now, with the record's sweep added."""
    content, rows = settings.read_tuned(), record["sweep"]
    target = content["targets"].setdefault(rows[0]["target"], {"settings": {}})
    target["machine"] = record["machine"]
    target["settings"] |= {choice["family"]: choice["chosen"]._asdict() for choice in choose(rows)}
    return content
