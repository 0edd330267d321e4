"""Segmenters find the people in a video's frames. Two come with GaitFormer, and users can register more.

A segmenter is called with an iterator over a video's frames, each uint8 [height, width, 3] in RGB, and yields
one mask [height, width] for each, which is not zero on people. It may read ahead. It yields None for a frame
in which the camera moves too much for it.
"""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from gaitformer.config.settings import parse_setting
from gaitformer.errors import InputError, needs_extra
from gaitformer.registry import REQUIRED, Part, Setting, register
from gaitformer.video.camera import Picture
from gaitformer.video.foreground import Pixels, foreground, still_moving
from gaitformer.video.scene import stretches

_MAX_CHANGED = 0.6  # of the picture
_PERSON = ("person", "people", "human", "pedestrian")
_RESOLUTION = Setting(int, 360, "larger pictures are reduced until their shorter side has so many pixels")

Choice = str | dict[str, Any]


class Segmenter:
    """A registered segmenter with its settings, which are checked at once. It is built when it is first used.

    Args:
        choice: Its name, or a dict with its `name` and its settings, as in {"name": "model", "source": ...}.
    """

    def __init__(self, choice: Choice = "background") -> None:
        values = {"name": choice} if isinstance(choice, str) else dict(choice)
        self.name = str(values.pop("name", "background"))
        settings = Part("segmenter", self.name).settings | {"resolution": _RESOLUTION}
        if unknown := values.keys() - settings.keys():
            raise InputError(
                f"the segmenter {self.name} has {', '.join(settings)}, and no setting {min(unknown)}"
            )
        if missing := {name for name, x in settings.items() if x.default is REQUIRED} - values.keys():
            raise InputError(f"the segmenter {self.name} needs a value for --segmenter.{min(missing)}")
        self._values = {x: parse_setting(f"segmenter.{x}", settings[x], values[x]) for x in values}
        self.resolution: int = self._values.pop("resolution", _RESOLUTION.default)
        if not 64 <= self.resolution <= 2160:
            raise InputError(f"segmenter.resolution must be from 64 to 2160, got {self.resolution}")

    @cached_property
    def masks(self) -> Any:
        return Part("segmenter", self.name, self._values).build()

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "resolution": self.resolution} | self._values


@register("segmenter", "background")
def subtract_background(frames: Iterator[Picture], sensitivity: float = 1.0) -> Iterator[Pixels | None]:
    """Finds what differs from the empty scene. It needs a camera that stands or is held still.

    Args:
        sensitivity: Raise it if parts of people are missing, and lower it if their masks are ragged.
    """
    if not 0.1 <= sensitivity <= 10:
        raise InputError(f"segmenter.sensitivity must be from 0.1 to 10, got {sensitivity}")
    last = None
    for shots, scene in stretches(frames):
        if scene is None:
            yield from [last := None] * len(shots)
            continue
        if last:
            scene.correct(*last)
        for shot in shots:
            people = foreground(view := scene.view(shot), sensitivity)
            yield people if np.count_nonzero(people) < _MAX_CHANGED * people.size else None
        last = view, shot.pose, still_moving(people, view.picture, shots[len(shots) // 2].picture)


@register("segmenter", "model")
class SegmentationModel:
    """A semantic segmentation model of the `transformers` library. The camera may move.

    Only its safetensors weights and its JSON settings are read. No code of the model's is ever run.

    Args:
        source: Its folder, or its name on the Hugging Face hub, from which it is downloaded once.
        label: The classes that are people, with commas between (default: the one called person).
        device: cpu, cuda or cuda:N (default: a GPU if there is one).
    """

    def __init__(self, source: str, label: str = "", device: str = "auto") -> None:
        with needs_extra("segmentation"):
            from huggingface_hub import snapshot_download
            from transformers import AutoImageProcessor, AutoModelForSemanticSegmentation
        from safetensors import SafetensorError

        from gaitformer.runtime.devices import pick_device

        if source.startswith((".", "/", "~")) and not Path(source).is_dir():
            raise InputError(f"the segmentation model's folder {source} does not exist")
        try:
            is_local = Path(source).is_dir()
            folder = (
                source if is_local else snapshot_download(source, allow_patterns=["*.json", "*.safetensors"])
            )
            model, report = AutoModelForSemanticSegmentation.from_pretrained(
                folder, trust_remote_code=False, use_safetensors=True, output_loading_info=True
            )
            self._prepare = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"cannot load {source} as a semantic segmentation model: {cause}") from None
        if report["missing_keys"]:  # they would be random
            raise InputError(f"{source} lacks weights for segmenting, such as {min(report['missing_keys'])}")
        self._model = model.to(pick_device(device)).eval()
        self._classes = _classes(source, model.config.id2label, label)

    def __call__(self, frames: Iterator[Picture]) -> Iterator[NDArray[Any]]:
        return map(self._segment, frames)

    def _segment(self, picture: Picture) -> NDArray[Any]:
        import torch

        inputs = self._prepare(picture, do_center_crop=False, return_tensors="pt")
        with torch.inference_mode():
            scores = self._model(inputs["pixel_values"].to(self._model.device, self._model.dtype)).logits[0]
            others = scores.index_fill(0, torch.tensor(self._classes, device=scores.device), -torch.inf)
            lead = scores[self._classes].amax(0) - (others.amax(0) if len(scores) > 1 else 0)
        return cv2.resize(lead.float().cpu().numpy(), picture.shape[1::-1]) > 0


def _classes(source: str, names: dict[int, str], label: str) -> list[int]:
    """Return the model's classes that are people. One may have several names: "person, individual"."""
    if len(names) == 1:
        return [0]
    first = {index: name.replace(";", ",").partition(",")[0].strip().lower() for index, name in names.items()}
    asked = [name.strip().lower() for name in label.split(",") if name.strip()]
    classes = [index for index, name in first.items() if name in (asked or _PERSON)]
    if not 0 < len(classes) < len(names) or set(asked) - set(first.values()):
        raise InputError(
            f"say with --segmenter.label which of the classes of {source} are people; "
            f"it has {', '.join(list(first.values())[:30])}"
        )
    return classes
