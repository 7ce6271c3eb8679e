"""Rebuilds `fixtures/`: tiny random checkpoints written by transformers, with the logits it gives for them.

Run `python tests/models/make_fixtures.py`. It needs torch and transformers 5.
"""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers

FIXTURES = Path(__file__).parent / "fixtures"

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
}
# Thetas and original contexts are small, so that with four frequencies and short sequences the scaled
# schemes still keep one, blend one and slow one, and every choice shows in the logits.
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 2.0, "original_max_position_embeddings": 256}
GEMMA = {
    "num_hidden_layers": 3,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "query_pre_attn_scalar": 12,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 3000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.6,
    "residual_multiplier": 0.4,
    "logits_scaling": 0.7,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 5,
    "rope_parameters": {"rope_theta": 100.0, "partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1]},
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.5, 3.0],
    "long_factor": [2.0, 5.0, 9.0],
}
NO_IDS = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
CASES = {
    "llama2": ("llama", {"num_key_value_heads": 4, "head_dim": 4, "rms_norm_eps": 1e-2}),
    "llama3": (
        "llama",
        {"rope_parameters": LLAMA3 | {"rope_theta": 100.0, "original_max_position_embeddings": 48}},
    ),
    "llama_biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    ),
    "llama_tied": ("llama", {"tie_word_embeddings": True, "rope_parameters": {"rope_theta": 500_000.0}}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen2_yarn": ("qwen2", {"tie_word_embeddings": True, "rope_parameters": YARN}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "qwen3_yarn_options": (
        "qwen3",
        {
            "attention_bias": True,
            "rope_parameters": YARN
            | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False, "mscale": 3.0, "mscale_all_dim": 0.5},
        },
    ),
    "gemma3": ("gemma3_text", GEMMA),
    "gemma3_vision": ("gemma3", GEMMA),
    "granite": ("granite", GRANITE | {"mlp_bias": True, "attention_bias": True}),
    "granitemoe": (
        "granitemoe",
        GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3, "tie_word_embeddings": True},
    ),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"use_sliding_window": True, "sliding_window": 7}),
    "qwen3_moe_normalised": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "attention_bias": True}),
    "qwen3_5": (
        "qwen3_5_text",
        DELTA | {"attention_bias": True, "num_hidden_layers": 4, "full_attention_interval": 2},
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        DELTA
        | EXPERTS
        | {"shared_expert_intermediate_size": 10, "linear_conv_kernel_dim": 3, "num_hidden_layers": 3}
        | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    ),
    "smollm3": (
        "smollm3",
        NO_IDS | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 6},
    ),
    "olmo3": (
        "olmo3",
        NO_IDS
        | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
        | {
            "rope_parameters": {
                "full_attention": YARN,
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            }
        },
    ),
    "phi3": (
        "phi3",
        NO_IDS
        | {"hidden_size": 32, "sliding_window": 9, "max_position_embeddings": 1280}
        | {"original_max_position_embeddings": 320, "rope_parameters": LONGROPE},
    ),
}
STORED_AS = {"llama2": torch.float16, "llama_tied": torch.float32}  # the rest are bfloat16
SHARDED = {"llama3"}


def build(model_type, options):
    settings = copy.deepcopy(SIZES | options)
    if model_type == "gemma3":
        vision = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
        vision |= {"image_size": 4, "patch_size": 2, "vision_use_head": False}
        settings = {"text_config": settings, "vision_config": vision, "mm_tokens_per_image": 4}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return randomised(transformers.AutoModelForCausalLM.from_config(config), model_type)


def randomised(model, model_type):
    """The usual initial values (norms of one, no bias, tiny matrices) would hide most mistakes."""
    with torch.no_grad():
        for name, param in model.named_parameters():
            adds_one = model_type.startswith(("gemma", "qwen3_5")) and not (
                "linear_attn" in name or "visual" in name
            )
            mean = -2.0 if "A_log" in name else float(("norm" in name or "ln_q.w" in name) and not adds_one)
            param.normal_(mean=mean, std=0.3)
    return model


def main():
    shutil.rmtree(FIXTURES, ignore_errors=True)
    expected = {"tokens": np.random.default_rng(0).integers(SIZES["vocab_size"], size=(2, 24))}
    for name, (model_type, options) in CASES.items():
        torch.manual_seed(0)
        folder = FIXTURES / name
        model = build(model_type, options).to(STORED_AS.get(name, torch.bfloat16))
        model.save_pretrained(folder, max_shard_size="6KB" if name in SHARDED else "1GB")
        (folder / "generation_config.json").unlink()
        reloaded = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        with torch.no_grad():
            expected[name] = reloaded(torch.tensor(expected["tokens"])).logits.numpy()
    np.savez(FIXTURES / "expected.npz", **expected)

    defaults = {}
    for model_type in {model_type for model_type, _ in CASES.values()} - {"gemma3"}:
        defaults[model_type] = transformers.AutoConfig.for_model(model_type).to_diff_dict()
    (FIXTURES / "default_configs.json").write_text(json.dumps(defaults, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
