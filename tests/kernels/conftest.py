import pytest


@pytest.fixture(autouse=True)
def a_gpu_s_tiles(monkeypatch):
    """The kernels' own tests interpret them with the tiles that a GPU gets."""
    monkeypatch.setattr("gait_kernels.settings.INTERPRETER_FACTORS", {})
