"""Reads a `TowerConfig` from the `config.json` of transformers 4 and 5."""

from typing import Any

from gfcr_jax.errors import is_positive_number, require
from gfcr_jax.vision._config import TowerConfig
from gfcr_jax.vision._encoder import ACTIVATIONS

# What transformers assumes for a key that `vision_config` leaves out. A model reads only its own keys.
_SMOLVLM_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_channels": 3,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_QWEN_DEFAULTS = {
    "num_heads": 16,
    "in_channels": 3,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "out_hidden_size": 3584,
}
_QWEN2_5_DEFAULTS = _QWEN_DEFAULTS | {
    "depth": 32,
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "hidden_act": "silu",
    "patch_size": 14,
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
}
_QWEN3_5_DEFAULTS = _QWEN_DEFAULTS | {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "hidden_act": "gelu_pytorch_tanh",
    "patch_size": 16,
    "num_position_embeddings": 2304,
}
_QWEN3_DEFAULTS = _QWEN3_5_DEFAULTS | {"deepstack_visual_indexes": [8, 16, 24]}

# For each model type: its tower's family, the defaults, and the default image_token_id.
_MODEL_TYPES: dict[str, tuple[str, dict[str, Any], int]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), ("idefics3", _SMOLVLM_DEFAULTS, 128_257)),
    "qwen2_5_vl": ("qwen2_5_vl", _QWEN2_5_DEFAULTS, 151_655),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), ("qwen3_vl", _QWEN3_DEFAULTS, 151_655)),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), ("qwen3_vl", _QWEN3_5_DEFAULTS, 248_056)),
}
_QWEN_ALIASES = {"num_attention_heads": "num_heads", "num_hidden_layers": "depth"}


def parse_tower(settings: dict[str, Any]) -> TowerConfig | None:
    """The tower that transformers would build from a whole `config.json`, or None for other model types."""
    if settings.get("model_type") not in _MODEL_TYPES:
        return None
    kind, defaults, default_token = _MODEL_TYPES[settings["model_type"]]
    vision = settings.get("vision_config") or {}
    require(isinstance(vision, dict), f"vision_config must be a JSON object, not {vision!r}.")
    known = {key: vision.get(key, default) for key, default in defaults.items()}
    token = settings.get("image_token_id", default_token)
    require(type(token) is int and token >= 0, f"image_token_id must be a token's id, not {token!r}.")
    require(
        known["hidden_act"] in tuple(ACTIVATIONS),
        f"vision_config.hidden_act {known['hidden_act']!r} is not supported, only {', '.join(ACTIVATIONS)}.",
    )

    config = TowerConfig(
        kind=kind,
        image_token_id=token,
        hidden_size=_count(known, "hidden_size"),
        mlp_size=_count(known, "intermediate_size"),
        activation=known["hidden_act"],
        patch_size=_count(known, "patch_size"),
        **(_smolvlm_fields(known, settings) if kind == "idefics3" else _qwen_fields(known, vision)),
    )
    # RoPE turns pairs of a head's features, half of them by the row and half by the column.
    multiple = config.num_heads * (4 if config.rope_theta else 1)
    require(
        config.hidden_size % multiple == 0,
        f"With {config.num_heads} heads, vision_config.hidden_size must be a multiple of {multiple}, "
        f"not {config.hidden_size}.",
    )
    require(
        not config.rope_theta or vision.get("head_dim") in (None, config.head_size),
        f"vision_config.head_dim is supported only if it is hidden_size / num_heads, {config.head_size}.",
    )
    text_size = (settings.get("text_config") or settings).get("hidden_size", config.output_size)
    require(
        kind == "idefics3" or text_size == config.output_size,
        f"vision_config.out_hidden_size is {config.output_size}, but the language model's hidden_size is "
        f"{text_size}. They must be equal.",
    )
    return config


def _smolvlm_fields(known: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    text = {"hidden_size": 4096} | (settings.get("text_config") or {})
    patches_a_side = _count(known, "image_size") // known["patch_size"]
    require(patches_a_side, "vision_config.image_size must be at least its patch_size.")
    eps = known["layer_norm_eps"]
    require(is_positive_number(eps), f"vision_config.layer_norm_eps must be above zero, not {eps!r}.")
    return {
        "output_size": _count(text, "hidden_size", "text_config."),
        "num_layers": _count(known, "num_hidden_layers"),
        "num_heads": _count(known, "num_attention_heads"),
        "norm_eps": float(eps),
        "channels": _count(known, "num_channels"),
        "merge_size": _count({"scale_factor": 2} | settings, "scale_factor", ""),
        "num_positions": patches_a_side**2,
    }


def _qwen_fields(known: dict[str, Any], vision: dict[str, Any]) -> dict[str, Any]:
    known = known | {key: vision[alias] for alias, key in _QWEN_ALIASES.items() if alias in vision}
    fields: dict[str, Any] = {
        "output_size": _count(known, "out_hidden_size"),
        "num_layers": _count(known, "depth"),
        "num_heads": _count(known, "num_heads"),
        "channels": _count(known, "in_channels"),
        "frames": _count(known, "temporal_patch_size"),
        "merge_size": _count(known, "spatial_merge_size"),
        "rope_theta": _rope_theta(vision),
    }
    if "window_size" in known:
        window = _count(known, "window_size") // (known["patch_size"] * fields["merge_size"])
        require(window, "vision_config.window_size must be at least patch_size x spatial_merge_size.")
        return fields | {"window_size": window, "full_layers": _indexes(known, "fullatt_block_indexes")}

    layers = _indexes(known, "deepstack_visual_indexes")
    require(
        layers == sorted(set(layers) & set(range(known["depth"]))),
        f"vision_config.deepstack_visual_indexes must rise and stay below the depth of {known['depth']}, "
        f"but is {layers}.",
    )
    return fields | {"num_positions": _count(known, "num_position_embeddings"), "depth_layers": layers}


def _rope_theta(vision: dict[str, Any]) -> float:
    key = "rope_scaling" if vision.get("rope_scaling") else "rope_parameters"
    rope = vision.get(key) or {}
    scheme = rope.get("rope_type", rope.get("type", "axial"))
    require(
        scheme in ("axial", "default"),
        f"vision_config.{key} has the type {scheme!r}, which is not supported. A tower uses 'axial'.",
    )
    theta = rope.get("rope_theta", vision.get("rope_theta", 10_000))
    require(is_positive_number(theta), f"The rope_theta of vision_config must be above zero, not {theta!r}.")
    return float(theta)


def _indexes(known: dict[str, Any], key: str) -> list[int]:
    indexes = known.get(key) or []
    require(
        isinstance(indexes, list | tuple) and all(type(index) is int for index in indexes),
        f"vision_config.{key} must be a list of layers, not {indexes!r}.",
    )
    return list(indexes)


def _count(known: dict[str, Any], key: str, section: str = "vision_config.") -> int:
    value = known[key]
    require(type(value) is int and value > 0, f"{section}{key} must be a positive integer, not {value!r}.")
    return value
