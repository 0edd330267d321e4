import pytest

from tests.video.scenes import OTHER_CLOTHES, film, leftwards, rightwards


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """Do not change them. Ann goes there and back, Bo goes once, and in two.mp4 they cross."""
    pytest.importorskip("av")
    root = tmp_path_factory.mktemp("videos")
    film(root / "ann.mp4", [leftwards(), rightwards(4)])
    film(root / "bo.avi", [leftwards(person=1, clothes=OTHER_CLOTHES)])
    film(root / "two.mp4", [leftwards(), rightwards(0.2, person=1, clothes=OTHER_CLOTHES)])
    return root
