"""Stopping and resuming, with real processes and signals, and everything that must not be resumed."""

import errno
import json
import os
import shutil
import signal
import time
from functools import partial

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gaitformer.config.files import dump_config
from gaitformer.runs.run import load_run
from gaitformer.runtime.outputs import lock_folder
from gaitformer.training.checkpoint import read_header
from gaitformer.training.data import Validation
from gaitformer.training.step import Stepper
from tests.datasets import contents
from tests.helpers import gaitformer, relative_error, tiny_config
from tests.processes import ROOT, start_python

CONFIG = tiny_config(steps=12, save_every=3, augment__rotate=0.5, augment__erase=0.5, model__blocks=1)


@pytest.fixture(scope="module")
def command(tmp_path_factory, walkers):
    path = tmp_path_factory.mktemp("config") / "tiny.yaml"
    path.write_text(dump_config(CONFIG))
    return ["train", "--config", path, "--data", walkers, "--device", "cpu", "--out"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, command):
    out = tmp_path_factory.mktemp("unbroken")
    assert gaitformer(*command, out, "--fused") == 0
    return out


def assert_identical(run, other):
    for name in ("model.safetensors", "checkpoint.safetensors"):
        torch.testing.assert_close(load_file(run / name), load_file(other / name), rtol=0, atol=0)


KILLED = """
import os, signal, sys, torch
from gaitformer.cli.main import main
from gaitformer.training.step import Stepper

threads, where, left = int(sys.argv[1]), sys.argv[2], [int(sys.argv[3])]
torch.set_num_threads(threads)
owner = Stepper if where == "update" else os
original = getattr(owner, where)

def dying(*arguments):
    left[0] -= 1
    if left[0] == 0:
        if where == "fsync":
            os.ftruncate(arguments[0], 1000)
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*arguments)

setattr(owner, where, dying)
main(sys.argv[4:])
"""


def test_a_run_killed_again_and_again_ends_bit_identical(command, unbroken, tmp_path):
    """A job first writes a checkpoint, the settings, and the weights if trained. A save has two files."""
    moments = [
        ("update", 2, 0),  # before the first save
        ("fsync", 5, 3),  # halfway through writing the checkpoint of step 6
        ("fsync", 9, 12),  # between the last checkpoint and its weights
    ]
    for workers, (where, count, saved) in enumerate(moments):
        options = [tmp_path, "--fused", "--resume", "--workers", workers]
        process = start_python("-c", KILLED, torch.get_num_threads(), where, count, *command, *options)
        assert process.wait() == -signal.SIGKILL, process.communicate()
        assert read_header(tmp_path).step == saved
    assert load_run(tmp_path).step == 9
    assert gaitformer(*command, tmp_path, "--fused", "--resume") == 0
    assert_identical(tmp_path, unbroken)
    assert not list(tmp_path.glob("*.partial"))


def at_update(monkeypatch, number, action):
    update, calls = Stepper.update, []

    def patched(*arguments):
        calls.append(1)
        if len(calls) == number:
            action()
        update(*arguments)

    monkeypatch.setattr(Stepper, "update", patched)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_saves_first(command, unbroken, walkers, tmp_path, monkeypatch, capsys, request, number):
    handler = signal.default_int_handler  # in place of whatever the test run has inherited
    request.addfinalizer(partial(signal.signal, number, signal.signal(number, handler)))
    at_update(monkeypatch, 5, lambda: os.kill(os.getpid(), number))
    assert gaitformer(*command, tmp_path, "--fused") == 128 + number
    assert "saved step 5 of 12" in capsys.readouterr().err and load_run(tmp_path).step == 5
    assert signal.getsignal(number) == handler
    time.sleep(1 - time.time() % 1)  # TensorBoard orders its files by the second in which they began
    assert (
        gaitformer("train", "--data", walkers, "--out", tmp_path, "--device=cpu", "--fused", "--resume") == 0
    )
    assert_identical(tmp_path, unbroken)
    curve = EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("train/loss")
    assert [point.step for point in curve] == [2, 3, 4, 5, 6, 8, 9, 10, 12]


def test_under_nohup_a_hang_up_stops_nothing(command, tmp_path, monkeypatch, request):
    request.addfinalizer(partial(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_IGN)))
    at_update(monkeypatch, 1, lambda: os.kill(os.getpid(), signal.SIGHUP))
    assert gaitformer(*command, tmp_path, "--steps", 2) == 0


def test_fp16_s_loss_scale_is_resumed(command, tmp_path, monkeypatch):
    options = ["--precision", "fp16", "--steps", 4, "--batch.frames", 1]
    assert gaitformer(*command, tmp_path / "a", *options) == 0
    at_update(monkeypatch, 2, lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert [gaitformer(*command, tmp_path / "b", *options, "--resume") for _ in range(2)] == [143, 0]
    assert_identical(tmp_path / "a", tmp_path / "b")
    scalers = [
        json.loads(safe_open(tmp_path / n / "checkpoint.safetensors", "pt").metadata()["scaler"])
        for n in "ab"
    ]
    assert scalers[0] == scalers[1] and scalers[0]["scale"] < 2**16


def test_the_path_the_form_of_the_data_and_named_settings_may_change(
    command, unbroken, walkers, tmp_path, capsys
):
    run = shutil.copytree(unbroken, tmp_path / "run")
    assert gaitformer("prepare", walkers, tmp_path / "store") == 0
    assert (
        gaitformer(*command, run, "--resume", "--data", tmp_path / "store", "--steps", 13, "--micro-batch", 2)
        == 0
    )
    assert "From here on, steps is 13 in place of 12" in capsys.readouterr().out
    assert (load_run(run).step, load_run(run).config.micro_batch) == (13, 2)
    assert 0 < relative_error(*(load_run(x).model.head.projection for x in (run, unbroken))) < 1e-3


def test_a_full_disk_keeps_the_last_checkpoint(command, unbroken, tmp_path, monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        at_update(patch, 5, lambda: patch.setattr(os, "fsync", full))
        assert gaitformer(*command, tmp_path, "--fused") == 1
    assert "step 6 could not be saved" in capsys.readouterr().err and read_header(tmp_path).step == 3
    assert gaitformer(*command, tmp_path, "--fused", "--resume") == 0
    assert_identical(tmp_path, unbroken)


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytes(2**60)])
def test_running_out_of_memory_names_the_setting_and_the_advice_works(
    command, tmp_path, monkeypatch, capsys, allocate
):
    at_update(monkeypatch, 1, allocate)
    assert gaitformer(*command, tmp_path, "--steps", 1) == 1
    assert "out of memory with 4 clips at a time. Add --resume --micro_batch 2" in capsys.readouterr().err
    assert gaitformer(*command, tmp_path, "--steps", 1, "--resume", "--micro_batch", 2) == 0


def rewrite(run, drop=None, **metadata):
    path = run / "checkpoint.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items() if name != drop}
    save_file(tensors, path, safe_open(path, "pt").metadata() | metadata)


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (lambda run: os.truncate(run / "checkpoint.safetensors", 9999), [], "truncated or corrupt"),
        (lambda run: rewrite(run, format_version="2"), [], "has format '2', and this release reads format 1"),
        (lambda run: rewrite(run, data="{"), [], "is corrupt"),
        (lambda run: rewrite(run, drop="exp_avg.tpa.x_token"), [], "does not fit its own settings"),
        (lambda run: (run / "checkpoint.safetensors").unlink(), [], "start another run with --init"),
        (None, ["--split.train", "1-3"], "trained on 4 subjects, 100 sequences and 3,850 frames, but this"),
        (None, ["--split.test", "5-6"], "other frames, names or test subjects"),
        (None, ["--seed", 1], "with seed 0, not 1; that cannot change"),
        (None, ["--steps", 5], "has trained 12 steps already"),
        (None, ["--config", "demo", "--split.train", "1-4", "--split.test", "5-7"], "leave out --config"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_resumed_gets_one_line_and_loses_nothing(
    command, unbroken, tmp_path, capsys, damage, options, message
):
    run = shutil.copytree(unbroken, tmp_path / "run")
    if damage:
        damage(run)
    before = contents(run)
    assert gaitformer(*command, run, "--resume", *options) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and contents(run) == before


@pytest.mark.parametrize("started", [False, True])
def test_two_jobs_cannot_write_one_folder(command, unbroken, tmp_path, capsys, started):
    if started:
        shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    before = contents(tmp_path)
    with lock_folder(tmp_path):
        assert gaitformer(*command, tmp_path, "--resume") == 1
    assert "another job is writing" in capsys.readouterr().err and contents(tmp_path) == before


def test_init_loads_all_but_the_classifier(command, unbroken, tmp_path, capsys):
    frozen = ["--steps", 1, "--optimizer.lr", 0, "--optimizer.final_lr", 0]
    assert gaitformer(*command, tmp_path, "--init", unbroken, "--split.train", "1-3", *frozen) == 0
    assert (
        f"of {unbroken} at step 12" in (output := capsys.readouterr().out) and "new, for 3 classes" in output
    )
    first, second = (dict(load_run(run).model.named_parameters()) for run in (unbroken, tmp_path))
    assert (first.pop("head.classifier").shape[1], second.pop("head.classifier").shape[1]) == (4, 3)
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def test_validation_keeps_the_best_model_across_a_stop_and_never_reads_the_test_subjects(
    command, walkers, tmp_path, monkeypatch
):
    data = shutil.copytree(walkers, tmp_path / "data")
    for path in data.glob("00[5-7]/*/*/*.pkl"):
        path.write_bytes(b"unreadable")
    rank1, seen, scores = Validation.rank1, [], iter([10.0, 30.0, 20.0, 25.0])

    def scripted(validation, model):
        seen.append(({s.label.subject for s in validation.sequences}, rank1(validation, model)))
        return next(scores)

    monkeypatch.setattr(Validation, "rank1", scripted)
    at_update(monkeypatch, 7, lambda: os.kill(os.getpid(), signal.SIGTERM))
    options = ["--data", data, "--validation.subjects", 2, "--validation.every", 3, "--resume"]
    assert [gaitformer(*command, tmp_path / "run", *options) for _ in range(2)] == [143, 0]
    run = load_run(tmp_path / "run")
    assert (run.step, run.validation, run.config.model.classes) == (6, 30, 2)
    assert read_header(tmp_path / "run").step == 12
    assert all(
        len(held) == 2 and held < {"001", "002", "003", "004"} and 0 <= real <= 100 for held, real in seen
    )


def test_validation_changes_no_weight(command, tmp_path):
    for every in (1, 4):
        options = ["--validation.subjects", 2, "--validation.every", every, "--steps", 4]
        assert gaitformer(*command, tmp_path / str(every), *options) == 0
    torch.testing.assert_close(
        *(load_file(tmp_path / n / "checkpoint.safetensors") for n in "14"), rtol=0, atol=0
    )


@pytest.mark.parametrize("name", ["run-0.1", "run-0.2"])
@pytest.mark.parametrize("fused", [False, True])
def test_a_kept_run_still_gives_its_embeddings(name, fused):
    kept = load_file(ROOT / "tests/fixtures" / f"{name}.safetensors")
    with torch.no_grad():
        got = load_run(ROOT / "tests/fixtures" / name, fused).model(
            kept["frames"] / 255, kept["frame_numbers"]
        )
    assert relative_error(got, kept["embeddings"]) < 1e-5


def test_a_kept_run_still_resumes(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/run-0.2", tmp_path / "run")
    assert (
        gaitformer("train", "--data", ROOT / "tests/fixtures/store-1", "--out", run, "--resume", "--steps", 5)
        == 0
    )
    assert (read_header(ROOT / "tests/fixtures/run-0.2").step, load_run(run).step) == (4, 5)
