import json

import pytest

from bench.report import PAGE, Record, fill, format_tables, merge, read_record, write_tuned
from gait_kernels import settings
from gait_kernels.settings import Setting

MACHINE = {"device": "H100", "threads": 1, "torch": "2.11", "triton": "3.6", "precision": "bf16"}
MACHINE |= {"size": "oumvlp", "fused_path": "Triton kernels"}
CEILINGS = {"copy_gb_per_second": 2000, "gmac_per_second": 1000}


def cells(name, **tables):
    lines = format_tables(Record(MACHINE, CEILINGS, tables), [name]).splitlines()
    return [[cell.strip() for cell in line.split(" |")[:-1]] for line in (x[1:] for x in lines[2:])]


def case(title, **paths):
    return [{"Case": title, "Path": name, "ms": ms, "Peak MiB": mib} for name, (ms, mib) in paths.items()]


def test_the_page_shows_the_recorded_results():
    page = PAGE.read_text(encoding="utf-8")
    assert "| Training step" in page and fill(page) == page, "run `python -m bench.report`"


def test_a_table_s_cells():
    rows = [
        {"Case": "a|b\nc", "ms": 1234.5, "Empty": None, "_hidden": 1},
        {"Case": "a|b\nc", "ms": 0.012345, "Launches": 1314},
    ]
    assert cells("any", any=rows) == [[r"a\|b c", "1,234", "-"], ["", "0.0123", "1,314"]]


def test_a_lost_case_is_named_with_its_fastest_rival():
    cases = case("Won", reference=(3, 1), fused=(2, 1)) + case("Failed", reference=(3, 1))
    cases += case("Lost", reference=(9, 1), algebra=(3, 1), fused=(4, 1))
    assert cells("losses", cases=cases) == [["Failed", "reference", "-"], ["Lost", "algebra", "0.75"]]


def test_each_target_gets_its_verdict():
    cases = case("Training step", reference=(56, 100), compiled=(39, 90), fused=(20, 41))
    assert [row[2:] for row in cells("targets", cases=cases + case("TPA", fused=(1, 1)))][:4] == [
        ["2.8", "2.8", "reached"],
        ["1.95", "2", "missed"],
        ["0.41", "0.4", "missed"],
        ["-", "6", "not measured"],
    ]


def test_a_target_is_held_against_the_fastest_compiled_rival_at_its_best():
    cases = case("Training step", compiled=(50, 1), fused=(30, 1), **{"written-out": (44, 1)})
    cases[1]["ms as a graph"], cases[2]["ms as a graph"] = 20, 38
    assert cells("targets", cases=cases)[1][1:] == ["speed-up over written-out", "1.9", "2", "missed"]


def test_the_kernels_read_the_setting_that_was_fastest_over_all_cases_and_failed_in_none(
    tmp_path, monkeypatch
):
    def rows(family, *trials):
        return [
            {"target": "sm_90 float16", "family": family, "setting": [tile, 4], "shipped": tile == 128}
            | ({"failure": "wrong"} if ms is None else {"ms": ms})
            for tile, ms in trials
        ]

    sweep = rows("position_add", (128, 3.0), (64, 1.0), (256, 2.5), (32, 0.1))
    sweep += rows("position_add", (128, 3.0), (64, 9.0), (256, 2.5), (32, None))
    sweep += rows("decomposition", (128, 1.0), (64, 0.99))  # within the noise
    write_tuned(Record(MACHINE, CEILINGS, {"sweep": sweep}), tmp_path / "tuned.json")
    monkeypatch.setenv(settings.VARIABLE, str(tmp_path / "tuned.json"))
    chosen = settings.tuned.__wrapped__()["sm_90 float16"]
    assert chosen == {"position_add": Setting(256, 4), "decomposition": Setting(128, 4)}
    assert cells("sweep", sweep=sweep)[0] == ["position_add", "(128, 4)", "6", "(256, 4)", "5", "1"]


def test_calls_on_one_card_are_published_together_and_no_others():
    first = Record(MACHINE, CEILINGS, {"cases": case("a", fused=(1, 1)) + case("b", fused=(1, 1))})
    second = Record(MACHINE, {}, {"cases": case("b", fused=(2, 2)), "kernels": [{"Case": "c"}]})
    cases = case("a", fused=(1, 1)) + case("b", fused=(2, 2))
    assert merge([first, second]) == Record(MACHINE, CEILINGS, second.tables | {"cases": cases})
    for other in ({"size": "tiny"}, {"device": "T4"}):
        with pytest.raises(ValueError, match="one card"):
            merge([first, Record(MACHINE | other, CEILINGS)])


def test_a_record_of_another_format_is_refused(tmp_path):
    (tmp_path / "gpu.json").write_text(json.dumps({"format_version": 1, "machine": MACHINE}))
    with pytest.raises(ValueError, match="not from this release"):
        read_record(tmp_path / "gpu.json")
