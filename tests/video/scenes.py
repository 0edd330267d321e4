"""Rendered videos whose true masks are known at every moment."""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from gaitformer.simulation import walkers
from gaitformer.simulation.rendering import DARK_CLOTHES, draw_scene, draw_walker, write_video

SIZE = 120, 200
CYCLE = 1.2  # seconds
OTHER_CLOTHES = (235, 225, 60), (220, 220, 230)
_POSES = 60


@cache
def _poses(person, view):
    body = walkers.draw_person(np.random.default_rng(person))
    capsules = walkers._pose(body, 2 * np.pi * np.arange(_POSES) / _POSES, bag=False, coat=False)
    return walkers._rasterise(capsules, np.radians(view))


@dataclass
class Actor:
    """`way` has (second, column) or (second, column, height) points. The actor is absent before and after."""

    way: list
    person: int = 0
    clothes: tuple = DARK_CLOTHES
    view: int = 90
    cycle: float = CYCLE
    in_place: bool = False
    floor: int = 105

    def mask(self, time, size=SIZE):
        times, columns, heights = np.array([(*point, 70)[:3] for point in self.way], float).T
        if not times[0] <= time <= times[-1]:
            return np.zeros(size, np.uint8)
        column, height = np.interp(time, times, columns), np.interp(time, times, heights)
        step = np.interp(time + 0.01, times, columns) - np.interp(time - 0.01, times, columns)
        walks = step or self.in_place or self.view != 90
        pose = _poses(self.person, self.view)[int(time / self.cycle * _POSES) % _POSES if walks else 0]
        scale = height / 64
        matrix = np.array([[scale, 0, column - 22 * scale], [0, scale, self.floor - height]])
        drawn = cv2.warpAffine(pose[:, ::-1] if step > 0 else pose, matrix * size[0] / SIZE[0], size[::-1])
        return (drawn > 127).astype(np.uint8) * 255


def leftwards(start=0.0, **options):
    return Actor([(start, 225), (start + 4, -25)], **options)


def rightwards(start=0.0, **options):
    return Actor([(start, -25), (start + 4, 225)], **options)


def pictures(actors, times, effect=lambda picture, time: picture, size=SIZE):
    scene = draw_scene(size, np.random.default_rng(0))
    for time in times:
        picture = scene
        for actor in actors:
            picture = draw_walker(picture, actor.mask(time, size), actor.clothes)
        yield np.ascontiguousarray(effect(picture, time).clip(0, 255), np.uint8)


def film(path, actors, seconds=None, rate=25, **options):
    seconds = seconds or max(actor.way[-1][0] for actor in actors)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_video(path, pictures(actors, np.arange(round(seconds * rate)) / rate, **options), rate)
    return path


def overlaps(folder, actor):
    """Each saved mask's intersection over union with the truth at its frame number's time."""
    scores = []
    for file in sorted(folder.glob("*.png")):
        mask = cv2.imread(str(file), cv2.IMREAD_GRAYSCALE) > 0
        truth = actor.mask(int(file.stem) / 25, mask.shape) > 0
        scores.append((mask & truth).sum() / (mask | truth).sum())
    return np.array(scores)
