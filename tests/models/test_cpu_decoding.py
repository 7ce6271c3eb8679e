"""`for_cpu_decoding` changes how a model computes, and not what."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gfcr_jax import models

TOKENS = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]])


def random_model(*, hidden_size=256, lora=None, dtype=jnp.float32, **options):
    """Every parameter is random, biases and adapters included."""
    sizes = {"vocab_size": 11, "mlp_size": 48, "num_layers": 1, "num_heads": 4, "num_kv_heads": 2}
    config = models.DecoderConfig(hidden_size=hidden_size, head_size=8, max_positions=8, **sizes, **options)

    def make():
        model = models.Decoder(config)
        return models.add_lora(model, rank=2, alpha=3.0, targets=lora) if lora else model

    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(0, 0.2, x.shape), dtype), jax.eval_shape(make))


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"model_type": "qwen2", "lora": ["k_proj", "up_proj", "down_proj"]}, 1e-5),
        ({"attention_bias": True, "mlp_bias": True}, 1e-5),
        ({"model_type": "gemma3_text", "tie_embeddings": True}, 1e-4),
        ({"dtype": jnp.bfloat16, "lora": ["q_proj"]}, 5e-2),
    ],
)
def test_the_logits_stay_the_same(options, tolerance):
    model = random_model(**options)
    expected, logits = jax.jit(lambda model: (model(TOKENS), models.for_cpu_decoding(model)(TOKENS)))(model)
    assert logits.dtype == jnp.float32
    np.testing.assert_allclose(logits, expected, atol=tolerance)


def test_a_small_or_prepared_model_is_left_alone():
    small, prepared = random_model(hidden_size=16), jax.jit(models.for_cpu_decoding)(random_model())
    assert models.for_cpu_decoding(small) is small
    assert models.for_cpu_decoding(prepared) is prepared


def test_the_compiled_products_have_the_weights_on_the_left():
    @jax.jit
    def decode(model, tokens, passes):
        fast = models.for_cpu_decoding(model)
        return jax.lax.fori_loop(0, passes, lambda _, tokens: fast(tokens).argmax(axis=-1), tokens)

    text = decode.lower(random_model(), TOKENS, 3).compile().as_text()
    outputs = re.findall(rf"f32\[(\d+),{TOKENS.size}\]\S* dot\(", text)
    assert sorted(map(int, outputs)) == [11, 32 + 16 + 16, 48 + 48, 256, 256]
