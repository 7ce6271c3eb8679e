"""Translation between `DecoderConfig` and the `config.json` of transformers 4 and 5."""

import dataclasses
from typing import Any

from gfcr_jax.errors import UserError, require
from gfcr_jax.models._config import FAMILIES, SIZE_KEYS, DecoderConfig
from gfcr_jax.models._rope_json import parse_rope, rope_settings

# What transformers assumes for a key that the file leaves out. Published files do rely on these.
# They are copied here because transformers' config classes import PyTorch, if it is installed.
_LLAMA_DEFAULTS = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_QWEN_DEFAULTS = _LLAMA_DEFAULTS | {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}
# A family reads only the keys listed for it: Mistral has no biases even if the file says `attention_bias`.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA_DEFAULTS | {"attention_bias": False, "mlp_bias": False},
    "mistral": _LLAMA_DEFAULTS
    | {
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128, "attention_bias": False},
    "gemma3_text": {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
        "attention_bias": False,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "layer_types": None,
    },
}

# Keys that change what a model computes when they are set, and what to tell the user.
_REFUSED = {
    "quantization_config": "Quantised weights cannot be trained; use the unquantised model.",
    "quantization": "Quantised weights cannot be trained; use the unquantised model.",
    "attn_logit_softcapping": "Use a model without soft-capping.",
    "final_logit_softcapping": "Use a model without soft-capping.",
    "use_bidirectional_attention": "Use a causal language model.",
    "rope_interleaved": "Use a checkpoint converted to the RoPE layout of transformers.",
}


def has_vision_tower(settings: dict[str, Any]) -> bool:
    return settings.get("model_type") == "gemma3"


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of the language model: the whole file, unless it is a Gemma 3 with a vision tower."""
    if not has_vision_tower(settings):
        return settings
    outer = ("eos_token_id", "tie_word_embeddings", "quantization_config", "quantization")
    return (
        (settings.get("text_config") or {})
        | {key: settings[key] for key in outer if key in settings}
        | {"model_type": "gemma3_text", "architectures": [FAMILIES["gemma3_text"].architecture]}
    )


def parse_config(settings: dict[str, Any]) -> DecoderConfig:
    """The decoder that transformers would build from these settings. Refuses what it cannot reproduce."""
    settings = text_settings(settings)
    _refuse_unsupported(settings)
    model_type = settings["model_type"]
    known = {key: settings.get(key, default) for key, default in _DEFAULTS[model_type].items()}

    if known["num_key_value_heads"] is None:
        known["num_key_value_heads"] = known["num_attention_heads"]
    if known["head_dim"] is None:
        known["head_dim"] = _count(known, "hidden_size") // _count(known, "num_attention_heads")
    sizes: dict[str, Any] = {name: _count(known, key) for name, key in SIZE_KEYS.items()}
    theta, scaling, local_theta = parse_rope(settings, sizes["max_positions"])
    query_scalar = known.get("query_pre_attn_scalar", sizes["head_size"])
    return DecoderConfig(
        **sizes,
        model_type=model_type,
        tie_embeddings=bool(known["tie_word_embeddings"]),
        norm_eps=float(known["rms_norm_eps"]),
        rope_theta=theta,
        rope_scaling=scaling,
        windows=_windows(known),
        local_rope_theta=local_theta,
        query_scalar=None if query_scalar == sizes["head_size"] else _count(known, "query_pre_attn_scalar"),
        attention_bias=bool(known.get("attention_bias")),
        mlp_bias=bool(known.get("mlp_bias")),
    )


def export_settings(config: DecoderConfig, source: dict[str, Any] | None, dtype: str) -> dict[str, Any]:
    """The `config.json` for a model, keeping the keys of the one it came from if that is given."""
    # Options that are spelled out but change nothing must not count as differences below.
    if config.query_scalar == config.head_size:
        config = dataclasses.replace(config, query_scalar=None)
    if config.model_type == "gemma3_text" and config.local_rope_theta is None and not config.rope_scaling:
        config = dataclasses.replace(config, local_rope_theta=config.rope_theta)

    settings = _describe(config) if source is None else text_settings(source)
    settings = settings | {"tie_word_embeddings": config.tie_embeddings, "dtype": dtype, "torch_dtype": dtype}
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
    return settings | rope_settings(config)


def _describe(config: DecoderConfig) -> dict[str, Any]:
    values = {key: getattr(config, name) for name, key in SIZE_KEYS.items()} | {
        "rms_norm_eps": config.norm_eps,
        "attention_bias": config.attention_bias,
        "mlp_bias": config.mlp_bias,
        "query_pre_attn_scalar": config.query_scalar or config.head_size,
        "use_sliding_window": any(config.windows),
        "sliding_window": max(filter(None, config.windows), default=None),
        "layer_types": ["sliding_attention" if size else "full_attention" for size in config.windows],
    }
    if config.model_type == "gemma3_text" and not any(config.windows):
        values["sliding_window"] = config.max_positions  # transformers builds that mask even if it is unused
    return {
        "model_type": config.model_type,
        "architectures": [config.family.architecture],
        _activation_key(config.model_type): config.family.activation,
        **{key: value for key, value in values.items() if key in _DEFAULTS[config.model_type]},
        **rope_settings(config),
        # Left out, these would take the ids of the family's usual tokenizer.
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }


def _refuse_unsupported(settings: dict[str, Any]) -> None:
    model_type = settings.get("model_type")
    if model_type not in FAMILIES:
        raise UserError(
            f"model_type {model_type!r} is not supported. The supported types are {', '.join(FAMILIES)} "
            "and the language model of gemma3."
        )
    family = FAMILIES[model_type]
    for architecture in settings.get("architectures") or []:
        if architecture.lower() != family.architecture.lower():
            raise UserError(f"The architecture {architecture} is not supported. Use a {family.architecture}.")
    for key, advice in _REFUSED.items():
        require(not settings.get(key), f"{key} is not supported. {advice}")
    key = _activation_key(model_type)
    if settings.get(key, family.activation) != family.activation:
        raise UserError(f"{key} {settings[key]!r} is not supported; {model_type} uses {family.activation!r}.")
    if model_type == "mistral" and settings.get("layer_types"):
        # MistralForCausalLM ignores the key, while AutoModel switches to another architecture.
        raise UserError("layer_types in a mistral model (the Ministral architecture) is not supported.")


def _activation_key(model_type: str) -> str:
    return "hidden_activation" if model_type == "gemma3_text" else "hidden_act"


def _windows(known: dict[str, Any]) -> tuple[int | None, ...]:
    if known.get("sliding_window") is None or not known.get("use_sliding_window", True):
        if "sliding_attention" in (known.get("layer_types") or ()):
            raise UserError("layer_types has sliding layers, but sliding_window is unset or switched off.")
        window = None
    else:
        window = _count(known, "sliding_window")

    layers = range(known["num_hidden_layers"])
    if (kinds := known.get("layer_types")) is not None:
        if unknown := set(kinds) - {"sliding_attention", "full_attention"}:
            raise UserError(f"layer_types {sorted(unknown)} are not supported, only full and sliding ones.")
        if len(kinds) != len(layers):
            raise UserError(f"layer_types has {len(kinds)} entries, but num_hidden_layers is {len(layers)}.")
        sliding = [kind == "sliding_attention" for kind in kinds]
    elif "sliding_window_pattern" in known:
        sliding = [(index + 1) % _count(known, "sliding_window_pattern") != 0 for index in layers]
    else:
        sliding = [index >= known.get("max_window_layers", 0) for index in layers]
    return tuple(window if slides else None for slides in sliding)


def _count(known: dict[str, Any], key: str) -> int:
    if type(known[key]) is not int or known[key] < 1:
        raise UserError(f"{key} must be a positive integer, not {known[key]!r}.")
    return known[key]
