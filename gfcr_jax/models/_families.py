"""Each family of models, as a description of how it differs from Llama."""

import dataclasses
from typing import Any, Literal


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """What all models of one family share. The defaults are Llama's."""

    architecture: str  # the class that loads it in transformers
    # The keys of config.json that it reads, with what transformers assumes for one that is left out.
    # Published files rely on these. They are copied because transformers' config classes import PyTorch.
    keys: dict[str, Any]
    activation: str = "silu"
    qkv_bias: bool = False
    fused: bool = False  # q, k and v come from one linear layer, and gate and up from another
    qk_norm: Literal["head", "whole"] | None = None  # over what queries and keys are normalised before RoPE
    input_norms: bool = True  # the inputs of attention and the MLP are normalised
    output_norms: bool = False  # and their outputs
    norm_offset: float = 0.0  # a norm multiplies by `norm_offset + scale`
    scaled_embedding: bool = False  # embeddings are multiplied by sqrt(hidden_size)
    attention_gate: bool = False  # q_proj also gives a sigmoid gate on each head's output
    rope_theta: float = 10_000.0  # this and the next three are for a config.json that has none
    local_rope_theta: float | None = None  # set if layers with a window have RoPE settings of their own
    rotary_share: float | None = None  # set if RoPE may cover only part of a head
    mrope_section: tuple[int, ...] = ()  # set if an image's tokens have three positions
    mrope_interleaved: bool = False  # those take the frequencies in turn, and not in three runs
    # How transformers stores the experts; see `_stored_names`.
    experts_stored: Literal["apart", "transposed", "granite"] | None = None


_LLAMA = {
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
_BIASES = {"attention_bias": False, "mlp_bias": False}
_QWEN = _LLAMA | {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
}
_QWEN_WINDOWS = {
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}
_QWEN_MOE = _QWEN | {"hidden_size": 2048, "num_hidden_layers": 24, "attention_bias": False}
_QWEN3_5 = _QWEN | {
    "vocab_size": 248_320,
    "intermediate_size": 12_288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "attention_bias": False,
    "layer_types": None,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_QWEN3_5_BLOCKS: dict[str, Any] = {
    "qk_norm": "head",
    "norm_offset": 1.0,
    "attention_gate": True,
    "rotary_share": 0.25,
    "mrope_section": (11, 11, 10),
    "mrope_interleaved": True,
}
_QWEN3_VL_BLOCKS: dict[str, Any] = {
    "qk_norm": "head",
    "rope_theta": 500_000.0,
    "mrope_section": (24, 20, 20),
    "mrope_interleaved": True,
}
MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
_GRANITE = _LLAMA | {"attention_bias": False} | dict.fromkeys(MULTIPLIERS, 1.0)

# Keyed by `model_type` in config.json, or in its `text_config`. A family reads only its own keys: Mistral has
# no biases even if the file says `attention_bias`.
FAMILIES = {
    "llama": Family(architecture="LlamaForCausalLM", keys=_LLAMA | _BIASES),
    "mistral": Family(
        architecture="MistralForCausalLM",
        keys=_LLAMA
        | {"intermediate_size": 14_336, "num_key_value_heads": 8}
        | {"max_position_embeddings": 131_072, "sliding_window": 4096},
    ),
    "qwen2": Family(architecture="Qwen2ForCausalLM", keys=_QWEN | _QWEN_WINDOWS, qkv_bias=True),
    "qwen3": Family(
        architecture="Qwen3ForCausalLM",
        keys=_QWEN | _QWEN_WINDOWS | {"head_dim": 128, "attention_bias": False},
        qk_norm="head",
    ),
    "qwen3_moe": Family(
        architecture="Qwen3MoeForCausalLM",
        keys=_QWEN_MOE
        | {"num_key_value_heads": 4, "use_sliding_window": False, "sliding_window": 4096}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
        | {"norm_topk_prob": False},
        qk_norm="head",
        experts_stored="apart",
    ),
    "qwen3_5_text": Family(architecture="Qwen3_5ForCausalLM", keys=_QWEN3_5, **_QWEN3_5_BLOCKS),
    "qwen3_5_moe_text": Family(
        architecture="Qwen3_5MoeForCausalLM",
        keys=_QWEN3_5
        | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
        | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
        | {"shared_expert_intermediate_size": 512},
        experts_stored="apart",
        **_QWEN3_5_BLOCKS,
    ),
    "qwen2_5_vl_text": Family(
        architecture="Qwen2_5_VLForConditionalGeneration",
        keys=_QWEN
        | _QWEN_WINDOWS
        | {"vocab_size": 152_064, "hidden_size": 8192, "intermediate_size": 29_568, "rms_norm_eps": 1e-5}
        | {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
        | {"max_window_layers": 80},
        qkv_bias=True,
        rope_theta=1_000_000.0,
        mrope_section=(16, 24, 24),
    ),
    "qwen3_vl_text": Family(
        architecture="Qwen3VLForConditionalGeneration",
        keys=_QWEN | {"head_dim": 128, "attention_bias": False, "max_position_embeddings": 128_000},
        **_QWEN3_VL_BLOCKS,
    ),
    "qwen3_vl_moe_text": Family(
        architecture="Qwen3VLMoeForConditionalGeneration",
        keys=_QWEN_MOE
        | {"num_attention_heads": 16, "num_key_value_heads": 16, "max_position_embeddings": 128_000}
        | {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408},
        experts_stored="transposed",
        **_QWEN3_VL_BLOCKS,
    ),
    "gemma3_text": Family(
        architecture="Gemma3ForCausalLM",
        keys={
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
        activation="gelu_pytorch_tanh",
        qk_norm="head",
        output_norms=True,
        norm_offset=1.0,
        scaled_embedding=True,
        rope_theta=1_000_000.0,
        local_rope_theta=10_000.0,
    ),
    "granite": Family(architecture="GraniteForCausalLM", keys=_GRANITE | _BIASES),
    "granitemoe": Family(
        architecture="GraniteMoeForCausalLM",
        keys=_GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 2},
        experts_stored="granite",
    ),
    "smollm3": Family(
        architecture="SmolLM3ForCausalLM",
        keys=_LLAMA
        | _BIASES
        | {"vocab_size": 128_256, "hidden_size": 2048, "num_hidden_layers": 36, "tie_word_embeddings": True}
        | {"num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32_768}
        | {"use_sliding_window": False, "sliding_window": None, "layer_types": None}
        | {"no_rope_layers": None, "no_rope_layer_interval": 4},
        rope_theta=2_000_000.0,
    ),
    "olmo3": Family(
        architecture="Olmo3ForCausalLM",
        keys=_LLAMA
        | {"vocab_size": 50_304, "rms_norm_eps": 1e-5, "attention_bias": False}
        | {"sliding_window": 4096, "layer_types": None},
        qk_norm="whole",
        input_norms=False,
        output_norms=True,
        rope_theta=500_000.0,
        local_rope_theta=500_000.0,
    ),
    "phi3": Family(
        architecture="Phi3ForCausalLM",
        keys=_LLAMA
        | {"vocab_size": 32_064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5}
        | {"max_position_embeddings": 4096, "sliding_window": None},
        fused=True,
        rotary_share=1.0,
    ),
}


@dataclasses.dataclass(frozen=True)
class Wrapper:
    """A checkpoint with a vision tower beside its language model."""

    architecture: str
    text_type: str  # a key of FAMILIES
    module: str = "model.language_model"  # the language model's, once transformers has loaded it
    stored_as: str = "model.language_model"  # and in its published files


# Keyed by `model_type` in config.json.
WRAPPERS = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", "gemma3_text"),
    "idefics3": Wrapper("Idefics3ForConditionalGeneration", "llama", "model.text_model", "model.text_model"),
    "smolvlm": Wrapper("SmolVLMForConditionalGeneration", "llama", "model.text_model", "model.text_model"),
    "qwen2_5_vl": Wrapper("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl_text", stored_as="model"),
    "qwen3_vl": Wrapper("Qwen3VLForConditionalGeneration", "qwen3_vl_text"),
    "qwen3_vl_moe": Wrapper("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text"),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
}
