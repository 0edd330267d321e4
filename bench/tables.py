"""Markdown tables from the benchmark's JSON, for the terminal and for docs/benchmarks.md."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from bench.tuning import choose

Record = dict[str, Any]

# How many times as fast as each rival the fused path should be, on an H100 in bf16 at 256 clips.
TARGETS: dict[str, dict[str, float]] = {
    "tpa": {"reference": 6, "compiled": 3, "algebra": 1.5},
    "training_step": {"reference": 2.8, "compiled": 2},
    "embedding": {"reference": 2, "compiled": 1.3},
    "one_clip": {"reference": 5, "compiled": 1},
}
MEMORY_TARGET = 0.4  # of the reference's peak, in a training step


def _table(header: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    """Padded, to read well in a terminal too."""
    rows = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in (header, *body)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _ms(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _share(part: float | None, whole: float | None) -> str:
    return "-" if part is None or whole is None else f"{100 * part / whole:.0f}%"


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _gain(case: Record, rival: str) -> Any:
    """How many times as fast as `rival` the fused path is, or None unless both have been timed."""
    paths = case["paths"]
    return (
        paths[rival]["median_ms"] / paths["fused"]["median_ms"] if paths.keys() >= {rival, "fused"} else None
    )


def _machine(record: Record) -> str:
    machine, ceilings = record["machine"], record.get("ceilings", {})
    versions = "".join(f", {name} {machine[name]}" for name in ("torch", "triton") if machine[name])
    text = (
        f"{machine['device']}, {machine['threads']} threads{versions}, {record['precision']}. "
        f"Whole model: `{record['preset']}`. Fused path: {machine['fused_path']}."
    )
    if ceilings.get("copy_gb_per_second"):
        text += (
            f"\nCeilings in the same run: a copy moves {ceilings['copy_gb_per_second']:,.0f} GB/s, "
            f"and a large matmul does {ceilings['gmac_per_second']:,.0f} GMAC/s."
        )
    return text


def _cases(record: Record) -> str:
    rows, losses = [], []
    for case in record["cases"].values():
        for index, (path, result) in enumerate(paths := case["paths"].items()):
            gmac = result["gmac_per_clip"]
            rows.append(
                [
                    *(["", ""] if index else [case["title"], str(case["clips"])]),
                    path,
                    _ms(result["median_ms"]),
                    "-".join(map(_ms, result["quartiles_ms"])),
                    _times(result["speedup"]),
                    f"{result['clips_per_second']:,.1f}",
                    f"{result['peak_mib']:,.0f}",
                    "-" if gmac is None else f"{gmac:.3f}",
                    _share(gmac and gmac * result["clips_per_second"], record["ceilings"]["gmac_per_second"]),
                ]
            )
        gains = [(_gain(case, path), path) for path, _ in paths if "fused" not in path]
        if "fused" not in case["paths"]:
            losses.append(f"- {case['title']}: it failed")
        elif gains and min(gains)[0] < 1:
            losses.append("- {}: {:.2f}x of `{}`".format(case["title"], *min(gains)))
    header = "Case,Clips,Path,Median ms,Quartiles,Speed-up,Clips/s,Peak MiB,GMAC/clip,Of matmul".split(",")  # noqa: SIM905
    verdict = (
        "\n".join(["Where `fused` loses to its fastest rival:\n", *losses])
        if losses
        else "`fused` loses no case."
    )
    return f"{_table(header, rows)}\n\n{verdict}"


def _targets(record: Record) -> str:
    """Only for the paper's size in Triton, which the targets are for."""
    if record["preset"] != "oumvlp" or not record["machine"]["triton"]:
        return ""
    rows = []
    for name, case in ((name, record["cases"][name]) for name in TARGETS if name in record["cases"]):
        for rival, target in TARGETS[name].items():
            gain = _gain(case, rival)
            verdict = "not measured" if gain is None else "reached" if gain >= target else "missed"
            rows.append([case["title"], f"speed over `{rival}`", _times(gain), f"{target}x", verdict])
        if name == "training_step" and _gain(case, "reference"):
            fused, reference = (case["paths"][path]["peak_mib"] for path in ("fused", "reference"))
            verdict = "reached" if fused <= MEMORY_TARGET * reference else "missed"
            rows.append(
                [case["title"], "peak memory", _share(fused, reference), _share(MEMORY_TARGET, 1), verdict]
            )
    return _table(["Case", "What", "Fused", "Target on an H100", "Verdict"], rows) if rows else ""


def _commands(record: Record) -> str:
    rows = [
        [
            f"`{row['command']}`",
            row["precision"],
            f"{row['seconds']:.1f}",
            *(_ms(row[key]) for key in ("clips_per_second", "network_clips_per_second")),
            _share(row["clips_per_second"], row["network_clips_per_second"]),
        ]
        for row in record["commands"]
    ]
    return _table(["Command", "Precision", "Whole s", "Clips/s", "Network alone", "Of that"], rows)


def _training(record: Record) -> str:
    training, scores = record["training"], record["training"]["scores"]
    data = "synthetic walkers" if training["synthetic"] else f"subjects {scores['test_subjects']}"
    row = [f"{scores['step']:,} of {training['planned_steps']:,}", f"{training['seconds']:.0f}"]
    row += [f"{value:.1f}" for value in scores["rank1"].values()]
    return _table(
        ["Steps", "Seconds in this call", *(f"Rank-1 {name}, {data}" for name in scores["rank1"])], [row]
    )


def _stages(record: Record) -> str:
    rows = [[name, x["status"], str(x.get("ended_at_second", "-"))] for name, x in record["stages"].items()]
    return _table(["Stage", "Status", "Ended at second"], rows)


def _tests(record: Record) -> str:
    rows = [[title, *map(str, counts.values())] for title, counts in record["tests"].items()]
    return _table(["Tests", "Passed", "Skipped", "Failed", "Not run"], rows)


def _breakdown(record: Record) -> str:
    reference, fused = (record["breakdown"][path] for path in ("reference", "fused"))
    rows = [
        [stage, _ms(ms), _ms(fused[stage]), f"{ms / fused[stage]:.2f}x"] for stage, ms in reference.items()
    ]
    return _table(["Stage", "Reference ms", "Fused ms", "Speed-up"], rows)


def _scaling(record: Record) -> str:
    rows = []
    for point in sorted(record["scaling"], key=lambda point: (point["case"], point["steps"], point["clips"])):
        paths = [point["paths"].get(path) for path in ("reference", "fused")]
        times = [_ms(path["median_ms"]) if path else "out of memory" for path in paths]
        peaks = [f"{path['peak_mib']:,.0f}" if path else "-" for path in paths]
        speedup = f"{paths[0]['median_ms'] / paths[1]['median_ms']:.2f}x" if all(paths) else "-"
        times[1] = times[1] if paths[0] else "-"
        rows.append([point["case"], str(point["clips"]), str(point["steps"]), *times, speedup, *peaks])
    return _table(
        ["Case", "Clips", "T", "Reference ms", "Fused ms", "Speed-up", "Reference MiB", "Fused MiB"], rows
    )


def _counts(record: Record) -> str:
    counts = record["counts"]
    reference, fused = counts["reference"], counts["fused"]
    names = {
        "launches": "Launches",
        "triton_launches": "of them in Triton",
        "bytes": "GB read and written",
        "convolution_bytes": "of them by convolutions",
        "saved_bytes": "GB saved for the backward",
        "peak_bytes": "GB held at the peak",
    }
    rows = [
        [
            title,
            *(f"{path[key] / 1e9:.2f}" if "bytes" in key else str(path[key]) for path in (reference, fused)),
            _share(fused[key], reference[key] or None),
        ]
        for key, title in names.items()
    ]
    return _table(
        [f"One step of {counts['clips']} clips in bf16, counted", "Reference", "Fused", "Share"], rows
    )


def _kernel_rows(rows: list[Record], more: Callable[[Record], list[str]]) -> Iterable[list[str]]:
    for index, row in enumerate(rows):
        work = "" if index and rows[index - 1]["work"] == row["work"] else row["work"]
        yield [
            work,
            f"`{row['kernel']}`",
            f"{row['bytes'] / 1e6:,.1f}",
            f"{row['macs'] / 1e6:,.0f}",
            *more(row),
        ]


def _counted_kernels(record: Record) -> str:
    header = [f"Work, {record['counts']['clips']} clips in bf16", "Kernel", "MB", "MMAC"]
    return _table(header, _kernel_rows(record["counts"]["kernels"], lambda _: []))


def _kernels(record: Record) -> str:
    def speeds(row: Record) -> list[str]:
        if row["ms"] is None:
            return ["-"] * 4
        bandwidth, rate = row["bytes"] / row["ms"] / 1e6, row["macs"] / row["ms"] / 1e6
        copy, matmul = (record["ceilings"][name] for name in ("copy_gb_per_second", "gmac_per_second"))
        return [_ms(row["ms"]), f"{bandwidth:,.0f}", _share(bandwidth, copy), _share(rate, matmul)]

    header = ["Work", "Kernel", "MB", "MMAC", "ms", "GB/s", "Of copy", "Of matmul"]
    return _table(header, _kernel_rows(record["kernels"], speeds))


def _sweep(record: Record) -> str:
    rows = []
    for choice in choose(record["sweep"]):
        cells = [("{}, {}".format(*choice[key]), _ms(choice[f"{key}_ms"])) for key in ("shipped", "chosen")]
        rows.append([choice["family"], *cells[0], *cells[1], str(choice["failed"])])
    return _table(["Family", "Shipped tile, warps", "ms", "Chosen", "ms", "Failed"], rows)


def _micro_batch(record: Record) -> str:
    rows = [
        [str(row["micro_batch"]), f"{row['peak_mib']:,.0f}", _ms(row["median_ms"])]
        for row in record["micro_batch"]
    ]
    return _table([f"micro_batch, of {record['micro_batch'][0]['clips']} clips", "Peak MiB", "Step ms"], rows)


def _data(record: Record) -> str:
    return _table(
        ["What", "Measured"], ([row["what"], f"{_ms(row['value'])} {row['unit']}"] for row in record["data"])
    )


# Each table's name, the part of the record that it needs, and what writes it.
TABLES: dict[str, tuple[str, Callable[[Record], str]]] = {
    "machine": ("machine", _machine),
    "stages": ("stages", _stages),
    "tests": ("tests", _tests),
    "failures": ("failures", lambda record: _table(["Failed", "Why"], record["failures"].items())),
    "targets": ("cases", _targets),
    "cases": ("cases", _cases),
    "commands": ("commands", _commands),
    "training": ("training", _training),
    "breakdown": ("breakdown", _breakdown),
    "scaling": ("scaling", _scaling),
    "kernels": ("kernels", _kernels),
    "sweep": ("sweep", _sweep),
    "micro_batch": ("micro_batch", _micro_batch),
    "data": ("data", _data),
    "counts": ("counts", _counts),
    "counted kernels": ("counts", _counted_kernels),
}


def format_tables(record: Record, names: Iterable[str] = TABLES) -> str:
    """Those of the tables for which the record has results."""
    return "\n\n".join(
        filter(None, (TABLES[name][1](record) for name in names if record.get(TABLES[name][0])))
    )
