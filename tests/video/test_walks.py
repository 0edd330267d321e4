"""What `segment` finds in rendered scenes, against their true masks."""

import os
from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np
import pytest

import gaitformer
from gaitformer.errors import InputError
from gaitformer.reports.inspection.walks import cycle_length
from gaitformer.simulation.rendering import draw_scene, draw_walker
from gaitformer.video.segment import read_record
from tests.video.scenes import OTHER_CLOTHES, SIZE, Actor, film, leftwards, overlaps, pictures, rightwards

av = pytest.importorskip("av")


@pytest.fixture
def found(tmp_path):
    """Film the actors, and return the folders of their walks, and the record."""

    def segment(actors, **options):
        walks = gaitformer.segment(film(tmp_path / "a.mp4", actors, **options), tmp_path / "out").walks
        return list(walks), read_record(tmp_path / "out/a")

    return segment


def assert_shows(folder, actor, frames, overlap=0.8):
    scores = overlaps(folder, actor)
    assert len(scores) >= frames and scores.mean() > overlap and scores.min() > overlap - 0.2


def shake(picture, time):
    rng = np.random.default_rng(int(100 * time))
    matrix = cv2.getRotationMatrix2D((100, 60), rng.normal(0, 0.2), 1)
    matrix[:, 2] += rng.normal(0, 0.7, 2)
    return cv2.warpAffine(picture, matrix, SIZE[::-1], borderMode=cv2.BORDER_REFLECT)


def drift(picture, time):
    return picture * (1 + 0.3 * np.sin(2 * time)) * [1 + 0.03 * time, 1, 1]


def with_shadow(matrix, blur):
    def effect(picture, time):
        body = leftwards().mask(time) / 255
        shadow = cv2.GaussianBlur(cv2.warpAffine(body, np.array(matrix, float), SIZE[::-1]), (0, 0), blur)
        return picture * (1 - 0.4 * shadow * (1 - body))[..., None]

    return effect


@pytest.mark.parametrize(
    ("effect", "overlap"),
    [
        (drift, 0.8),
        (shake, 0.7),  # the true masks do not shake
        (with_shadow([[1, -0.7, 73], [0, 0.25, 78]], 0.7), 0.78),
        (with_shadow([[1, 0, 18], [0, 1, -4]], 4), 0.78),
        (lambda picture, time: picture * (0.6 if time > 2 else 1), 0.8),
    ],
    ids=["drift", "shake", "shadow on the ground", "shadow on the wall", "a lamp goes out"],
)
def test_one_walker_is_found_whole_despite(found, effect, overlap):
    (folder,), record = found([leftwards()], effect=effect)
    assert_shows(folder, leftwards(), 55, overlap)
    assert not record.several_people and record.walks[0].direction == "to the left"
    for file in folder.iterdir():
        assert not cv2.imread(str(file))[:, [0, -1]].any()


def test_clothes_of_nearly_the_background_s_colour_are_filled_in(found):
    def pale_jacket(picture, time):
        jacket = (leftwards().mask(time) > 0) & (abs(np.arange(SIZE[0]) - 55) < 10)[:, None]
        return np.where(jacket[..., None], np.uint8([166, 161, 146]), picture)

    (folder,), _ = found([leftwards()], effect=pale_jacket)
    assert_shows(folder, leftwards(), 55, 0.75)


def test_a_turn_and_a_halt_each_end_a_walk(found):
    actor = Actor([(0, -25), (3, 165), (5.2, 30), (6.7, 30), (9.8, 225)])
    folders, record = found([actor])
    assert [walk.direction for walk in record.walks] == ["to the right", "to the left", "to the right"]
    assert record.walks[0].end < 3.05 and record.walks[1].start > 2.95
    assert record.walks[1].end < 5.5 and record.walks[2].start > 6.4
    assert not record.several_people
    for folder in folders:
        assert_shows(folder, actor, 35)


def test_people_who_cross_keep_their_own_walks_without_the_overlap(found):
    actors = [leftwards(), rightwards(0.2, person=1)]  # in the same clothes
    folders, record = found(actors)
    assert "two are in view" in record.several_people
    for folder, walk, actor in zip(folders, record.walks, actors, strict=True):
        assert_shows(folder, actor, 40)
        assert walk.left_out["overlapping another person"] >= 5 and walk.start < 1.2 and walk.end > 3


def test_people_who_go_on_together_never_share_a_walk(found):
    first = Actor([(0, -25), (6, 225)])
    second = Actor([(0, -90), (3, 91), (6, 216)], person=1, clothes=OTHER_CLOTHES)
    folders, record = found([first, second])
    assert record.several_people and max(walk.end for walk in record.walks) < 3
    for folder in folders:
        assert max(overlaps(folder, actor).min() for actor in (first, second)) > 0.6


def test_other_clothes_show_a_second_person_who_comes_later(found):
    _, record = found([leftwards(), leftwards(4, person=1, clothes=OTHER_CLOTHES)])
    assert record.several_people == "the clothes of walks 1 and 2 differ"


def test_a_walk_goes_on_behind_a_pillar(found):
    def pillar(picture, time):
        return np.where(abs(np.arange(SIZE[1]) - 100)[:, None] < 14, 200, picture)

    (folder,), _ = found([leftwards()], effect=pillar)
    scores = overlaps(folder, leftwards())
    assert len(scores) >= 40 and np.median(scores) > 0.8


def test_someone_who_comes_towards_the_camera_does_not_melt_into_the_scene(found):
    actor = Actor([(0, -20, 45), (2, 100, 45), (7, 100, 95), (8, 240, 95)], view=0)
    folders, record = found([actor])
    walks = {walk.direction: folder for walk, folder in zip(record.walks, folders, strict=True)}
    assert_shows(walks["towards the camera"], actor, 80)


def test_black_bars_count_as_the_edge(found):
    def bars(picture, time):
        return picture * (abs(np.arange(SIZE[1]) - 100) < 70)[:, None]

    (folder,), _ = found([leftwards()], effect=bars)
    assert_shows(folder, leftwards(), 35)
    assert not any(cv2.imread(str(file))[:, [31, 169]].any() for file in folder.iterdir())


def test_a_cut_to_another_scene_loses_no_walk(found):
    actors, other = [leftwards(), leftwards(4)], draw_scene(SIZE, np.random.default_rng(1))[::-1]

    def cut(picture, time):
        return picture if time < 4 else draw_walker(other, actors[1].mask(time))

    folders, _ = found(actors, effect=cut)
    for folder, actor in zip(folders, actors, strict=True):
        assert_shows(folder, actor, 55)


def test_a_run_among_walks_is_left_out(found):
    _, record = found([leftwards(), Actor([(4, -25), (6.2, 225)], cycle=0.7)])
    assert [walk.direction for walk in record.walks] == ["to the left"]


@pytest.mark.parametrize(
    ("actors", "effect", "message"),
    [
        ([], drift, "nobody walks in it"),
        (
            [],
            lambda x, time: cv2.rectangle(x.copy(), (int(70 * time) - 70, 70, 70, 30), (9, 9, 9), -1),
            "nobody",
        ),
        ([leftwards()], lambda x, time: np.roll(x, int(25 * time), axis=1), "the camera moves"),
        ([leftwards(floor=130)], drift, "no usable walk: cut by the picture's edge"),
    ],
    ids=["empty", "a car", "a pan", "feet cut off"],
)
def test_a_video_without_a_walk_says_why(found, tmp_path, actors, effect, message):
    with pytest.raises(InputError, match=rf"a\.mp4: .*{message}"):
        found(actors, seconds=4, effect=effect)
    assert not list(tmp_path.glob("out/*"))


def write_as_a_phone(path, times, turns=0, codec="libx264"):
    with av.open(str(path), "w") as video:
        stream = video.add_stream(codec, rate=30, options={"crf": "18", "preset": "veryfast"})
        stream.height, stream.width = SIZE[:: -1 if turns % 2 else 1]
        if path.suffix != ".avi":
            stream.codec_context.time_base = Fraction(1, 600)
            stream.set_display_rotation(90 * turns)
        for time, picture in zip(times, pictures([leftwards()], times), strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(np.rot90(picture, -turns)), "rgb24")
            frame.pts, frame.time_base = round(600 * time), Fraction(1, 600)
            video.mux(stream.encode(frame))
        video.mux(stream.encode())


UNEVEN = np.concatenate([np.arange(90) / 60, 1.5 + np.arange(20) / 20, 2.5 + np.arange(45) / 30])


@pytest.mark.parametrize(
    ("name", "times", "turns"),
    [
        ("a.mp4", np.arange(240) / 60, 1),
        ("a.mov", UNEVEN, 3),
        ("a.avi", np.arange(120) / 30, 0),
        ("a.mkv", np.arange(48) / 12, 0),
    ],
    ids=["60 a second, on its side", "uneven", "30 a second, reordered", "12 a second"],
)
def test_frames_are_upright_and_numbered_by_the_clock(tmp_path, name, times, turns):
    if not hasattr(av.VideoStream, "set_display_rotation"):
        pytest.skip("this release of PyAV cannot write a rotation")
    write_as_a_phone(tmp_path / name, times, turns)
    ((folder, walk),) = gaitformer.segment(tmp_path / name, tmp_path / "out").walks.items()
    assert_shows(folder, leftwards(), 27, 0.75)
    assert walk.start == pytest.approx(0.65, abs=0.15) and walk.end == pytest.approx(3.35, abs=0.15)
    sequence = gaitformer.read_sequence(folder)
    if len(times) > 100:
        assert cycle_length(sequence.frames, sequence.frame_numbers) == pytest.approx(30, abs=1)


def test_real_videos_give_their_four_walks(tmp_path):
    if "GAITFORMER_KTH" not in os.environ:
        pytest.skip("set GAITFORMER_KTH to a folder of KTH's walking videos")
    videos = sorted(Path(os.environ["GAITFORMER_KTH"]).glob("person*"))
    gaitformer.segment(videos, tmp_path)
    for video in videos:
        record = read_record(tmp_path / video.stem)
        assert len(record.walks) == 4 and not record.several_people, video
