import base64
import shutil
from html.parser import HTMLParser

import cv2
import numpy as np
import pytest

import gaitformer
from gaitformer.errors import InputError
from gaitformer.masks.alignment import fit
from gaitformer.reports.inspection.walks import cycle_length
from gaitformer.simulation.walkers import film, synthetic_walk
from tests.helpers import gaitformer as command
from tests.video.scenes import _poses


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.images = set(), "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if source := dict(attributes).get("src"):
            png = base64.b64decode(source.removeprefix("data:image/png;base64,"), validate=True)
            self.images.append((dict(attributes)["alt"], cv2.imdecode(np.frombuffer(png, np.uint8), 0)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize(("view", "cycle"), [(90, 24), (90, 33), (90, 60), (54, 28), (0, 30)])
def test_the_gait_cycle_is_measured_across_gaps(view, cycle):
    numbers = np.delete(np.arange(100), np.s_[40:47])
    frames = fit(_poses(0, view)[np.rint(numbers * 60 / cycle).astype(int) % 60])
    assert cycle_length(frames, numbers) == pytest.approx(cycle, abs=1)


def test_suspect_walks_come_first_with_their_causes_and_names_stay_text(tmp_path):
    walk, hostile = synthetic_walk(60).frames[..., 10:54], "<img src=x onerror=alert(1)>&amp;"
    masks, folder = film(walk), tmp_path / "people/ann"
    folder.mkdir(parents=True)
    holes = masks * (np.arange(60) % 3 > 0)[:, None, None]
    box = np.stack([cv2.rectangle(0 * masks[0], (4 * x, 80, 70, 90), 255, -1) for x in range(60)])
    walks = {"fine": masks, hostile: masks[:5], "holes": holes, "box": box}
    for name, frames in walks.items():
        np.save(folder / f"{name}.npy", frames)
    (folder / "broken.npy").write_bytes(b"\x93NUMPY")
    result = gaitformer.inspect(tmp_path / "people", out := tmp_path / "page.html", axes="THW")
    found = {x.path.rpartition("/")[2][:-4]: x for x in result.walks}
    assert next(iter(found)) == "broken" and list(found)[-1] == "fine" and not found["fine"].findings
    assert found[hostile].findings[0].text == "too short to show a step"
    assert found["holes"].left_out == {"blank": 20} and found["holes"].frames == 40
    assert "upright person" in str(found["box"].findings)

    page = Page(out)
    assert hostile in page.text and "20 (blank)" in page.text and not page.tags & {"script", "link"}
    assert [page.text.index(x.path) for x in result.walks] == sorted(
        page.text.index(x.path) for x in result.walks
    )
    (given, before), (seen, after) = page.images[-2:]
    assert (given, seen) == ("As given", "Model's input") and before.shape == after.shape
    aligned = gaitformer.read_sequence(folder / "fine.npy").frames
    assert np.array_equal(after[:, 26:70], aligned[0, :, 10:54])
    assert not dict(page.images)["Left out"][:, 10:80].any()


def test_the_page_is_bounded_and_replaces_only_a_page(walkers, tmp_path):
    out = tmp_path / "page.html"
    assert command("inspect", walkers, "--out", out, "--top", "7") == 0
    assert len(Page(out).images) == 7 and "first 7 of 175" in Page(out).text
    assert command("inspect", walkers / "001", "--out", out) == 0
    out.write_text("<p>mine")
    with pytest.raises(InputError, match="not overwritten"):
        gaitformer.inspect(walkers, out)


def test_the_failed_probes_are_those_that_the_score_counts(tiny_run, walkers, tmp_path):
    data = tmp_path / "data"  # with two views, each probe is in one scored search
    shutil.copytree(walkers, data, ignore=shutil.ignore_patterns("018", "126", "162"))
    result = gaitformer.inspect(data, out := tmp_path / "page.html", tiny_run, top=1)
    cells = gaitformer.evaluate(tiny_run, data).cells.values()
    misses = sum(
        x[a][b]["probes"] - x[a][b]["hits"] for x in cells for a, b in (("054", "090"), ("090", "054"))
    )
    assert len(result.failed) == misses > 0
    page = Page(out)
    assert [title for title, _ in page.images[:-1]] == ["Probe", "Nearest", "True match"] * misses
    assert f"{result.failed[0][:3]} is taken for" in page.text
