"""Every model and ablation, at a tiny size."""

from tests.helpers import tiny_config

_PART = {"model__architecture": "gaitpart", "model__local_bands": [2, 4]}
_GL = {"model__architecture": "gaitgl", "model__local_bands": [4, 2]}
_BASE = {"model__architecture": "gaitbase", "optimizer__algorithm": "sgd", "batch__sampler": "random"}
_DEEP = {"model__architecture": "deepgaitv2"}
VARIANTS = {
    "full": {},
    "without-afpe": {"model__position": "none"},
    "sinusoidal": {"model__position": "sinusoidal"},
    "without-tam": {"model__temporal": "decoder", "model__position": "afpe", "model__tokens": 2},
    "vanilla-decoder": {"model__temporal": "decoder"},
    "max-pooling": {"model__temporal": "max"},
    "cross-entropy": {"loss__classifier": "cross-entropy"},
    "sizes": {"model__blocks": 3, "model__components": 4, "model__period": 24, "model__tokens": 3},
    "recipe": {
        "model__motion_gap": 2,
        "model__last_kernel": 1,
        "model__head": "unit",
        "batch__sampler": "balanced",
        "optimizer__algorithm": "muon",
    },
    "gaitset": {"model__architecture": "gaitset"},
    "gaitpart": _PART | {"batch__span": 8},
    "gaitpart-tpa": _PART | {"model__temporal": "tam"},
    "gaitgl": _GL,
    "gaitgl-tpa": _GL | {"model__temporal": "tam"},
    "gaitbase": _BASE,
    "gaitbase-tpa": _BASE | {"model__temporal": "tam"},
    "deepgaitv2": _DEEP | {"batch__sampler": "window"},
    "deepgaitv2-3d": _DEEP | {"model__mode": "3d"},
    "gln": {"model__architecture": "gln", "model__pyramid_width": 4, "model__stem_stride": 1},
    "cstl": {"model__architecture": "cstl"},
    "3dlocal": {"model__architecture": "3dlocal"},
    "metagait": _GL | {"model__architecture": "metagait"},
    "metagait-tpa": _GL | {"model__architecture": "metagait", "model__temporal": "tam"},
    "geinet": {"model__architecture": "geinet"},
}


def variant_config(name, **overrides):
    return tiny_config(**VARIANTS[name] | overrides)
