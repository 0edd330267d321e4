"""Small configs and checkpoints in OpenGait's formats."""

from copy import deepcopy

import torch
import yaml

from gaitformer import import_opengait
from tests.opengait.networks import Weights, forward


def _linear(parts, channels, width):
    return {"parts_num": parts, "in_channels": channels, "out_channels": width}


def _neck(parts, channels):
    return {"SeparateBNNecks": {"parts_num": parts, "in_channels": channels, "class_num": 4}}


def _gaitbase(bands, **backbone):
    sizes = {"channels": [2, 4, 6, 8], "layers": [1, 2, 1, 1], "strides": [1, 2, 2, 1]}
    return {
        "model": "Baseline",
        "backbone_cfg": {"type": "ResNet9", "block": "BasicBlock"} | sizes | backbone,
        "SeparateFCs": _linear(sum(bands), 8, 5),
        "bin_num": bands,
    } | _neck(sum(bands), 5)


def _deepgaitv2(mode):
    backbone = {"mode": mode, "in_channels": 1, "channels": [2, 4, 6, 6], "layers": [2, 1, 2, 1]}
    return {"model": "DeepGaitV2", "Backbone": backbone, "SeparateBNNecks": {"class_num": 4}}


def _gaitpart(layers):
    backbone = {"type": "Plain", "in_channels": 1, "layers_cfg": layers.split()}
    return {"model": "GaitPart", "backbone_cfg": backbone, "SeparateFCs": _linear(16, 8, 5), "bin_num": [16]}


MODELS = {
    "gaitset": {
        "model": "GaitSet",
        "in_channels": [1, 2, 4, 6],
        "SeparateFCs": _linear(62, 6, 5),
        "bin_num": [16, 8, 4, 2, 1],
    },
    "gaitpart": _gaitpart("BC-2 BC-2 M FC-4-2 FC-4-2 M FC-8-3 FC-8-3"),
    "gaitpart-deep": _gaitpart("BC-2 BC-3 M BC-4 BC-4 M FC-6-3 FC-6-3 FC-8-3 FC-8-3"),
    "gaitgl": {"model": "GaitGL", "channels": [2, 3, 5], "class_num": 4},
    "gaitgl-deep": {"model": "GaitGL", "channels": [2, 3, 4, 5], "class_num": 4},
    "gaitgl-deep-neck": {"model": "GaitGL", "channels": [2, 3, 4, 5], "class_num": 4} | _neck(64, 5),
    "gaitbase": _gaitbase([16], maxpool=False),
    "gaitbase-pooled": _gaitbase([1, 4], strides=[2, 1, 2, 1]),
    "deepgaitv2-2d": _deepgaitv2("2d"),
    "deepgaitv2-p3d": _deepgaitv2("p3d"),
    "deepgaitv2-3d": _deepgaitv2("3d"),
    "deepgaitv2-emb2": _deepgaitv2("p3d") | {"use_emb2": True},
}


def config_of(name, changes=None):
    """`changes` has dotted keys, such as {"evaluator_cfg.metric": "cos"}."""
    config = {"model_cfg": deepcopy(MODELS[name]), "data_cfg": {"dataset_root": "your_path"}}
    config["data_cfg"]["dataset_name"] = "OUMVLP" if name.startswith("gaitgl-deep") else "CASIA-B"
    for dotted, value in (changes or {}).items():
        *sections, key = dotted.split(".")
        place = config
        for section in sections:
            place = place.setdefault(section, {})
        place[key] = value
    return config


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / "opengait.yaml").write_text(yaml.safe_dump(config))
    return path


def weights_of(config, formula=False):
    forward(weights := Weights(formula), torch.zeros(1, 64, 44), config["model_cfg"])
    return weights


def write_checkpoint(folder, weights):
    """With an optimiser's and a schedule's state beside the model's."""
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1, 0.9)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [10, 20])
    state = {name: x.float() if x.is_floating_point() else x for name, x in weights.items()}
    content = {"model": state, "optimizer": optimizer.state_dict(), "scheduler": schedule.state_dict()}
    torch.save(content | {"iteration": 30}, path := folder / "Model-00030.pt")
    return path


def imported(folder, config, formula=False, **options):
    """The run, and the weights that it came from."""
    path, weights = write_config(folder, config), weights_of(config, formula)
    run = import_opengait(write_checkpoint(folder, weights), config=path, out=folder / "run", **options)
    return run, weights
