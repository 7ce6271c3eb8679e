"""Translation between `DecoderConfig` and the `config.json` of transformers 4 and 5."""

import dataclasses
from typing import Any

from gfcr_jax.errors import UserError, require
from gfcr_jax.models._config import SIZE_KEYS, DecoderConfig, DeltaConfig
from gfcr_jax.models._families import FAMILIES, MULTIPLIERS, WRAPPERS
from gfcr_jax.models._rope_json import parse_rope, rope_settings
from gfcr_jax.vision import parse_tower

# Keys that change what a model computes when they are set, and what to tell the user.
_REFUSED = {
    "quantization_config": "Quantised weights cannot be trained; use the unquantised model.",
    "quantization": "Quantised weights cannot be trained; use the unquantised model.",
    "attn_logit_softcapping": "Use a model without soft-capping.",
    "final_logit_softcapping": "Use a model without soft-capping.",
    "use_bidirectional_attention": "Use a causal language model.",
    "rope_interleaved": "Use a checkpoint converted to the RoPE layout of transformers.",
    "mlp_only_layers": "Use a model in which every layer has experts.",
}
# Our name for each size of a Gated DeltaNet, and its key.
_DELTA_KEYS = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_size": "linear_key_head_dim",
    "value_size": "linear_value_head_dim",
    "conv_width": "linear_conv_kernel_dim",
}
_EXPERT_COUNTS = ("num_local_experts", "num_experts")  # transformers 5 reads either for the other
_OLMO_PATTERN = 4  # every fourth layer has no window


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of the language model: the whole file, unless that describes a vision tower too."""
    model_type = settings.get("model_type", "")
    if (wrapper := WRAPPERS.get(model_type)) is None:
        return settings
    may_be_flat = model_type == "qwen2_5_vl"
    text = settings.get("text_config") or (settings if may_be_flat else {})
    outer = ("eos_token_id", "tie_word_embeddings", "quantization_config", "quantization")
    shared = {key: settings[key] for key in outer if key in settings}
    if model_type != "gemma3":
        _require_architecture(settings, wrapper.architecture)
        kind = text.get("model_type", wrapper.text_type)
        require(
            kind in (wrapper.text_type, model_type),
            f"text_config has the model_type {kind!r}, which is not supported in {model_type}.",
        )
        is_tied = settings.get("tie_word_embeddings") or (may_be_flat and text.get("tie_word_embeddings"))
        shared["tie_word_embeddings"] = bool(is_tied)
    own = {"model_type": wrapper.text_type, "architectures": [FAMILIES[wrapper.text_type].architecture]}
    return text | shared | own


def parse_config(settings: dict[str, Any]) -> DecoderConfig:
    """The decoder that transformers would build from these settings. Refuses what it cannot reproduce."""
    text = text_settings(settings)
    _refuse_unsupported(text)
    model_type = text["model_type"]
    known = {key: text.get(key, default) for key, default in FAMILIES[model_type].keys.items()}

    if known["num_key_value_heads"] is None:
        known["num_key_value_heads"] = known["num_attention_heads"]
    if known["head_dim"] is None:
        known["head_dim"] = _count(known, "hidden_size") // _count(known, "num_attention_heads")
    if "moe_intermediate_size" in known:
        known["intermediate_size"] = _count(known, "moe_intermediate_size")
    fields: dict[str, Any] = {name: _count(known, key) for name, key in SIZE_KEYS.items()}
    fields |= parse_rope(text, fields["max_positions"], fields["head_size"]) | _experts(known, text)
    fields |= {name: _multiplier(known, name) for name in MULTIPLIERS if name in known}
    if known.get("query_pre_attn_scalar", fields["head_size"]) != fields["head_size"]:
        fields["query_scalar"] = _count(known, "query_pre_attn_scalar")
    unrotated = _unrotated(known)
    kinds = _layer_types(known, model_type, unrotated)
    config = DecoderConfig(
        **fields,
        model_type=model_type,
        tie_embeddings=bool(known["tie_word_embeddings"]),
        norm_eps=float(known["rms_norm_eps"]),
        windows=_windows(known, kinds),
        unrotated_layers=unrotated,
        attention_bias=bool(known.get("attention_bias")),
        mlp_bias=bool(known.get("mlp_bias")),
        delta=_delta(known, kinds),
        tower=parse_tower(settings),
    )
    require(
        config.tower is None or config.tower.output_size == config.hidden_size,
        "The outputs of vision_config are not of the language model's hidden_size.",
    )
    return config


def export_settings(config: DecoderConfig, source: dict[str, Any] | None, dtype: str) -> dict[str, Any]:
    """The `config.json` for a model, keeping the keys of the one it came from if that is given."""
    require(
        source is not None or config.tower is None,
        "A model with a vision tower needs the files of the one it was loaded from. Pass that as `source`.",
    )
    # Options that are spelled out but change nothing must not count as differences below.
    if config.query_scalar == config.head_size:
        config = dataclasses.replace(config, query_scalar=None)
    if config.family.local_rope_theta and config.local_rope_theta is None and not config.rope_scaling:
        config = dataclasses.replace(config, local_rope_theta=config.rope_theta)
    if "attention_multiplier" in config.family.keys:
        config = dataclasses.replace(config, attention_multiplier=config.score_scale, query_scalar=None)
    config = dataclasses.replace(config, mrope_section=config.mrope_section or config.family.mrope_section)

    own: dict[str, Any] = {"tie_word_embeddings": config.tie_embeddings, "dtype": dtype, "torch_dtype": dtype}
    settings = _describe(config) if source is None else source if config.tower else text_settings(source)
    settings = settings | own
    settings.pop("auto_map", None)  # It names the source's own code, which is neither used nor copied.
    described = parse_config(settings)
    if differences := config.differences(described):
        if source is None:
            raise UserError(
                f"A {config.model_type!r} config.json cannot express this model's {', '.join(differences)}. "
                "Build the model with a model_type that has these options."
            )
        name = differences[0]
        raise UserError(
            f"The model has {name}={getattr(config, name)!r} but its source has "
            f"{getattr(described, name)!r}. Pass the model it was loaded from as `source`."
        )
    if "mtp_num_hidden_layers" in text_settings(settings):  # or a server would look for the draft layer
        own["mtp_num_hidden_layers"] = 0
    # transformers 4 reads only the family's own name for the count, and 5 may have saved the other.
    own |= {key: config.num_experts for key in _EXPERT_COUNTS if key in config.family.keys}
    if settings.get("text_config"):
        return settings | {"text_config": settings["text_config"] | own | rope_settings(config)}
    return settings | own | rope_settings(config)


def _describe(config: DecoderConfig) -> dict[str, Any]:
    layers = range(config.num_layers)
    kinds = ["sliding_attention" if size else "full_attention" for size in config.windows]
    values = {key: getattr(config, name) for name, key in SIZE_KEYS.items()} | {
        "rms_norm_eps": config.norm_eps,
        "attention_bias": config.attention_bias,
        "mlp_bias": config.mlp_bias,
        "query_pre_attn_scalar": config.query_scalar or config.head_size,
        "use_sliding_window": any(config.windows),
        "sliding_window": max(filter(None, config.windows), default=None),
        "layer_types": ["linear_attention" if config.is_recurrent(i) else kinds[i] for i in layers],
        "no_rope_layers": [int(index not in config.unrotated_layers) for index in layers],
        "moe_intermediate_size": config.mlp_size,
        "num_experts_per_tok": config.active_experts,
        "norm_topk_prob": config.normalise_gates,
        "shared_expert_intermediate_size": config.shared_expert_size,
        **dict.fromkeys(_EXPERT_COUNTS, config.num_experts),
        **{name: getattr(config, name) for name in MULTIPLIERS},
        **{key: getattr(config.delta, name) for name, key in _DELTA_KEYS.items() if config.delta},
    }
    if config.family.local_rope_theta and not any(config.windows):
        values["sliding_window"] = config.max_positions  # transformers builds that mask even if it is unused
    return {
        "model_type": config.model_type,
        "architectures": [config.family.architecture],
        _activation_key(config.model_type): config.family.activation,
        **{key: value for key, value in values.items() if key in config.family.keys},
        **rope_settings(config),
        # Left out, these would take the ids of the family's usual tokenizer.
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }


def _refuse_unsupported(settings: dict[str, Any]) -> None:
    model_type = settings.get("model_type")
    if model_type not in FAMILIES:
        supported = sorted({name.removesuffix("_text") for name in [*FAMILIES, *WRAPPERS]})
        raise UserError(
            f"model_type {model_type!r} is not supported. The supported types are {', '.join(supported)}."
        )
    family = FAMILIES[model_type]
    _require_architecture(settings, family.architecture)
    require(
        settings.get("decoder_sparse_step", 1) == 1,
        f"A decoder_sparse_step other than 1 is not supported. {_REFUSED['mlp_only_layers']}",
    )
    for key, advice in _REFUSED.items():
        require(not settings.get(key), f"{key} is not supported. {advice}")
    key = _activation_key(model_type)
    if settings.get(key, family.activation) != family.activation:
        raise UserError(f"{key} {settings[key]!r} is not supported; {model_type} uses {family.activation!r}.")
    gate = settings.get("output_gate_type", "swish")
    require(
        gate in ("swish", "silu"), f"output_gate_type {gate!r} is not supported; {model_type} uses swish."
    )
    if model_type == "mistral" and settings.get("layer_types"):
        # MistralForCausalLM ignores the key, while AutoModel switches to another architecture.
        raise UserError("layer_types in a mistral model (the Ministral architecture) is not supported.")


def _activation_key(model_type: str) -> str:
    return "hidden_activation" if model_type == "gemma3_text" else "hidden_act"


def _require_architecture(settings: dict[str, Any], supported: str) -> None:
    for architecture in settings.get("architectures") or []:
        if architecture.lower() != supported.lower():
            raise UserError(f"The architecture {architecture} is not supported. Use a {supported}.")


def _experts(known: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    if "num_experts_per_tok" not in known:
        return {}
    counts = [(each, key) for each in (settings, known) for key in _EXPERT_COUNTS if key in each]
    shared = "shared_expert_intermediate_size"
    return {
        "num_experts": _count(*counts[0]),
        "active_experts": _count(known, "num_experts_per_tok"),
        "normalise_gates": bool(known.get("norm_topk_prob", True)),
        "shared_expert_size": _count(known, shared) if shared in known else 0,
    }


def _unrotated(known: dict[str, Any]) -> tuple[int, ...]:
    if "no_rope_layers" not in known:
        return ()
    count, has_rope = known["num_hidden_layers"], known["no_rope_layers"]  # despite its name
    if has_rope is None:
        has_rope = [(index + 1) % _count(known, "no_rope_layer_interval") for index in range(count)]
    require(len(has_rope) >= count, f"no_rope_layers has {len(has_rope)} entries for {count} layers.")
    return tuple(index for index in range(count) if not has_rope[index])


def _layer_types(known: dict[str, Any], model_type: str, unrotated: tuple[int, ...]) -> list[str]:
    layers = range(known["num_hidden_layers"])
    other = "linear_attention" if "full_attention_interval" in known else "sliding_attention"
    if (kinds := known.get("layer_types")) is not None:
        if unknown := set(kinds) - {other, "full_attention"}:
            raise UserError(f"layer_types {sorted(unknown)} are not supported, only full ones and {other}.")
        if len(kinds) != len(layers):
            raise UserError(f"layer_types has {len(kinds)} entries, but num_hidden_layers is {len(layers)}.")
        return kinds
    patterns = [
        _count(known, key) for key in known.keys() & {"sliding_window_pattern", "full_attention_interval"}
    ]
    if other == "sliding_attention" and not _has_window(known):
        is_full = [True for _ in layers]
    elif patterns or model_type == "olmo3":
        is_full = [(index + 1) % (patterns[0] if patterns else _OLMO_PATTERN) == 0 for index in layers]
    elif "no_rope_layers" in known:
        is_full = [index not in unrotated for index in layers]
    else:
        is_full = [index < known.get("max_window_layers", 0) for index in layers]
    return ["full_attention" if full else other for full in is_full]


def _has_window(known: dict[str, Any]) -> bool:
    return known.get("sliding_window") is not None and known.get("use_sliding_window", True)


def _windows(known: dict[str, Any], kinds: list[str]) -> tuple[int | None, ...]:
    require(
        _has_window(known) or "sliding_attention" not in kinds,
        "layer_types has sliding layers, but sliding_window is unset or switched off.",
    )
    return tuple(_count(known, "sliding_window") if kind == "sliding_attention" else None for kind in kinds)


def _delta(known: dict[str, Any], kinds: list[str]) -> DeltaConfig | None:
    layers = tuple(index for index, kind in enumerate(kinds) if kind == "linear_attention")
    sizes = {name: _count(known, key) for name, key in _DELTA_KEYS.items() if layers}
    return DeltaConfig(layers=layers, **sizes) if layers else None


def _multiplier(known: dict[str, Any], key: str) -> float:
    if type(known[key]) not in (int, float) or not known[key] > 0:
        raise UserError(f"{key} must be a positive number, not {known[key]!r}.")
    return float(known[key])


def _count(known: dict[str, Any], key: str) -> int:
    if type(known[key]) is not int or known[key] < 1:
        raise UserError(f"{key} must be a positive integer, not {known[key]!r}.")
    return known[key]
