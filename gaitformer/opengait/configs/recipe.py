"""OpenGait's losses, optimiser, schedule, sampler and transforms as our settings. Defaults are OpenGait's."""

import os

from gaitformer.opengait.configs.keys import Keys
from gaitformer.opengait.configs.models import Settings

# The keys of `trainer_cfg` and `evaluator_cfg` that say where and how often OpenGait saves and tests
BOOKKEEPING = (
    "save_name restore_ckpt_strict optimizer_reset scheduler_reset with_test find_unused_parameters "
    "enable_distributed"
)
_CUT = "BaseSilCuttingTransform"
_AUGMENTATIONS = {
    "RandomPerspective": "perspective",
    "RandomHorizontalFlip": "flip",
    "RandomRotate": "rotate",
    "RandomErasing": "erase",
}


def loss_settings(root: Keys, model: Settings) -> Settings:
    terms = root.sections("loss_cfg", {})
    alone = not isinstance(root.value("loss_cfg", {}), list)  # then it is laid over the default triplet loss
    kinds = [term.one_of("type", "TripletLoss", "CrossEntropyLoss", default="TripletLoss") for term in terms]
    if not kinds or len(set(kinds)) < len(kinds):
        root.refuse("loss_cfg", "it must have one TripletLoss, one CrossEntropyLoss, or one of each")
    settings: Settings = {"loss.triplet_weight": 0, "loss.classifier": "none"}
    for term, kind in zip(terms, kinds, strict=True):
        term.ignore("log_prefix log_accuracy margin" if alone else "log_prefix log_accuracy")
        weight = term.number("loss_term_weight", 1)
        if kind == "TripletLoss":
            settings |= {"loss.triplet_weight": weight, "loss.triplet_margin": term.number("margin", 0.2)}
        else:
            settings |= {"loss.arcface_weight": weight} | _cross_entropy(term, model)
        term.refuse_unread()
    return settings


def _cross_entropy(term: Keys, model: Settings) -> Settings:
    if "model.classes" not in model:
        term.refuse("type", "this model has no classifier")
    smoothing = term.number("eps", 0.1, most=1) * term.flag("label_smooth", True)
    settings, scale = {"loss.classifier": "auto", "loss.label_smoothing": smoothing}, term.number("scale", 16)
    if model.get("model.head") != "shared-norm":
        # Without a margin, ArcFace is cross-entropy on scaled cosines.
        return settings | {"loss.arcface_scale": scale, "loss.arcface_margin": 0}
    if scale != 1:
        term.refuse("scale", "GaitGL's linear classifier is supported only with 1")
    return settings


def optimizer_settings(root: Keys) -> Settings:
    optimizer = root.section("optimizer_cfg")
    solver = optimizer.one_of("solver", "SGD", "Adam", default="SGD")
    settings = {
        "optimizer.algorithm": solver.lower(),
        "optimizer.lr": optimizer.number("lr", 0.1),
        "optimizer.weight_decay": optimizer.number("weight_decay", 5e-4),
    }
    optimizer.ignore("momentum")  # it is among OpenGait's defaults, and Adam does not take it
    if solver == "SGD":
        settings["optimizer.momentum"] = optimizer.number("momentum", 0.9, most=1)
        settings["optimizer.nesterov"] = optimizer.flag("nesterov", False)
        optimizer.fixed(dampening=0)
    else:
        optimizer.fixed(betas=[0.9, 0.999], amsgrad=False)
        if optimizer.number("eps", 1e-8) != 1e-8:
            optimizer.refuse("eps", "only 1e-8 is supported")
    optimizer.refuse_unread()
    return settings


def schedule_settings(root: Keys) -> Settings:
    schedule = root.section("scheduler_cfg")
    schedule.fixed(scheduler="MultiStepLR")
    settings = {
        "optimizer.schedule": "stepped",
        "optimizer.milestones": schedule.wholes("milestones", [20_000, 40_000, 60_000]),
        "optimizer.gamma": schedule.number("gamma", 0.1, most=1),
    }
    schedule.refuse_unread()
    return settings


def step_settings(trainer: Keys) -> Settings:
    return {
        "steps": trainer.whole("total_iter", 80_000),
        "log_every": trainer.whole("log_iter", 100),
        "save_every": trainer.whole("save_iter", 2000),
        "precision": "auto" if trainer.flag("enable_float16", True) else "fp32",
    }


def check_trainer(trainer: Keys, model: Settings) -> Settings:
    """Check the keys of `trainer_cfg` that have no setting here."""
    trainer.ignore(f"{BOOKKEEPING} total_iter log_iter save_iter enable_float16 sampler transform")
    trainer.fixed(fix_BN=False)
    if isinstance(trainer.value("restore_hint", 0), str):
        trainer.refuse(
            "restore_hint", "first weights come from --init: import that checkpoint, and write 0 here"
        )
    has_norms, processes = "model.classes" in model, os.environ.get("WORLD_SIZE", "1")
    if not trainer.flag("sync_BN", False) and has_norms and processes != "1":
        trainer.refuse(
            "sync_BN", f"batch norm is always synchronised here: with {processes} processes, set it"
        )
    trainer.refuse_unread(inner=False)
    return {}


def sampler_settings(trainer: Keys) -> Settings:
    sampler = trainer.section("sampler")
    sampler.fixed(type="TripletSampler")
    sampler.ignore("batch_shuffle frames_num_fixed frames_num_min frames_num_max frames_skip_num")
    kinds = [f"{count}_{order}" for count in ("fixed", "unfixed") for order in ("unordered", "ordered")]
    count, order = sampler.one_of("sample_type", *kinds, default="fixed_unordered").split("_")
    subjects, sequences = sampler.wholes("batch_size", [8, 16], count=2, least=2)
    settings: Settings = {"batch.subjects": subjects, "batch.sequences": sequences, "batch.sampler": "random"}
    if order == "ordered":
        settings |= {
            "batch.sampler": "window",
            "batch.skipped_frames": sampler.whole("frames_skip_num", least=0),
        }
    if count == "fixed":
        settings["batch.frames"] = sampler.whole("frames_num_fixed", 30)
    else:
        fewest = sampler.whole("frames_num_min", 25)
        settings |= {
            "batch.fewest_frames": fewest,
            "batch.frames": sampler.whole("frames_num_max", 50, fewest),
        }
    sampler.refuse_unread()
    return settings


def transform_settings(stage: Keys, training: bool) -> Settings:
    """The augmentations of `trainer_cfg`. In `evaluator_cfg`, only the cut to 44 columns is allowed."""
    inputs = stage.sections("transform", {"type": _CUT})
    if len(inputs) != 1:
        stage.refuse("transform", "these models take one input, so it needs one entry; Compose joins several")
    steps = inputs[0].sections("trf_cfg") if inputs[0].value("type") == "Compose" else inputs
    settings: Settings = {}
    done: list[str] = []
    for step in steps:
        if step.value("type") == "BaseSilTransform":
            step.refuse("type", f"models here see 44 columns; if your frames have 44 already, write {_CUT}")
        if (kind := step.one_of("type", _CUT, *(_AUGMENTATIONS if training else ()))) in done:
            step.refuse("type", "each transform can be applied only once")
        if kind == _CUT:
            step.fixed(divsor=255, disvor=255, cutting=10, img_w=64)
        else:
            settings |= _augmentation(step, _AUGMENTATIONS[kind], after_cut=_CUT in done)
        done.append(kind)
    if _CUT not in done:
        inputs[0].refuse("trf_cfg", f"it must include {_CUT}")
    inputs[0].refuse_unread()
    return settings


def _augmentation(step: Keys, name: str, after_cut: bool) -> Settings:
    if (name, after_cut) in (("perspective", True), ("erase", False)):
        step.refuse("type", f"it is supported only {'before' if after_cut else 'after'} {_CUT}")
    settings = {f"augment.{name}": step.number("prob", 0.5, most=1)}
    if name == "rotate":
        settings["augment.rotate.degrees"] = step.number("degree", 10)
    if name == "erase":
        step.fixed(sl=0.05, sh=0.2, r1=0.3, per_frame=False)
    return settings
