"""Makes a layer's rotation from a `config.json`, whose settings have several spellings."""

import math
import warnings

from jax_dsa._core import checks
from jax_dsa.nnx._checkpoints.config_file import RopeSettings, Settings
from jax_dsa.nnx._layers.rope import Rope, Yarn

_BASE_IN_TRANSFORMERS = 10_000.0


def latent_rope(model: Settings) -> Rope:
    """That of V3.2's and GLM's attention."""
    checks.one_of("rope_interleave", model.get("rope_interleave", True), (True,))
    stretch = _stretch(model)
    if "original_max_position_embeddings" in model:
        length = model["original_max_position_embeddings"]
        stretch = stretch | {"original_max_position_embeddings": length}
    yarn = _yarn(model, stretch)
    share = stretch.get("partial_rotary_factor", model.get("partial_rotary_factor", 1))
    if yarn and share != 1:
        raise ValueError(f"partial_rotary_factor must be 1 with YaRN in this model, got {share}")
    channels = model["qk_rope_head_dim"]
    return Rope(channels=channels, layout="interleaved", base=_base(model, stretch), yarn=yarn)


def latent_scale(model: Settings, rope: Rope) -> float | None:
    """The factor on the logits, if YaRN changes it."""
    strength = _stretch(model).get("mscale_all_dim")
    if not (rope.yarn and strength):
        return None
    key_dim = model["qk_nope_head_dim"] + rope.channels
    return key_dim**-0.5 * _sharpening(rope.yarn.factor, strength) ** 2


def v4_rope(model: Settings, *, compresses: bool) -> Rope:
    """That of V4 and V4.1. Layers that compress have a base of their own, and alone take YaRN."""
    stretch, share = _stretch(model), model.get("partial_rotary_factor")
    if own := stretch.get("compress") if compresses else stretch.get("main"):
        stretch, base, share = own, own["rope_theta"], own.get("partial_rotary_factor", share)
    elif compresses:
        base = model["compress_rope_theta"]
    else:
        stretch, base = {}, model.get("rope_theta", _BASE_IN_TRANSFORMERS)
    return Rope(
        channels=int(model["head_dim"] * share) if share else model["qk_rope_head_dim"],
        layout="interleaved",
        place="last",
        base=base,
        yarn=_yarn(model, stretch | {"attention_factor": stretch.get("attention_factor", 1.0)}),
    )


def _stretch(model: Settings) -> RopeSettings:
    """As in `transformers`, the older name replaces the newer one whole."""
    return model.get("rope_scaling") or model.get("rope_parameters") or {}


def _base(model: Settings, stretch: RopeSettings) -> float:
    replaced = model.get("rope_parameters", {}).get("rope_theta")
    if replaced is None:
        return stretch.get("rope_theta") or model["rope_theta"]
    base = stretch.get("rope_theta") or model.get("rope_theta", _BASE_IN_TRANSFORMERS)
    if base != replaced and "rope_theta" not in stretch:
        warnings.warn(
            f"rope_scaling replaces all of rope_parameters, as in transformers, so rope_theta is "
            f"{base} and not {replaced}. To keep that, put rope_theta in rope_scaling too",
            stacklevel=5,
        )
    return base


def _yarn(model: Settings, stretch: RopeSettings) -> Yarn | None:
    kind = stretch.get("rope_type", stretch.get("type", None if "factor" in stretch else "default"))
    if checks.one_of("rope_type", kind, ("default", "yarn")) == "default":
        return None
    checks.one_of("truncate", stretch.get("truncate", True), (True,))
    factor, strengths = (
        stretch["factor"],
        (stretch.get("mscale", 0), stretch.get("mscale_all_dim", 0)),
    )
    own, overall = strengths if all(strengths) else (1, 0)
    return Yarn(
        factor=factor,
        length=stretch.get("original_max_position_embeddings")
        or model.get("max_position_embeddings")
        or stretch["original_max_position_embeddings"],
        beta_fast=stretch.get("beta_fast") or 32,
        beta_slow=stretch.get("beta_slow") or 1,
        magnitude=stretch.get("attention_factor")
        or _sharpening(factor, own) / _sharpening(factor, overall),
    )


def _sharpening(factor: float, strength: float) -> float:
    """YaRN's factor on queries and keys, which keeps a longer softmax as sharp."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))
