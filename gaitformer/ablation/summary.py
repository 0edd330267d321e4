"""Each variant's rank-1: its mean over the seeds, its spread, and the single values."""

from statistics import fmean, stdev
from typing import Any

from gaitformer.ablation.folder import Cell
from gaitformer.errors import InputError
from gaitformer.evaluation.report import Report, format_columns, format_score, read_results


def _rank1(cell: Cell) -> dict[str, float | None]:
    try:
        result = read_results(cell.scores)
        rank1 = result.get("proxy", result)["rank1"]  # GREW has only its offline proxy
    except (InputError, KeyError):
        raise InputError(f"{cell.scores} is damaged; remove it, and that run is scored again") from None
    return rank1 if isinstance(rank1, dict) else {"proxy rank-1" if "proxy" in result else "rank-1": rank1}


def summarise(cells: list[Cell]) -> Report:
    """Of the cells that are done. The spread is the sample standard deviation, which one seed lacks."""
    variants: dict[str, dict[str, dict[int, float]]] = {cell.variant.name: {} for cell in cells}
    for cell in cells:
        for kind, score in _rank1(cell).items() if cell.is_done else ():
            if score is not None:
                variants[cell.variant.name].setdefault(kind, {})[cell.seed] = score
    results = {
        name: {kind: _statistics(scores) for kind, scores in kinds.items()}
        for name, kinds in variants.items()
    }
    columns = list(dict.fromkeys(kind for kinds in results.values() for kind in kinds))
    table = [["Variant", "Seeds", *(f"  {kind}" for kind in columns)]]
    for name, kinds in results.items():
        seeds = max((len(scores["seeds"]) for scores in kinds.values()), default=0)
        table.append([name, str(seeds), *(f"  {_mean_and_spread(kinds.get(kind))}" for kind in columns)])
    rows = [
        {"variant": name, "probe": kind, **scores, "seeds": len(scores["seeds"])}
        for name, kinds in results.items()
        for kind, scores in kinds.items()
    ]
    text = f"Rank-1 (%): mean ± standard deviation over the seeds\n{format_columns(table)}"
    return Report(text, {"rank1": results}, rows, None)


def _statistics(scores: dict[int, float]) -> dict[str, Any]:
    values = list(scores.values())
    return {"mean": fmean(values), "deviation": stdev(values) if len(values) > 1 else None, "seeds": scores}


def _mean_and_spread(scores: dict[str, Any] | None) -> str:
    if scores is None:
        return "-"
    spread = "" if scores["deviation"] is None else f" ± {format_score(scores['deviation'])}"
    return format_score(scores["mean"]) + spread
