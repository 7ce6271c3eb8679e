"""The two layouts of the RoPE settings in `config.json`.

transformers 4 reads `rope_theta`, `rope_scaling` and Gemma's `rope_local_base_freq`. transformers 5 writes
them all into `rope_parameters`, which for Gemma has one entry for each kind of layer.
"""

from typing import Any

from gfcr_jax.errors import UserError, require
from gfcr_jax.models._config import DecoderConfig
from gfcr_jax.models._rope import RopeScaling, scaling_fields, yarn_gain


def parse_rope(
    settings: dict[str, Any], max_positions: int
) -> tuple[float, RopeScaling | None, float | None]:
    """The base, the scaling, and the base of Gemma's local layers, from either layout or a mix."""
    nested = settings.get("rope_parameters") or {}
    local_theta = None
    if settings["model_type"] == "gemma3_text":
        if stray := set(nested) - {"full_attention", "sliding_attention"}:
            raise UserError(f"Gemma's rope_parameters must be given by layer type, not as {sorted(stray)}.")
        local = nested.get("sliding_attention") or {}
        if _parse_scaling(local, max_positions) is not None:
            raise UserError("RoPE scaling of the sliding_attention layers is not supported.")
        local_theta = _theta(local, settings, "rope_local_base_freq", 10_000.0)
        nested, default_theta = nested.get("full_attention") or {}, 1_000_000.0
    elif any(isinstance(value, dict) for value in nested.values()):
        raise UserError(f"rope_parameters by layer type are not supported for {settings['model_type']}.")
    else:
        default_theta = 10_000.0

    # A `rope_scaling` wins, as in transformers: model cards tell people to add one for long contexts.
    legacy = settings.get("rope_scaling") or {}
    shared = ("partial_rotary_factor", "original_max_position_embeddings")
    parameters = (legacy or nested) | {key: settings[key] for key in shared if settings.get(key) is not None}
    theta = _theta(nested | legacy, settings, "rope_theta", default_theta)
    return theta, _parse_scaling(parameters, max_positions), local_theta


def rope_settings(config: DecoderConfig) -> dict[str, Any]:
    """Both layouts. A version of transformers that does not find its own silently uses a default base."""
    scaling = None
    if config.rope_scaling is not None:
        names = ("rope_type", *scaling_fields(config.rope_scaling.rope_type))
        # transformers 4 warns about keys that it does not expect, so defaults that it shares are left out.
        values = {name: getattr(config.rope_scaling, name) for name in names}
        scaling = {name: value for name, value in values.items() if value is not None and value is not True}
    parameters = (scaling or {"rope_type": "default"}) | {"rope_theta": config.rope_theta}
    settings = {"rope_theta": config.rope_theta, "rope_scaling": scaling, "rope_parameters": parameters}
    if config.model_type == "gemma3_text":
        local = {"rope_type": "default", "rope_theta": config.local_rope_theta}
        settings["rope_local_base_freq"] = config.local_rope_theta
        settings["rope_parameters"] = {"full_attention": parameters, "sliding_attention": local}
    return settings


def _theta(parameters: dict[str, Any], settings: dict[str, Any], legacy_key: str, default: float) -> float:
    nested, legacy = parameters.get("rope_theta"), settings.get(legacy_key)
    if nested is not None and legacy is not None and nested != legacy:
        raise UserError(
            f"{legacy_key} is {legacy} but rope_parameters says {nested}, so transformers 4 and 5 would "
            "build different models. Remove the wrong one."
        )
    theta = float(next(value for value in (nested, legacy, default) if value is not None))
    require(theta > 1, f"{legacy_key} must be greater than 1, not {theta}.")
    return theta


def _parse_scaling(parameters: dict[str, Any], max_positions: int) -> RopeScaling | None:
    given = {key: value for key, value in parameters.items() if value is not None}
    if given.get("partial_rotary_factor", 1) != 1:
        raise UserError("partial_rotary_factor is not supported: RoPE must cover the whole head.")
    kind = given.get("rope_type", given.get("type", "default"))
    if kind == "default":
        return None
    names = scaling_fields(kind)

    original = given.setdefault("original_max_position_embeddings", max_positions)
    if kind == "yarn":
        factor = given.setdefault("factor", max_positions / original)
        if given.get("mscale") and given.get("mscale_all_dim"):
            gain = yarn_gain(factor, given["mscale"]) / yarn_gain(factor, given["mscale_all_dim"])
            given.setdefault("attention_factor", gain)
    elif missing := [name for name in names if name not in given]:
        raise UserError(f"RoPE scaling of type {kind!r} needs {', '.join(missing)}.")
    return RopeScaling(rope_type=kind, **{name: given[name] for name in names if name in given})
