import pytest

from tests.helpers import SHRINK, gaitformer


@pytest.fixture
def run(tiny_run, tmp_path, monkeypatch):
    """Runs a command line in an empty folder, and checks its status. RUN stands for a trained run."""

    def command(line, status=0):
        words = [tiny_run if word == "RUN" else word for word in line.split()]
        if words[0] in ("train", "ablate") and "--resume" not in words:
            words += ["--config", "casiab", *SHRINK]
        assert gaitformer(*words) == status, line

    monkeypatch.chdir(tmp_path)
    return command
