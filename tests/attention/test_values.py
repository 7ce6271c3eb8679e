"""Every implementation gives the values and gradients of attention over each rollout alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from gfcr_jax.attention import packed_attention
from gfcr_jax.attention._blockwise import _in_blocks
from gfcr_jax.attention._cudnn import cudnn_attention
from gfcr_jax.attention._packing import pad_to_blocks
from gfcr_jax.attention._splash import splash_attention
from tests.attention.layouts import layouts, pack, per_rollout, random_inputs, with_gradients

ON_CPU = {
    "dense": functools.partial(packed_attention, implementation="dense"),
    "blockwise": functools.partial(packed_attention, implementation="blockwise"),
    "splash": functools.partial(splash_attention, interpret=True),
    "triton": functools.partial(packed_attention, implementation="triton"),
    "cudnn": functools.partial(cudnn_attention, backend="xla"),
}


def assert_agree(layout, actual, expected, tolerance):
    for name, got, wanted in zip(("output", "d_q", "d_k", "d_v"), actual, expected, strict=True):
        got = np.asarray(got, np.float64)
        assert np.isfinite(got).all(), name
        rows = layout.used if name == "output" else slice(None)
        scale = max(1, np.abs(wanted).max())
        np.testing.assert_allclose(got[rows], wanted[rows], atol=tolerance * scale, rtol=0, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_CPU)
@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "window", "dtype", "tolerance"),
    [
        (400, 4, 2, None, jnp.float32, 1e-5),
        (384, 2, 2, 37, jnp.float32, 1e-5),
        (272, 3, 1, None, jnp.bfloat16, 2e-2),
    ],
)
def test_agrees_with_numpy(name, tokens, heads, kv_heads, window, dtype, tolerance):
    run = with_gradients(functools.partial(ON_CPU[name], window=window))
    for layout in layouts(tokens):
        inputs = [array.astype(dtype) for array in random_inputs(layout, heads, kv_heads, 16)]
        actual = run(*inputs, layout.packing)
        assert all(array.dtype == dtype for array in actual)
        assert_agree(layout, actual, per_rollout(layout, *inputs, window), tolerance)


@pytest.mark.slow
def test_an_accelerators_blocks_agree_with_numpy_and_a_block_of_padding_is_skipped():
    layout = pack(1536, [(300, [250, 30]), (0, [9, 100])])
    inputs = random_inputs(layout, 2, 1, 8)
    actual = with_gradients(functools.partial(_in_blocks, window=None, block=512))(*inputs, layout.packing)
    assert_agree(layout, actual, per_rollout(layout, *inputs, None), 1e-5)
    assert not actual[0][1024:].any()


def test_tritons_smaller_blocks_for_wide_heads_agree_with_numpy():
    layout = pack(112, [(30, [45, 3]), (0, [9, 20])])
    inputs = random_inputs(layout, 2, 1, 128)
    actual = with_gradients(functools.partial(ON_CPU["triton"], window=None))(*inputs, layout.packing)
    assert_agree(layout, actual, per_rollout(layout, *inputs, None), 1e-5)


@pytest.mark.full
@pytest.mark.parametrize("name", ["blockwise", "splash", "triton"])
def test_large_blocks_agree_with_dense_inside_a_sharded_rematerialised_loop(name):
    layout = pack(2064, [(600, [700, 30, 500]), (0, [9, 100])])
    inputs = random_inputs(layout, 2, 1, 16)

    @functools.partial(
        jax.shard_map,
        mesh=Mesh(jax.devices()[:1], "heads"),
        in_specs=PartitionSpec(),
        out_specs=PartitionSpec(),
        check_vma=False,
    )
    def as_the_learner_does(*arguments):
        run = with_gradients(jax.checkpoint(functools.partial(ON_CPU[name], window=None)))
        q, k, v, _, _ = arguments
        return jax.lax.fori_loop(0, 1, lambda _, results: run(*arguments), (q, q, k, v))

    dense = with_gradients(functools.partial(ON_CPU["dense"], window=None))(*inputs, layout.packing)
    actual = jax.jit(as_the_learner_does)(*inputs, layout.packing)
    assert_agree(layout, actual, jax.device_get(dense), 1e-5)


def test_whole_blocks_get_no_empty_padding_which_crashes_a_sharded_step_in_jax_0_11():
    layout = pack(32, [(3, [7, 4])])
    program = jax.make_jaxpr(functools.partial(pad_to_blocks, block=16))(
        *random_inputs(layout, 2, 1, 16)[:3], layout.packing
    )
    assert not program.eqns
