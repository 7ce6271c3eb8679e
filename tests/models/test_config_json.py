import json

import numpy as np
import pytest

from gfcr_jax import models
from gfcr_jax.errors import UserError
from gfcr_jax.models._families import FAMILIES


def test_theta_in_either_layout_gives_the_same_logits(edited, tokens, expected):
    nested = edited("llama_tied", rope_parameters={"rope_type": "default", "rope_theta": 500_000})
    flat = edited("llama_tied", drop=["rope_parameters"], rope_theta=500_000, rope_scaling=None)
    for folder in (nested, flat):
        np.testing.assert_allclose(models.load(folder)(tokens), expected["llama_tied"], atol=1e-4)
    neither = edited("llama_tied", drop=["rope_parameters"])
    assert np.abs(models.load(neither)(tokens) - expected["llama_tied"]).max() > 0.01


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": {"rope_type": "proportional", "factor": 2.0}},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
        {"rope_scaling": {"type": "novel"}},
    ],
)
def test_an_unknown_rope_type_is_refused(changes, edited):
    with pytest.raises(UserError, match=r"RoPE type '(proportional|dynamic|novel)'"):
        models.load(edited("llama2", **changes))


def test_layouts_that_disagree_are_refused(edited):
    with pytest.raises(UserError, match="rope_theta is 10000 but rope_parameters says 500000"):
        models.read_config(edited("llama_tied", rope_theta=10_000))


@pytest.mark.parametrize(
    ("name", "old_keys"),
    [
        (
            "qwen2_yarn",
            {
                "rope_theta": 100,
                "rope_scaling": {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256},
                "sliding_window": 4,  # Qwen2.5 gives a window and leaves it switched off
                "max_window_layers": 0,
            },
        ),
        ("qwen2", {}),
        (
            "gemma3",
            {
                "rope_theta": 3000,
                "rope_local_base_freq": 50,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "sliding_window_pattern": 2,
            },
        ),
    ],
)
def test_older_spellings_give_the_same_config(name, old_keys, edited, fixtures):
    old = edited(name, drop=["rope_parameters", "layer_types"], **old_keys)
    assert models.read_config(old) == models.read_config(fixtures / name)


def test_scaling_added_to_a_new_config_keeps_its_theta(edited):
    config = models.read_config(edited("llama_tied", rope_scaling={"rope_type": "yarn", "factor": 4.0}))
    assert (config.rope_theta, config.rope_scaling.rope_type) == (500_000, "yarn")


@pytest.mark.parametrize("model_type", [name for name in FAMILIES if "_vl" not in name])
def test_omitted_keys_take_the_defaults_of_transformers(model_type, fixtures, tmp_path):
    spelled_out = json.loads((fixtures / "default_configs.json").read_text())[model_type]
    configs = []
    for settings in (spelled_out, {"model_type": model_type}):
        (tmp_path / "config.json").write_text(json.dumps(settings))
        configs.append(models.read_config(tmp_path))
    assert len(set(configs)) == 1


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama2", {"model_type": "deepseek_v3"}, "deepseek_v3"),
        ("llama2", {"rope_scaling": {"rope_type": "longrope"}}, "needs factor, short_factor, long_factor"),
        ("phi3", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "'linear' is not supported for phi3"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}, "must have 4"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "7 of 6 experts"),
        ("granite", {"logits_scaling": None}, "logits_scaling must be a positive number"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 4}, "must have full attention"),
        ("qwen3_5", {"linear_num_value_heads": 3}, "linear_num_value_heads"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers has 1"),
        ("qwen2", {"architectures": ["Qwen2ForSequenceClassification"]}, "Qwen2ForSequenceClassification"),
        ("llama2", {"hidden_act": "relu"}, "hidden_act 'relu'"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation 'gelu'"),
        ("llama2", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("gemma3_vision", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "by layer type"),
        ("llama2", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama2", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "needs low_freq_factor"),
        ("llama2", {"rope_scaling": "yarn"}, "wrong type"),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "Ministral"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen3", {"layer_types": ["full_attention"]}, "1 entries"),
        ("qwen2", {"use_sliding_window": False}, "switched off"),
        ("llama2", {"hidden_size": "16"}, "hidden_size must be a positive integer"),
    ],
)
def test_unsupported_settings_are_refused_by_name(name, changes, message, edited):
    with pytest.raises(UserError, match=f"config.json.*{message}"):
        models.read_config(edited(name, **changes))
