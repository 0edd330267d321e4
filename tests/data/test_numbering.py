"""The order of frames and the gaps between them, from their files' names."""

import numpy as np
import pytest

from gaitformer.errors import InputError
from gaitformer.masks.numbering import frame_numbers, number_files

GAPPED = [number for number in range(1, 60) if number not in (10, 30, 31)]
NAMES = {
    "seconds": lambda n: f"{n * 4 / 100}.png",
    "seconds, without a needless point": lambda n: f"{n * 4 / 100:g}.png",
    "seconds at 30 frames a second": lambda n: f"frame_{n / 30}s.png",
    "rounded seconds": lambda n: f"cam2_t{n / 30:.3f}.png",
    "under a second in all": lambda n: f"{n / 125}.png",
    "a decimal comma": lambda n: f"{n * 4 / 100}".replace(".", ",") + ".png",
    "seconds since 1970": lambda n: f"{1700000000.9 + n / 30:.6f}.png",
    "the time of day": lambda n: (
        f"2031-01-05_12-{7 + (58 + n // 25) // 60:02d}-{(58 + n // 25) % 60:02d}-{n % 25 * 40:03d}.png"
    ),
    "the same, with dots": lambda n: f"12.07.{10 + n // 25}.{n % 25 * 40:03d}.png",
    "a count after a dot": lambda n: f"walk1.{n}.png",
    "a padded count after a dot": lambda n: f"2.{n:04d}.png",
    "a version before the count": lambda n: f"sam2.1_{n}.png",
    "a count, then a score": lambda n: f"{n}_score{n * n * 37 % 101}.png",
    "a count, then a decimal score": lambda n: f"{n}_{n * n * 37 % 101 / 101:.2f}.png",
    "a count, then a time": lambda n: f"{n:04d}_{n * 4 / 100}.png",
    "a score, then a count": lambda n: f"score{n * n * 37 % 101}_{n}.png",
}


def numbered(names):
    shuffled = np.random.default_rng(0).permutation(names).tolist()
    positions = number_files(shuffled)
    return [name for _, name in sorted(zip(positions, shuffled, strict=True))], frame_numbers(
        sorted(positions)
    )


@pytest.mark.parametrize("kind", NAMES)
def test_names_give_the_order_and_the_gaps(kind):
    names = list(map(NAMES[kind], GAPPED))
    assert numbered(names) == (names, [number - 1 for number in GAPPED])


@pytest.mark.parametrize(
    "names",
    [
        ["0.1.png", "0.25.png", "0.5.png", "2.png", "10.125.png"],
        ["7.png", "40.png", "75.png", "106.png", "140.png"],
    ],
)
def test_irregular_times_give_only_the_order(names):
    assert numbered(names) == (names, [0, 1, 2, 3, 4])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["0.5.png", "0.50.png", "1.png"], "have the same frame number"),
        ([f"walk{walk}_{n}.png" for walk in (1, 2) for n in range(5)], "have the same frame number"),
        (["5_990.png", "6_20.png", "6_57.png", "7_3.png", "7_31.png"], "the order of the frames is unclear"),
    ],
)
def test_an_unclear_order_is_refused(names, message):
    with pytest.raises(InputError, match=message):
        number_files(names)
