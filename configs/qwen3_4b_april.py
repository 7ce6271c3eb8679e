r"""APRIL at the paper's scale: Qwen3-4B, 32 x 8 rollouts of up to 16,384 tokens. For the slice v6e:8x8.

gfcr check qwen3_4b_april --tpu v6e:8x8
gfcr check qwen3_4b_april --gpu h100:8
gfcr launch tpu-vm qwen3_4b_april --tpu v6e:8x8 --zone ZONE --workdir gs://BUCKET/april \
    --config.data.train=dapo-math-17k.parquet
"""

import gfcr_jax as gfcr


def get_config():
    config = gfcr.default_config()
    config.model = "Qwen/Qwen3-4B"
    config.data.template = gfcr.rewards.math_prompt
    config.reward = "math"
    config.pipeline = "april"
    config.steps = 1000
    config.batch.groups = 32
    config.batch.group_size = 8
    config.sampling.max_prompt_tokens = 1024
    config.sampling.max_new_tokens = 16_384
    config.sampling.temperature = 0.8
    config.sampling.slots = 256
    config.mesh.tensor = 8
    config.checkpoint.every = 20
    config.checkpoint.kv = False  # hundreds of GiB, which a resumed run rebuilds by prefill
    # So that `gfcr check` works before there is any data, and with no network.
    config.check.model = gfcr.models.DecoderConfig(
        model_type="qwen3",
        num_layers=36,
        hidden_size=2560,
        mlp_size=9728,
        num_heads=32,
        num_kv_heads=8,
        head_size=128,
        vocab_size=151_936,
        tie_embeddings=True,
        max_positions=40_960,
        rope_theta=1e6,
    )
    return config
