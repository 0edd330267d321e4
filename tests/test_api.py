"""The Python functions take plain strings, and give what their commands write."""

import json
import pickle
from pathlib import Path

import pytest

import gaitformer
from gaitformer.config.files import dump_config
from tests import helpers


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_prepare_evaluate_and_score_agree_with_the_command(tiny_run, walkers, capsys):
    assert helpers.gaitformer("eval", tiny_run, "--data", walkers, "--json", "command.json") == 0
    printed, expected = capsys.readouterr().out, json.loads(Path("command.json").read_text())
    store = gaitformer.prepare(str(walkers), "store")
    results = gaitformer.evaluate(str(tiny_run), data=store, embeddings="e.npz", csv="r.csv")
    assert {"format_version": 1} | results.json == expected and printed.endswith(f"{results}\n")
    assert results.rank1["NM"] == expected["rank1"]["NM"] and Path("r.csv").exists()
    assert gaitformer.score("e.npz", "casia-b", subjects="5-7").cells == results.cells
    assert pickle.loads(pickle.dumps(results)) == results
    with pytest.raises(AttributeError, match=r"no 'mAP'; they have .*rank1"):
        _ = results.mAP


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "precision must be one of"),
        ({"subject_level": -1}, "at least 0"),
        ({"subjects": "x"}, "numbers or rising ranges"),
        ({"partition": "missing.json"}, "is not a file"),
        ({"data": "missing"}, "does not exist"),
    ],
)
def test_a_bad_argument_is_a_value_error(tiny_run, walkers, options, message):
    with pytest.raises(ValueError, match=message):
        gaitformer.evaluate(tiny_run, **{"data": walkers} | options)


def test_ablate_takes_settings_and_gives_each_seed_s_score(walkers, monkeypatch):
    monkeypatch.setattr("gaitformer.training.ablation.run_cells", helpers.run_cells_here)
    Path("grid.yaml").write_text("max: {model.temporal: max}\n")
    Path("tiny.yaml").write_text(dump_config(helpers.tiny_config()))
    results = gaitformer.ablate("grid.yaml", "tiny.yaml", data=str(walkers), out="out", seeds=[7], steps=1)
    alone = gaitformer.evaluate("out/max/seed-7", walkers)
    assert results.rank1["max"]["BG"]["seeds"] == {7: alone.rank1["BG"]} and alone.step == 1


def test_complexity_counts_the_model_s_parameters():
    (row,) = gaitformer.complexity("demo", speed=False).models
    assert row["parameters"] == sum(x.numel() for x in gaitformer.build_model("demo").parameters())
