"""A mixture of experts on one node: Qwen3-30B-A3B under APRIL, with LoRA and routing replay.

gfcr check qwen3_30b_a3b_lora --gpu h100:8
gfcr train qwen3_30b_a3b_lora --workdir runs/moe --config.data.train=dapo-math-17k.parquet
"""

import gfcr_jax as gfcr


def get_config():
    config = gfcr.default_config()
    config.model = "Qwen/Qwen3-30B-A3B"
    config.data.template = gfcr.rewards.math_prompt
    config.reward = "math"
    config.pipeline = "april"
    config.steps = 1000
    config.batch.groups = 32
    config.batch.group_size = 8
    config.sampling.max_prompt_tokens = 1024
    config.sampling.max_new_tokens = 8192
    config.lora.rank = 32  # a full fine-tune's weights, gradients and moments alone would take 455 GiB
    config.optimizer.learning_rate = 1e-5
    config.checkpoint.every = 20
    config.checkpoint.kv = False  # a resumed run rebuilds it by prefill
    # So that `gfcr check` works before there is any data, and with no network.
    config.check.model = gfcr.models.DecoderConfig(
        model_type="qwen3_moe",
        num_layers=48,
        hidden_size=2048,
        mlp_size=768,
        num_experts=128,
        active_experts=8,
        num_heads=32,
        num_kv_heads=4,
        head_size=128,
        vocab_size=151_936,
        max_positions=40_960,
        rope_theta=1e6,
    )
    return config
