"""Gait3D: 4,000 subjects filmed in a supermarket. Its split and its probes are listed in Gait3D.json."""

import re

from gaitformer.data.description import Dataset
from gaitformer.evaluation.protocols import Retrieval
from gaitformer.masks.sequence import Label
from gaitformer.registry import register


@register("dataset", "gait3d")
class Gait3D(Dataset):
    title, published, needs_partition = "Gait3D", True, True
    opengait_evaluators = ("evaluate_Gait3D",)
    layout = r"(?P<subject>\d+)/(?P<condition>[^/]+)/(?P<view>[^/]+)"
    example = "<subject>/<camera and video>/<sequence>, such as 0000/camid0_videoid2/seq0"
    signature = r"\d+/camid\d+_videoid\d+/seq\d+"
    protocol = Retrieval(across_views=False, needs_list=True)  # the last folder is a sequence, not a view
    align_images = True  # its crops come in every size, so some have an aligned frame's size by chance
    ignored_folders = ("2D_Poses", "3D_Poses", "3D_SMPLs", "3D_Meshes")

    def contains(self, label: Label) -> bool:
        return re.fullmatch(r"[0-3]\d{3}-camid\d+_videoid\d+-seq\d+", label.key) is not None
