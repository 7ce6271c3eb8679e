"""The KV in a checkpoint: live tokens only, in a form that fits any pages."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gfcr_jax.attention._paged_ragged import RaggedKernel
from gfcr_jax.checkpoint import KvCopy
from tests.checkpoint.paged import contents, paused, restored, saved, sharing, tiny_core
from tests.checkpoint.support import stored_bytes

CORE = tiny_core()


@pytest.fixture(scope="module")
def state():
    return paused(CORE)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, state):
    return saved(tmp_path_factory.mktemp("run"), CORE, state)


def test_the_same_sizes_get_back_every_token_and_all_sharing(checkpoint, state):
    found, let_go = restored(checkpoint, CORE)
    assert let_go == []
    for kv in found, KvCopy(CORE, state).put_back(paused(CORE, history=1)):
        np.testing.assert_equal(contents(CORE, kv), contents(CORE, state))
        np.testing.assert_equal(sharing(CORE, kv), sharing(CORE, state))


def test_what_is_stored_follows_the_live_tokens_alone(checkpoint, tmp_path):
    other = tiny_core(slots=48, attention="bucketed")
    assert other.sizes.pages > 3 * CORE.sizes.pages
    saved(tmp_path, other, paused(other, history=1))
    stored = stored_bytes(tmp_path)
    assert stored == stored_bytes(checkpoint.path.parents[1])
    assert not [path for path in stored if "usage" in path]
    # The three groups have 9, 8 and 3 tokens in common. They fill 5, 8 and 7 pages.
    assert checkpoint.manifest.layout["kv_1"]["keys"] == ["float32", [20, 4, 2, 4]]
    tokens = (14 + 1) + (23 + 8) + (3 + 12 + 10)
    assert np.count_nonzero(np.frombuffer(stored["kv_1.keys"], np.float32)) == tokens * 2 * 4


@pytest.mark.parametrize(
    "change",
    [{"page_size": 2}, {"page_size": 3}, {"page_size": 8}, {"page_limit": 20}, {"attention": "bucketed"}],
    ids=str,
)
def test_other_pages_get_every_token(checkpoint, state, change):
    core = tiny_core(**change)
    found, let_go = restored(checkpoint, core)
    np.testing.assert_equal((contents(core, found), let_go), (contents(CORE, state), []))
    assert found.table[0, 0] == found.table[1, 0] == found.table[2, 0]


def test_half_floats_move_to_the_interleaved_pages_of_a_tpu(tmp_path):
    core, tpu = tiny_core(dtype=jnp.bfloat16), tiny_core(dtype=jnp.bfloat16)
    vars(tpu)["kernel"] = RaggedKernel(**vars(core.kernel))  # only its attention needs larger heads
    state = paused(core)
    found, let_go = restored(saved(tmp_path, core, state), tpu)
    np.testing.assert_equal((contents(tpu, found), let_go), (contents(core, state), []))


def test_a_smaller_pool_keeps_the_oldest_running_rollouts(checkpoint, state):
    core = tiny_core(page_limit=10)
    found, let_go = restored(checkpoint, core, ended=[3])
    kept = np.flatnonzero(found.computed)
    assert kept.tolist() == [0, 1, 2, 4, 9]
    assert let_go == ["the KV of 2 paused rollout(s), for which there is no room (a prefill rebuilds it)"]
    np.testing.assert_equal(contents(core, found)["kv"][kept], contents(CORE, state)["kv"][kept])


def test_a_state_with_no_tokens_is_saved_and_restored(tmp_path):
    empty = jax.jit(CORE.empty)()
    found, let_go = restored(saved(tmp_path, CORE, empty), CORE)
    np.testing.assert_equal((jax.device_get(jax.tree.leaves(found)), let_go), (jax.tree.leaves(empty), []))


@pytest.mark.slow
def test_kv_moves_between_meshes_and_is_saved_with_no_collective(tmp_path):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-m", "tests.checkpoint.paged", str(tmp_path)]
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
