r"""GRESO at the paper's scale: Qwen2.5-Math-7B, 256 x 8 rollouts in a 4,096-token context. For v6e:4x8.

gfcr check qwen25_math_7b_greso --tpu v6e:4x8
gfcr check qwen25_math_7b_greso --gpu h100:8
gfcr launch tpu-vm qwen25_math_7b_greso --tpu v6e:4x8 --zone ZONE --workdir gs://BUCKET/greso \
    --config.data.train=math.parquet
"""

import gfcr_jax as gfcr


def pipeline(config):
    rollouts = gfcr.chain(
        gfcr.control.greso(),
        gfcr.generate.sync(oversample=1.5),  # 384 groups in a step's first round
        gfcr.filter.reward(config.reward),
        gfcr.control.drop_flat(),
        gfcr.filter.group_advantage(),
    )
    return gfcr.Recipe(rollouts, gfcr.objectives.dapo(), minibatches=4)


def get_config():
    config = gfcr.default_config()
    config.model = "Qwen/Qwen2.5-Math-7B"
    config.data.template = gfcr.rewards.math_prompt
    config.reward = "math"
    config.pipeline = pipeline
    config.steps = 1000
    config.batch.groups = 256
    config.batch.group_size = 8
    config.sampling.max_prompt_tokens = 1024
    config.sampling.max_new_tokens = 3072
    config.sampling.slots = 1024
    config.mesh.tensor = 4
    config.checkpoint.every = 20
    # So that `gfcr check` works before there is any data, and with no network.
    config.check.model = gfcr.models.DecoderConfig(
        model_type="qwen2",
        num_layers=28,
        hidden_size=3584,
        mlp_size=18_944,
        num_heads=28,
        num_kv_heads=4,
        head_size=128,
        vocab_size=152_064,
        tie_embeddings=False,
        max_positions=4096,
        rope_theta=1e4,
    )
    return config
