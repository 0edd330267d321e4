"""Videos are decoded as a player shows them, and only damaged ones are called damaged."""

import io
from fractions import Fraction

import numpy as np
import pytest

from gaitformer.masks.files import DamagedFile
from gaitformer.masks.videos import decode, is_footage
from tests.data.saving import video
from tests.datasets import raw_walk
from tests.video.scenes import leftwards, pictures

av = pytest.importorskip("av")
MASKS = raw_walk(1, 0, "090", 40, size=(160, 208))
ONE = 1 << 16


def frames_of(content):
    return np.stack([x.upright("gray") for x in decode(io.BytesIO(content))])


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((1, 0, 0, 1), lambda x: x),
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((-1, 0, 0, -1), lambda x: np.rot90(x, 2)),
        ((0, 1, -1, 0), lambda x: np.rot90(x, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((0, 1, 1, 0), np.transpose),
        ((0, -1, -1, 0), lambda x: np.rot90(x, 2).T),
    ],
)
def test_the_display_matrix_turns_and_mirrors(matrix, shown):
    content = bytearray(video("mp4", "mpeg4", MASKS[:3]))
    plain, start = frames_of(content), content.index(b"tkhd") + 44
    a, b, c, d = (ONE * x for x in matrix)
    content[start : start + 20] = np.array([a, b, 0, c, d], ">i4").tobytes()
    np.testing.assert_array_equal(frames_of(content)[0], shown(plain[0]))


def test_a_last_frame_that_lasts_long_is_no_truncation():
    with av.open(content := io.BytesIO(), "w", format="mp4") as file:
        stream = file.add_stream("mpeg4", rate=25)
        stream.height, stream.width = MASKS.shape[1:]
        for time, mask in enumerate(MASKS):
            frame = av.VideoFrame.from_ndarray(mask, format="gray")
            frame.pts, frame.time_base = time, Fraction(1, 25)
            for packet in stream.encode(frame):
                packet.duration = 5 if time == len(MASKS) - 1 else 1
                file.mux(packet)
    with av.open(io.BytesIO(content.getvalue())) as file:
        assert file.duration == pytest.approx(1e6 * (len(MASKS) + 4) / 25)
    assert len(frames_of(content.getvalue())) == len(MASKS)


@pytest.mark.parametrize("share", [0.5, 0.77, 0.95])
@pytest.mark.parametrize(("container", "codec"), [("asf", "wmv2"), ("mpeg", "mpeg2video")])
def test_a_truncated_wmv_or_mpeg_is_named(container, codec, share):
    content = video(container, codec, MASKS)
    assert len(frames_of(content)) == len(MASKS)
    with pytest.raises(DamagedFile, match="truncated"):
        frames_of(content[: int(share * len(content.rstrip(b"\xff")))])  # an MPEG file ends in padding


@pytest.mark.parametrize("brightness", [1, 0.3, 0.15])
def test_dim_footage_is_footage_and_dim_masks_are_masks(brightness):
    def dimmed(frames):
        return io.BytesIO(video("mp4", "mpeg4", [np.uint8(brightness * x) for x in frames]))

    assert is_footage(dimmed(x[..., 1] for x in pictures([leftwards()], np.arange(30) / 25)))
    assert not is_footage(dimmed(MASKS))
