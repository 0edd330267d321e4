from bench.publish import PAGE, fill
from bench.tables import format_tables

CEILINGS = {"copy_gb_per_second": 2000, "gmac_per_second": 1000}


def cells(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def test_the_page_shows_the_recorded_results():
    page = PAGE.read_text(encoding="utf-8")
    assert "| Training step" in page and fill(page) == page, "run `python -m bench.publish`"


def test_a_kernel_s_shares_of_the_ceilings():
    row = {"work": "w", "kernel": "k", "bytes": 3e9, "macs": 5e8, "ms": 2.0}
    assert cells(format_tables({"ceilings": CEILINGS, "kernels": [row]}))[0][4:] == [
        "2",
        "1,500",
        "75%",
        "25%",
    ]


def test_a_lost_case_is_named_with_its_fastest_rival():
    def case(title, **times):
        rest = {
            "quartiles_ms": [1, 1],
            "speedup": 1,
            "clips_per_second": 1,
            "peak_mib": 1,
            "gmac_per_clip": 1,
        }
        return {
            "title": title,
            "clips": 1,
            "paths": {name: {"median_ms": ms} | rest for name, ms in times.items()},
        }

    cases = {"a": case("Won", reference=3, fused=2), "b": case("Lost", reference=9, algebra=3, fused=4)}
    assert format_tables({"ceilings": CEILINGS, "cases": cases}, ["cases"]).endswith(
        ":\n\n- Lost: 0.75x of `algebra`"
    )


def test_the_sweep_s_fastest_setting():
    trials = [
        {"family": "f", "tile": 64, "warps": 4, "shipped": True, "ms": 3.0},
        {"family": "f", "tile": 32, "warps": 2, "shipped": False, "ms": 2.0},
        {"family": "f", "tile": 16, "warps": 2, "shipped": False, "failure": "wrong"},
    ]
    assert cells(format_tables({"sweep": trials})) == [["f", "64, 4", "3", "32, 2", "2", "1"]]


def test_each_target_gets_its_verdict():
    times = {"reference": (56, 100), "compiled": (39, 90), "fused": (20, 41)}
    paths = {name: {"median_ms": ms, "peak_mib": peak} for name, (ms, peak) in times.items()}
    cases = {"training_step": {"title": "Step", "paths": paths}, "one_clip": {"title": "One", "paths": {}}}
    record = {"preset": "oumvlp", "machine": {"triton": "3.6"}, "cases": cases}
    assert [row[2:] for row in cells(format_tables(record, ["targets"]))][:4] == [
        ["2.80x", "2.8x", "reached"],
        ["1.95x", "2x", "missed"],
        ["41%", "40%", "missed"],
        ["-", "5x", "not measured"],
    ]
