"""Synthetic walkers: articulated bodies made of capsules, posed in 3D and seen from the side or at an angle.

x points where the person walks, y up, and z to their left. Lengths are in units of about one body height.
"""

import pickle
from dataclasses import astuple, dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.config.model import FRAME_HEIGHT, FRAME_WIDTH
from gaitformer.masks.alignment import fit
from gaitformer.masks.sequence import Label, Sequence

VIEWS = ("018", "054", "090", "126", "162")
CONDITIONS = ("nm-01", "nm-02", "nm-05", "bg-01", "cl-01")

_OVERSAMPLING = 2
_SUBPIXEL_BITS = 3
_CAMERA_TILT = 0.15  # radians, looking down

Array = NDArray[np.float64]
Capsule = tuple[Array, Array, float]  # both ends [T, 3], and the radius


@dataclass(frozen=True)
class Person:
    leg: float
    torso: float
    arm: float
    head: float
    chest: float  # radii
    belly: float
    limb: float
    shoulders: float  # half widths
    hips: float
    lean: float  # angles, in radians
    stoop: float
    stride: float
    knee: float
    swing: float
    elbow: float
    period: float  # frames


_LOW = Person(
    0.43, 0.27, 0.32, 0.052, 0.050, 0.045, 0.024, 0.080, 0.035, -0.04, 0.0, 0.28, 0.6, 0.10, 0.1, 22
)
_HIGH = Person(
    0.54, 0.35, 0.42, 0.072, 0.080, 0.090, 0.038, 0.125, 0.065, 0.14, 0.6, 0.50, 1.1, 0.55, 0.8, 34
)


def draw_person(rng: np.random.Generator) -> Person:
    return Person(*rng.uniform(astuple(_LOW), astuple(_HIGH)))


def render_walk(
    person: Person, condition: str, view: str, frames: int, rng: np.random.Generator
) -> NDArray[np.uint8]:
    """Aligned silhouettes [T, 64, 44]. Each walk varies the person and the view a little."""
    spread = 0.04 * (np.array(astuple(_HIGH)) - astuple(_LOW))
    today = Person(*rng.normal(astuple(person), spread))
    phase = 2 * np.pi * (rng.random() + np.arange(frames) / today.period)
    capsules = _pose(today, phase, bag=condition.startswith("bg"), coat=condition.startswith("cl"))
    return _rasterise(capsules, np.radians(int(view) + rng.normal(0, 2)))


def synthetic_walk(frames: int, seed: int = 0) -> Sequence:
    """One person from the side, as `read_sequence` would give it."""
    rng = np.random.default_rng(seed)
    walk = render_walk(draw_person(rng), "nm-01", "090", frames, rng)
    return Sequence(Label("", "", "", "synthetic"), fit(walk), np.arange(frames))


def write_walkers(root: Path, subject: int, frames: int = 36, seed: int = 0) -> None:
    """Add one person's walks to a pickle tree laid out and named like CASIA-B."""
    rng = np.random.default_rng([seed, subject])
    person = draw_person(rng)
    for condition in CONDITIONS:
        for view in VIEWS:
            folder = root / f"{subject:03d}" / condition / view
            folder.mkdir(parents=True)
            walk = render_walk(person, condition, view, frames, rng)
            (folder / f"{view}.pkl").write_bytes(pickle.dumps(walk))


def _down(angle: Array, length: float) -> Array:
    """A bone that hangs straight down at angle 0, and swings forward as the angle grows."""
    return length * np.stack([np.sin(angle), -np.cos(angle), np.zeros_like(angle)], axis=1)


def _pose(person: Person, phase: Array, bag: bool, coat: bool) -> list[Capsule]:
    still, padding = np.zeros_like(phase), 0.015 if coat else 0.0
    pelvis = _down(still, 0)
    neck = pelvis - _down(still - person.lean, person.torso)
    head = neck - _down(still - person.lean - person.stoop, 1.5 * person.head)
    waist, chest = 0.7 * pelvis + 0.3 * neck, 0.2 * pelvis + 0.8 * neck
    capsules = [(head, head, person.head), (neck, head, 0.03), (pelvis, waist, person.belly + padding)]
    for side, own_phase in ((1, phase), (-1, phase + np.pi)):
        outward = np.array([0, 0, side])
        thigh = 0.08 + person.stride * np.sin(own_phase)
        shin = thigh - 0.1 - person.knee * np.maximum(np.cos(own_phase + 0.5), 0) ** 2
        hip = pelvis + person.hips * outward
        knee = hip + _down(thigh, person.leg / 2)
        ankle = knee + _down(shin, person.leg / 2)
        upper_arm = -person.swing * np.sin(own_phase)
        shoulder = 0.1 * pelvis + 0.9 * neck + person.shoulders * outward
        elbow = shoulder + _down(upper_arm, person.arm / 2) + 0.02 * outward
        hand = elbow + _down(upper_arm + person.elbow, person.arm / 2)
        capsules += [
            (hip, chest + person.shoulders / 2 * outward, person.chest + padding),
            (hip, knee, 1.5 * person.limb),
            (knee, ankle, person.limb),
            (ankle, ankle + _down(shin + np.pi / 2, 0.08), 0.02),
            (shoulder, elbow, person.limb + padding),
            (elbow, hand, 0.8 * person.limb + padding),
        ]
        if coat:
            capsules.append((hip, (hip + knee) / 2, person.chest + padding))
    if bag:
        behind = np.array([-person.chest - 0.03, 0, 0])
        capsules.append((waist + behind, chest + behind, 0.06))
    return capsules


def _rasterise(capsules: list[Capsule], view: float) -> NDArray[np.uint8]:
    """Project, scale each frame so that the body fills its height, and centre it on the pelvis."""
    ends = np.stack([np.stack(capsule[:2], axis=1) for capsule in capsules], axis=1)  # [T, capsules, 2, 3]
    radii = np.array([capsule[2] for capsule in capsules])
    across = ends @ [-np.sin(view), 0, np.cos(view)]
    down = ends @ [_CAMERA_TILT * np.cos(view), -1, _CAMERA_TILT * np.sin(view)]
    top = (down - radii[:, None]).min(axis=(1, 2), keepdims=True)
    bottom = (down + radii[:, None]).max(axis=(1, 2), keepdims=True)
    height, width = _OVERSAMPLING * FRAME_HEIGHT, _OVERSAMPLING * FRAME_WIDTH
    scale = height / (bottom - top)
    points = np.stack([across * scale + width / 2, (down - top) * scale], axis=-1)
    fixed_points = np.rint(points * 2**_SUBPIXEL_BITS).astype(int).tolist()
    thicknesses = np.rint(2 * radii * scale[:, 0]).astype(int).tolist()

    canvas = np.zeros((len(ends), height, width), np.uint8)
    for image, lines, line_widths in zip(canvas, fixed_points, thicknesses, strict=True):
        for (start, end), thickness in zip(lines, line_widths, strict=True):
            cv2.line(image, start, end, (255,), thickness, cv2.LINE_8, _SUBPIXEL_BITS)
    small = cv2.resize(
        canvas.reshape(-1, width), (FRAME_WIDTH, len(ends) * FRAME_HEIGHT), interpolation=cv2.INTER_AREA
    )
    return np.asarray(small, np.uint8).reshape(-1, FRAME_HEIGHT, FRAME_WIDTH)


def film(walk: NDArray[np.uint8], size: tuple[int, int] = (240, 320)) -> NDArray[np.uint8]:
    """An aligned walk as a camera's masks: 0 or 255, half the picture's height, and moving across."""
    height, width = size[0] // 2, size[0] // 2 * FRAME_WIDTH // FRAME_HEIGHT
    masks = np.zeros((len(walk), *size), np.uint8)
    for mask, frame, left in zip(
        masks, walk, np.linspace(0, size[1] - width, len(walk), dtype=int), strict=True
    ):
        mask[height // 2 :, left:][:height, :width] = 255 * (cv2.resize(frame, (width, height)) > 127)
    return masks
