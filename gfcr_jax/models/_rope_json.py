"""The two layouts of the RoPE settings in `config.json`.

transformers 4 reads `rope_theta`, `rope_scaling` and Gemma's `rope_local_base_freq`. transformers 5 writes
them all into `rope_parameters`, which for Gemma and OLMo has one entry for each kind of layer.
"""

from typing import Any

from gfcr_jax.errors import UserError, require
from gfcr_jax.models._config import DecoderConfig
from gfcr_jax.models._families import FAMILIES
from gfcr_jax.models._rope import RopeScaling, scaling_fields, yarn_gain


def parse_rope(settings: dict[str, Any], max_positions: int, head_size: int) -> dict[str, Any]:
    """The fields of `DecoderConfig` for RoPE, from either layout or a mix."""
    model_type, nested = settings["model_type"], settings.get("rope_parameters") or {}
    family, local_theta = FAMILIES[model_type], None
    if family.local_rope_theta:
        if stray := set(nested) - {"full_attention", "sliding_attention"}:
            raise UserError(f"rope_parameters must be given by layer type here, not as {sorted(stray)}.")
        local = nested.get("sliding_attention") or {}
        if _parse_scaling(local, max_positions) is not None:
            raise UserError("RoPE scaling of the sliding_attention layers is not supported.")
        local_key = "rope_local_base_freq" if model_type == "gemma3_text" else "rope_theta"
        local_theta = _theta(local, settings, local_key, family.local_rope_theta)
        nested = nested.get("full_attention") or {}
    elif any(isinstance(value, dict) for value in nested.values()):
        raise UserError(f"rope_parameters by layer type are not supported for {model_type}.")

    # A `rope_scaling` wins, as in transformers: model cards tell people to add one for long contexts.
    legacy = settings.get("rope_scaling") or {}
    parameters = {key: value for key, value in (legacy or nested).items() if value is not None}
    if model_type == "phi3":
        parameters = _as_phi_reads_them(parameters)
    if (original := settings.get("original_max_position_embeddings")) is not None:
        parameters["original_max_position_embeddings"] = original
    shares = (each.get("partial_rotary_factor") for each in (parameters, settings))
    share = float(next(filter(None, shares), family.rotary_share or 1))
    require(
        share == 1 or family.rotary_share,
        f"partial_rotary_factor is not supported for {model_type}: RoPE must cover the whole head.",
    )
    frequencies, scaling = int(head_size * share) // 2, _parse_scaling(parameters, max_positions)
    if scaling and scaling.rope_type == "longrope":
        require(len(scaling.short_factor) == frequencies, f"short_factor must have {frequencies} entries.")
        max_positions = min(max_positions, scaling.original_max_position_embeddings)
    sections = family.mrope_section and tuple(parameters.get("mrope_section", family.mrope_section))
    require(
        not sections or (len(sections) == 3 and (family.mrope_interleaved or sum(sections) == frequencies)),
        f"mrope_section must share {frequencies} frequencies among 3 axes, and is {list(sections)}.",
    )
    return {
        "rope_theta": _theta(nested | legacy, settings, "rope_theta", family.rope_theta),
        "rope_scaling": scaling,
        "local_rope_theta": local_theta,
        "rotary_share": share,
        "mrope_section": sections,
        "max_positions": max_positions,
    }


def rope_settings(config: DecoderConfig) -> dict[str, Any]:
    """Both layouts. A version of transformers that does not find its own silently uses a default base."""
    scaling: dict[str, Any] = {}
    if config.rope_scaling is not None:
        names = ("rope_type", *scaling_fields(config.rope_scaling.rope_type))
        # transformers 4 warns about keys that it does not expect, so defaults that it shares are left out.
        values = {name: getattr(config.rope_scaling, name) for name in names}
        scaling = {name: value for name, value in values.items() if value is not None and value is not True}
    if config.mrope_section:
        interleaved = {"mrope_interleaved": True} if config.family.mrope_interleaved else {}
        scaling = {"rope_type": "default", "mrope_section": config.mrope_section} | interleaved | scaling
    shared: dict[str, Any] = {"rope_theta": config.rope_theta}
    if config.family.rotary_share:
        shared["partial_rotary_factor"] = config.rotary_share
    parameters = (scaling or {"rope_type": "default"}) | shared
    settings = shared | {"rope_scaling": scaling or None, "rope_parameters": parameters}
    if config.family.local_rope_theta:
        local = {"rope_type": "default", "rope_theta": config.local_rope_theta}
        settings["rope_parameters"] = {"full_attention": parameters, "sliding_attention": local}
        if config.model_type == "gemma3_text":
            settings["rope_local_base_freq"] = config.local_rope_theta
        elif config.local_rope_theta != config.rope_theta:  # the older layout has one base for both
            del settings["rope_theta"]
    if config.model_type == "phi3" and config.rope_scaling is not None:
        settings |= _as_phi_writes_them(config.rope_scaling, config.max_positions)
    return settings


def _as_phi_reads_them(parameters: dict[str, Any]) -> dict[str, Any]:
    """Phi knows one scheme, under three names. Its original context is a key of the file, with a default."""
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    require(kind in ("default", "longrope", "su", "yarn"), f"RoPE type {kind!r} is not supported for phi3.")
    kind = "default" if kind == "default" else "longrope"
    return parameters | {"rope_type": kind, "original_max_position_embeddings": 4096}


def _as_phi_writes_them(scaling: RopeScaling, max_positions: int) -> dict[str, Any]:
    """transformers 4 takes exactly three keys for Phi, and derives the factor from the two contexts."""
    original = scaling.original_max_position_embeddings
    settings: dict[str, Any] = {"original_max_position_embeddings": original}
    if scaling.attention_factor is None and max_positions == original:
        factors = {"short_factor": scaling.short_factor, "long_factor": scaling.long_factor}
        settings["rope_scaling"] = {"type": "longrope"} | factors
        settings["max_position_embeddings"] = round(original * scaling.factor)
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
    kind = given.get("rope_type", given.get("type", "default"))
    if kind in ("default", "mrope"):
        return None
    names = scaling_fields(kind)

    original = given.setdefault("original_max_position_embeddings", max_positions)
    if kind == "yarn":
        factor = given.setdefault("factor", max_positions / original)
        if given.get("mscale") and given.get("mscale_all_dim"):
            gain = yarn_gain(factor, given["mscale"]) / yarn_gain(factor, given["mscale_all_dim"])
            given.setdefault("attention_factor", gain)
    elif kind == "longrope" and "short_factor" in given and "long_factor" in given:
        given.setdefault("factor", max_positions / original)
        given |= {name: tuple(map(float, given[name])) for name in ("short_factor", "long_factor")}
    elif missing := [name for name in names if name not in given and name != "attention_factor"]:
        raise UserError(f"RoPE scaling of type {kind!r} needs {', '.join(missing)}.")
    return RopeScaling(rope_type=kind, **{name: given[name] for name in names if name in given})
