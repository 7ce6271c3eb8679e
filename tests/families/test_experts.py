"""A mixture of experts against a loop over tokens, in each of the forms that it is computed in."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from gfcr_jax import models
from gfcr_jax.errors import UserError
from gfcr_jax.models import Spread
from gfcr_jax.models._blocks import experts, grouped
from tests.support import tiny_model

MODEL = {"model_type": "qwen3_moe", "num_experts": 6, "active_experts": 2}
X = np.random.default_rng(0).normal(size=(150, 16)).astype(np.float32)


def by_hand(block, x, chosen):
    logits = x @ np.asarray(block.router.kernel[...])
    gate, up, down = (np.asarray(linear.kernel[...]) for linear in block.projections.values())
    outputs = np.zeros_like(x)
    for token, own in enumerate(chosen):
        for expert in own:
            weight = np.exp(logits[token, expert]) / np.exp(logits[token, own]).sum()
            before = x[token] @ gate[expert]
            outputs[token] += (
                weight * (before / (1 + np.exp(-before)) * (x[token] @ up[expert])) @ down[expert]
            )
    return outputs


@jax.jit
def run(block, x, given=None):
    return block(x, given, Spread())


def test_no_token_is_dropped_when_all_go_to_the_same_experts_and_neighbours_do_not_matter():
    block = tiny_model(**MODEL).layers[0].experts
    free, chosen = run(block, X, np.full((150, 2), -1))
    np.testing.assert_array_equal(chosen, np.argsort(-X @ block.router.kernel[...], axis=1)[:, :2])
    np.testing.assert_allclose(free, by_hand(block, X, np.asarray(chosen)), atol=1e-5)

    given = np.where(np.arange(150)[:, None] < 3, -1, [4, 1])
    crowded, used = run(block, X, given)
    np.testing.assert_array_equal(used, np.where(given < 0, chosen, given))
    np.testing.assert_allclose(crowded, by_hand(block, X, np.asarray(used)), atol=1e-5)
    np.testing.assert_array_equal(crowded[:3], free[:3])


def test_the_router_learns_from_choices_that_are_given():
    block, given = tiny_model(**MODEL).layers[0].experts, np.tile([4, 1], (5, 1))
    gradient = jax.jit(jax.grad(lambda block: run(block, X[:5], given)[0].sum()))(block).router.kernel[...]
    assert np.flatnonzero(np.abs(gradient).sum(axis=0)).tolist() == [1, 4]


@pytest.mark.parametrize(
    "matmul",
    [
        lambda rows, kernels, tiles: grouped.tiled_matmul(1, rows, kernels, tiles),
        lambda rows, kernels, tiles: grouped.tiled_matmul(32, rows, kernels, tiles),
        lambda rows, kernels, tiles: jax.lax.ragged_dot(rows, kernels, tiles.group_sizes),
    ],
    ids=["cpu", "gpu", "tpu"],
)
def test_each_platforms_product_has_the_values_and_gradients_of_the_dense_one(matmul, monkeypatch):
    monkeypatch.setattr(experts, "grouped_matmul", matmul)
    rng = np.random.default_rng(1)
    chosen = jnp.array([rng.choice(40, 3, replace=False, p=np.arange(40) / 780) for _ in X])
    shapes = [[(40, *shape), (40, shape[0], 2), (40, 2, shape[1])] for shape in ((16, 8), (16, 8), (8, 16))]
    weights = [[rng.normal(0, 0.3, shape) for shape in each] for each in shapes]

    def results(mix):
        def loss(x, gates, weights):
            return jnp.sin(mix(x, chosen, gates, weights)).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(X, X[:, :3], weights)

    close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-3)
    jax.tree.map(close, results(experts.by_tiles), results(experts.by_all))


@pytest.mark.parametrize("tokens", [1, 64, 16_384])
def test_the_rows_follow_the_active_experts(tokens):
    tiles = jax.eval_shape(lambda chosen: grouped.Tiles.of(chosen, 128), jnp.zeros((tokens, 8), int))
    assert tiles.choice.size <= {1: 64, 64: 1536, 16_384: 1.25 * 8 * 16_384}[tokens]


def test_lora_adapts_experts_only_when_asked_and_merges_them(tmp_path):
    base, tokens = tiny_model(**MODEL), [[1, 2, 3, 4]]
    assert models.add_lora(base, rank=2, alpha=4).layers[0].experts.up_proj.adapter is None
    graph, adapters, rest = nnx.split(
        models.add_lora(base, rank=2, alpha=4, targets=["experts"]), nnx.LoRAParam, ...
    )
    assert sum(each.size for each in jax.tree.leaves(adapters)) == 2 * 6 * 3 * 2 * (16 + 32)
    model = nnx.merge(graph, jax.tree.map(lambda weight: weight + 0.1, adapters), rest)
    models.save(model, tmp_path / "merged")
    np.testing.assert_allclose(models.load(tmp_path / "merged")(tokens), model(tokens), atol=1e-4)
    assert np.abs(model(tokens) - base(tokens)).max() > 0.01
    with pytest.raises(UserError, match="PEFT has no form"):
        models.save(model, tmp_path / "adapter", adapter_only=True)
