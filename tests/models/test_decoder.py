import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from gfcr_jax import models
from gfcr_jax.errors import UserError
from gfcr_jax.models._blocks.parts import embed

CONFIG = models.DecoderConfig(
    vocab_size=32,
    hidden_size=16,
    mlp_size=24,
    num_layers=2,
    num_heads=4,
    num_kv_heads=2,
    head_size=8,
    max_positions=64,
)


def visible(query_positions, key_positions, window):
    distance = query_positions[:, None] - key_positions
    return (distance >= 0) & (distance < (window or np.inf))


def causal_hidden(model, row, **options):
    positions = np.arange(len(row))

    def attend(index, q, k, v):
        return models.attention(q, k, v, visible(positions, positions, model.config.windows[index]))

    return model.hidden(row, positions, attend, **options)


def test_logits_match_transformers(case, tiny, tokens, expected):
    logits = tiny(case)(tokens)
    assert logits.dtype == jnp.float32
    np.testing.assert_allclose(logits, expected[case], atol=1e-4)


def test_cached_decoding_matches_the_full_pass(tiny, tokens, expected):
    model, row, cache = tiny("gemma3"), tokens[0], {}

    def attend(index, q, k, v):
        if index in cache:
            k, v = (np.concatenate(pair) for pair in zip(cache[index], (k, v), strict=True))
        cache[index] = k, v
        seen = np.arange(len(k))
        return models.attention(q, k, v, visible(seen[-len(q) :], seen, model.config.windows[index]))

    parts = [model.hidden(row[span], span, attend) for span in (np.arange(23), np.array([23]))]
    np.testing.assert_allclose(np.concatenate(parts) @ model.head().T, expected["gemma3"][0], atol=1e-4)


def test_remat_keeps_the_gradient_and_saves_fewer_activations(tiny, tokens):
    def gradient(remat):
        @jax.jit
        def run(model):
            value, pullback = jax.vjp(lambda m: causal_hidden(m, tokens[0], remat=remat).sum(), model)
            return pullback(jnp.ones_like(value)), sum(x.size for x in jax.tree.leaves(pullback))

        return run(tiny("llama_tied"))

    (plain, plain_size), (remat, remat_size) = gradient(False), gradient(True)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), plain, remat)
    assert remat_size < plain_size / 2


def test_bfloat16_weights_give_bfloat16_activations(tiny, tokens, expected):
    graph, params = nnx.split(models.add_lora(tiny("gemma3"), rank=2, alpha=4))
    model = nnx.merge(graph, jax.tree.map(lambda x: x.astype(jnp.bfloat16), params))
    dtypes = set()

    def attend(index, q, k, v):
        dtypes.update(x.dtype for x in (q, k, v))
        return q

    dtypes.add(jax.eval_shape(lambda: model.hidden(tokens[0], np.arange(24), attend)).dtype)
    assert dtypes == {jnp.dtype("bfloat16")}
    logits = model(tokens)
    assert logits.dtype == jnp.float32
    assert np.abs(logits - expected["gemma3"]).mean() < 0.05


def test_a_random_model_starts_near_uniform_and_learns(tokens, train):
    def loss(model):
        logp = jax.nn.log_softmax(model(tokens.tolist()))
        return -np.take_along_axis(np.asarray(logp)[:, :-1], tokens[:, 1:, None], axis=-1).mean()

    model = models.Decoder(CONFIG, rngs=nnx.Rngs(0))
    assert {type(leaf) for _, leaf in nnx.to_flat_state(nnx.state(model))} == {nnx.Param}
    assert loss(model) < np.log(CONFIG.vocab_size) + 1
    assert loss(train(model, steps=100, learning_rate=0.3)) < 0.3
    assert not np.allclose(models.Decoder(CONFIG, rngs=nnx.Rngs(1)).head(), model.head())


def test_layers_are_lowered_once_however_many_there_are(tokens):
    def products(num_layers):
        config = dataclasses.replace(CONFIG, num_layers=num_layers)
        model = nnx.eval_shape(lambda: models.Decoder(config))
        return jax.jit(lambda model: model(tokens)).lower(model).as_text().count("dot_general")

    assert products(4) == products(2)


@pytest.mark.parametrize("bad", [[1, 2], [[1.0]], [[1], [1, 2]], [[32]], [[-1]], [[]], "text"])
def test_bad_tokens_are_refused(bad, tiny):
    with pytest.raises(UserError, match=r"tokens|vocabulary"):
        tiny("llama2")(bad)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_kv_heads": 3}, "multiple"),
        ({"head_size": 7}, "even"),
        ({"num_layers": 0}, "num_layers"),
        ({"windows": (4,)}, "each of 2 layers"),
        ({"windows": (0, None)}, "positive"),
        ({"model_type": "gpt2"}, "gpt2"),
    ],
)
def test_impossible_configs_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        dataclasses.replace(CONFIG, **changes)


def test_attention_shares_key_heads_and_survives_a_fully_masked_row():
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=shape).astype(np.float32) for shape in [(3, 4, 8), (5, 2, 8), (5, 2, 8)])
    mask = np.array([[1, 0, 1, 1, 0], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]], bool)
    out = np.asarray(models.attention(q, k, v, mask))
    for query, head in np.ndindex(2, 4):
        weights = np.exp(k[:, head // 2] @ q[query, head]) * mask[query]
        np.testing.assert_allclose(out[query, head], weights @ v[:, head // 2] / weights.sum(), atol=1e-5)
    assert not out[2].any()
    gradients = jax.jit(jax.grad(lambda qkv: models.attention(*qkv, mask).sum()))((q, k, v))
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.slow
def test_importing_starts_no_backend_and_loading_needs_no_torch(fixtures):
    script = (
        "import sys, jax; from gfcr_jax import models\n"
        "jax.config.update('jax_num_cpu_devices', 2)\n"  # raises once a backend has started
        "models.load(sys.argv[1]); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, fixtures / "llama2"], check=True)


def test_a_common_tokens_bfloat16_gradient_counts_every_use():
    table, tokens = jnp.zeros((3, 2), jnp.bfloat16), jnp.repeat(jnp.array([0, 2]), np.array([4096, 3]))
    gradient = jax.grad(lambda table: embed(table, tokens).astype(jnp.float32).sum())(table)
    assert gradient.tolist() == [[4096, 4096], [0, 0], [3, 3]]  # a running sum in bfloat16 stops at 256
