import pytest
import torch
from torch._subclasses import FakeTensorMode

from bench import cases, commands
from bench.cases import CASES, Case, Contender, Work
from bench.measure import peak_bytes
from bench.report import plot, read_record
from bench.run import main
from gait_kernels.backend import force_backend
from gaitformer import Embedder
from gaitformer.runtime.devices import pick_device
from tests.helpers import break_kernel
from tests.processes import ROOT, run_python

# On the CPU also where there is a GPU: at this size, a GPU's peaks would be cuDNN's workspace.
TINY = ["--tiny", "--repeats", "1", "--device", "cpu"]


@pytest.fixture
def measured(tmp_path, monkeypatch):
    ceilings = {"gmac_per_second": 1e3, "copy_gb_per_second": 1e3}
    monkeypatch.setattr("bench.run.measure_ceilings", lambda _: ceilings)

    def run(*options):
        status = main([*TINY, *options, "--json", str(tmp_path / "out.json")])
        return status, read_record(tmp_path / "out.json")

    return run


def column(rows, heading):
    return [row[heading] for row in rows]


def test_every_case_and_section_reaches_the_tables_the_json_and_the_plot(tmp_path):
    options = ["--no-compile", "--sections", "cases", "breakdown", "scaling", "data", "micro_batch"]
    tables = run_python(ROOT / "bench/run.py", *TINY, *options, "--json", tmp_path / "out.json").stdout
    record = read_record(tmp_path / "out.json")
    assert column(record["cases"], "Case")[::2] == [case.title for case in CASES.values()]
    assert all(str(next(iter(row.values()))) in tables for rows in record.tables.values() for row in rows)
    reference, fused = (row for row in record["cases"] if row["Case"] == "TPA")
    assert fused["Speed-up"] == pytest.approx(reference["ms"] / fused["ms"])
    assert fused["Clips/s"] == pytest.approx(2000 / fused["ms"])
    assert {(row["Clips"], row["Frames"]) for row in record["scaling"]} >= {(2, 2), (20, 2), (2, 20)}
    assert [ms > 0 for ms in column(record["breakdown"], "Reference ms")] == [True] * 7
    assert len(record["data"]) == 8
    peaks = column(record["micro_batch"], "Peak MiB")
    assert peaks == sorted(peaks, reverse=True) and peaks[-1] < peaks[0] / 2
    plot(record, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size > 20_000


def test_the_compiled_rivals_take_part_without_our_operators(measured, monkeypatch):
    seen = []

    def backend(graph, _):
        seen.append(graph.code)
        return graph

    monkeypatch.setitem(cases._compile.keywords, "backend", backend)
    status, record = measured("--cases", "tpa")
    assert (status, column(record["cases"], "Path")) == (
        0,
        ["reference", "compiled", "written-out", "algebra", "fused"],
    )
    assert ["scaled_dot_product_attention" in code for code in seen[:3]] == [True, False, False]

    def has_our_operators(name):
        """Where Triton could run, as on a GPU."""
        seen.clear()
        torch._dynamo.reset()
        with FakeTensorMode(allow_non_fake_inputs=True), force_backend(True):
            cases.CASES["tpa"].build(
                cases.make_setup(cases.TINY, torch.device("cpu"), "fp32"), name
            ).results()
        return any("gait_kernels" in code for code in seen)

    rivals = ["compiled", "written-out", "algebra"]
    assert [name for name in [*rivals, "fused+compile"] if has_our_operators(name)] == ["fused+compile"]


def test_a_new_case_and_contender_are_one_entry_each_and_the_contenders_take_turns(measured, monkeypatch):
    turns = []

    def builder(setup, contender):
        function = contender.prepare(lambda: torch.ones(setup.clips))
        return Work(lambda: turns.append(contender), lambda: {"the ones": function()})

    monkeypatch.setitem(cases.CONTENDERS, "rough", Contender(False, lambda f: lambda: 1.01 * f(), 0.02))
    monkeypatch.setitem(CASES, "ones", Case("Ones", builder, ("reference", "rough", "fused")))
    monkeypatch.setattr("bench.measure.seconds", lambda run, calls: (run(), 1.0)[1])
    status, record = measured("--cases", "ones", "--repeats", "3")
    assert status == 0 and column(record["cases"], "_relative_error") == pytest.approx([0, 0.01, 0], abs=1e-6)
    a, b, c = (cases.CONTENDERS[name] for name in CASES["ones"].contenders)
    assert turns[-9:] == [a, b, c, b, c, a, c, a, b]


def test_another_preset_is_measured_at_its_own_size(measured):
    status, record = measured("--quick", "--cases", "embedding", "--preset", "casiab-small")
    assert (status, record.machine["size"], record["cases"][0]["Frames"]) == (0, "casiab-small", 8)
    assert record["cases"][0]["GMAC/clip"] > 0.01  # the toy model's is 0.001


def test_16_bits_are_checked_against_fp32(measured):
    status, record = measured("--quick", "--precision", "bf16", "--cases", "cross_attention")
    assert status == 0 and [1e-4 < x < 2e-2 for x in column(record["cases"], "_relative_error")] == [True] * 2


@pytest.fixture
def wrong_tpa(monkeypatch):
    break_kernel(monkeypatch, "open_streams", lambda right, x, *args, **kwargs: right(2 * x, *args, **kwargs))


def test_a_model_whose_rule_is_refused_is_not_timed_as_fused(monkeypatch, measured):
    monkeypatch.setattr("gaitformer.fusion.checking.difference", lambda *_: "the output")
    status, record = measured("--quick", "--cases", "tpa")
    assert (status, column(record["cases"], "Path")) == (1, ["reference"])


def test_a_wrong_path_is_not_timed_and_loses_no_other(wrong_tpa, measured):
    status, record = measured("--quick", "--cases", "tpa", "position_add")
    assert (status, column(record["cases"], "Path")) == (1, ["reference", "reference", "fused"])
    [failure] = record["failures"]
    assert failure["Failed"] == "TPA, fused" and "disagrees with the reference" in failure["Why"]


@pytest.mark.parametrize("section", ["scaling", "breakdown", "micro_batch"])
def test_no_section_times_a_wrong_path(wrong_tpa, measured, section):
    status, record = measured("--sections", section)
    assert status == 1 and not any(row.get("Path") == "fused" for row in record[section])
    assert not any(row.keys() & {"Fused ms", "Step ms"} for row in record[section])
    assert all("disagrees with the reference" in why for why in column(record["failures"], "Why"))


def test_nothing_is_timed_without_a_reference(measured, monkeypatch):
    monkeypatch.setattr(cases, "add_position", None)
    status, record = measured("--quick", "--cases", "position_add", "decomposition")
    assert (status, column(record["cases"], "Case")) == (1, ["Decomposition"] * 2)
    assert column(record["failures"], "Failed") == ["Position add, reference", "Position add, fused"]


def test_the_commands_are_timed_beside_their_network_unless_they_disagree(measured, monkeypatch):
    right, run, lines = Embedder.__call__, commands.main, []
    monkeypatch.setattr(commands, "main", lambda line: lines.append(line) or run(line))
    monkeypatch.setattr(Embedder, "__call__", lambda *x: right(*x) * (1 + ("--fused" in lines[-1])))
    status, record = measured("--sections", "commands")
    assert column(record["commands"], "Command") == ["train", "train --fused", "eval", "embed"]
    assert all(row["Clips/s"] > 0 < row["Network alone"] for row in record["commands"])
    assert status == 1 and ["is off by" in why for why in column(record["failures"], "Why")] == [True] * 4


def test_the_interpreter_is_not_timed(monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert main(TINY) == 1
    assert "not a speed" in capsys.readouterr().err


def test_a_section_that_cannot_run_says_why(capsys):
    assert main([*TINY, "--sections", "sweep"]) == 1
    assert "section sweep cannot run: the fused path is PyTorch operations" in capsys.readouterr().err


def test_json_does_not_replace_another_kind_of_file(tmp_path):
    (tmp_path / "notes.json").write_text("mine")
    assert main([*TINY, "--json", str(tmp_path / "notes.json")]) == 1
    assert (tmp_path / "notes.json").read_text() == "mine"


def test_peak_memory_counts_what_is_held_at_once():
    device = pick_device()

    def run():
        for _ in range(3):
            torch.empty(2**20, dtype=torch.uint8, device=device).clone()

    assert peak_bytes(run, device) == 2 * 2**20
