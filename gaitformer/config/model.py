"""The settings of the network. The defaults are the paper's."""

from dataclasses import dataclass, field
from typing import Literal

from gaitformer.config.limits import require
from gaitformer.config.sections import Section, choice
from gaitformer.registry import Part, lookup

FRAME_HEIGHT, FRAME_WIDTH = 64, 44


@dataclass(frozen=True)
class ModelConfig(Section):
    """The network: a backbone, pooling into horizontal bands, a temporal module and a head.

    Args:
        architecture: The published model whose parts are taken wherever a part is auto.
        backbone: Turns frames into feature maps.
        temporal: Aggregates each body part's features over time.
        head: Turns them into the embedding, and holds the classifier.
        bands: The numbers of horizontal bands that the maps are cut into. Each band is one body part.
        period: Frames in one gait cycle.
        classes: Size of the classifier. Training sets it to the number of subjects that it finds.
        metric: How embeddings compare. For cosine, the parts are joined into one vector outside training.
    """

    architecture: str = choice("architecture", "gaitformer")
    backbone: str = choice("backbone", "auto")
    temporal: str = choice("temporal", "auto")
    head: str = choice("head", "auto")
    bands: list[int] = field(default_factory=lambda: [16, 8, 4, 2, 1])
    period: int = 30
    classes: int = 74
    metric: Literal["euclidean", "cosine"] = "euclidean"

    def __post_init__(self) -> None:
        require(self, "model.", "period classes", 1)
        super().__post_init__()

    def choose(self) -> dict[str, Part]:
        own = lookup("architecture", self.architecture)
        names = {"backbone": self.backbone, "temporal": self.temporal, "head": self.head}
        return {slot: Part(slot, getattr(own, slot) if x == "auto" else x) for slot, x in names.items()}

    @property
    def motion_gap(self) -> int:
        """The backbone's setting of this name: with it, the backbone takes pairs of frames this far apart."""
        return int(self.values["backbone"].get("motion_gap", 0))

    @property
    def replaced(self) -> dict[str, str]:
        """The names of the parts that are not the architecture's own, by slot."""
        own = lookup("architecture", self.architecture)
        return {slot: part.name for slot, part in self.choose().items() if part.name != getattr(own, slot)}
