import csv
import json
from pathlib import Path

import pytest

import gaitformer
from gaitformer.errors import InputError
from tests.helpers import gaitformer as command


@pytest.fixture
def result(tmp_path):
    def write(name, nm, cl=50.0, **others):
        content = {"format_version": 1, "protocol": "casia-b", "test_subjects": "075-124", "weights": name}
        (path := tmp_path / f"{name}.json").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content | {"rank1": {"NM": nm, "CL": cl}} | others))
        return path

    return write


def cells(table, separator):
    return [
        [x.strip() for x in line.strip("|\\ ").split(separator)]
        for line in table.splitlines()
        if separator in line
    ]


def test_seeds_share_a_row_in_every_format(result, capsys):
    files = [
        result("ours/seed-0/eval", 90),
        result("base/eval", 80.04, None),
        result("ours/seed-1/eval", 93, 51),
    ]
    expected = [
        ["Model", "Seeds", "NM", "CL"],
        ["ours", "2", "91.5 ± 2.1", "50.5 ± 0.7"],
        ["base", "1", "80.0", "-"],
    ]
    tables = {}
    for format in ("markdown", "latex", "csv"):
        assert command("compare", *files, "--format", format) == 0
        tables[format] = capsys.readouterr().out
    header, _, *rows = cells(tables["markdown"], "|")
    assert [header, *rows] == expected
    assert cells(tables["latex"].replace(r"$\pm$", "±"), "&") == expected
    assert tables["csv"].splitlines() == [
        "model,seeds,NM,NM deviation,CL,CL deviation",
        "ours,2,91.5,2.1,50.5,0.7",
        "base,1,80.0,,,",
    ]


def test_numbers_are_seeds_only_where_the_files_say_so(result):
    def rows(recipes, seeds):
        files = [
            result(f"run{n}", 90, recipe=x, seed=y)
            for n, (x, y) in enumerate(zip(recipes, seeds, strict=True))
        ]
        return list(gaitformer.compare(files).scores)

    assert rows("aa", (0, 1)) == ["run"]
    assert rows("ab", (0, 1)) == rows("aa", (0, 0)) == ["run0", "run1"]


def test_each_rank_has_its_own_columns(result):
    scores = gaitformer.compare([result("a", 90, rank5={"NM": 99, "CL": 70})]).scores["a"]
    assert {x: y["mean"] for x, y in scores.items()} == {"NM": 90, "CL": 50, "NM Rank-5": 99, "CL Rank-5": 70}


def test_names_stay_text(result):
    named = [("=a|b_c & 5% [x]", result("a", 90))]
    assert r"| =a\|b\_c \& 5% \[x\] |" in str(gaitformer.compare(named))
    assert r"=a\textbar{}b\_c \& 5\% {[}x]" in str(gaitformer.compare(named, "latex"))
    assert list(csv.reader(str(gaitformer.compare(named, "csv")).splitlines()))[1][0] == "'=a|b_c & 5% [x]"


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"protocol": "ou-mvlp"}, r"different protocols \(casia-b; ou-mvlp\)"),
        ({"test_subjects": "075-100"}, "different test subjects"),
        ({"rank1": {"NM": 1}}, "different scores"),
        ({"rank1": {"NM": "high", "CL": 1}}, "the score NM must be a number"),
        ({"weights": "a-seed0"}, "same weights"),
        ({"recipe": "other"}, "more than the seed"),
    ],
)
def test_unlike_results_are_refused(result, other, message):
    with pytest.raises(InputError, match=message):
        gaitformer.compare([result("a-seed0", 90, recipe="one"), result("a-seed1", 91, **other)])


def test_it_reads_what_eval_score_and_ablate_write(tiny_run, walkers, tmp_path):
    files = {"json": tmp_path / "eval.json", "embeddings": tmp_path / "saved.npz"}
    report = gaitformer.evaluate(tiny_run, walkers, **files)
    gaitformer.score(files["embeddings"], "casia-b", subjects="5-7", json=tmp_path / "score.json")
    scores = gaitformer.compare([tmp_path / "eval.json", tmp_path / "score.json"]).scores
    assert scores["eval"] == scores["score"] and scores["eval"]["NM"]["mean"] == report.rank1["NM"]
    ablation = Path(__file__).parent.parent / "fixtures/release-0.3/ablation"
    assert gaitformer.compare([ablation / "results.json"]).scores["full"]["Rank-1"]["mean"] == 40
