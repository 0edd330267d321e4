from bench.publish import PAGE, fill
from bench.tables import format_tables

CEILINGS = {"copy_gb_per_second": 2000, "gmac_per_second": 1000}


def test_the_page_shows_the_recorded_results():
    page = PAGE.read_text(encoding="utf-8")
    assert "| Training step" in page and fill(page) == page, "run `python -m bench.publish`"


def test_a_kernel_s_shares_of_the_ceilings():
    row = {"work": "w", "kernel": "k", "bytes": 3e9, "macs": 5e8, "ms": 2.0}
    cells = format_tables({"ceilings": CEILINGS, "kernels": [row]}).splitlines()[2].split("|")
    assert [cell.strip() for cell in cells[5:9]] == ["2", "1,500", "75%", "25%"]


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
    assert format_tables({"ceilings": CEILINGS, "cases": cases}).endswith(":\n\n- Lost: 0.75x of `algebra`")


def test_the_sweep_s_fastest_setting():
    trials = [
        {"family": "f", "tile": 64, "warps": 4, "shipped": True, "ms": 3.0},
        {"family": "f", "tile": 32, "warps": 2, "shipped": False, "ms": 2.0},
        {"family": "f", "tile": 16, "warps": 2, "shipped": False, "failure": "wrong"},
    ]
    assert "| Setting(64, 4) | 3  | Setting(32, 2) | 2  | 1 " in format_tables({"sweep": trials})
