import dataclasses
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import control, filter, generate
from gfcr_jax.core import Origin, Status, fork
from gfcr_jax.testing import ScriptedRun
from tests.support import (
    Sampling,
    applied,
    coin,
    dense_logprobs,
    finished_pool,
    make_spec,
    scripted,
    small_config,
    with_tokens,
)

GAP = "sampling/sampling_logp_difference/max"


def spec_with(members, **sizes):
    return dataclasses.replace(make_spec(**sizes), needs=gfcr.Needs(members=members))


def fork_one(pool, parent, at):
    """One more fork in every group."""
    column = jnp.ones((len(pool.serial), 1), jnp.int32)
    return fork(pool, column > 0, parent * column, at * column)[0]


@pytest.mark.slow
def test_a_fork_shares_a_prefix_and_names_the_member_that_sampled_it():
    pool = with_tokens(finished_pool(spec_with(5, groups=1, size=2)), [[[4, 5, 6, 7], [8, 9]]])
    pool = pool.replace(origin=pool.origin.at[0, 0, 0].set(Origin.FORCED))
    pool = fork_one(fork_one(fork_one(pool, 0, 3), 2, 2), 1, 9)
    assert pool.tokens[0, 2:, :4].tolist() == [[4, 5, 6, 0], [4, 5, 0, 0], [8, 9, 0, 0]]
    assert pool.parent.tolist() == [[-1, -1, 0, 0, 1]]
    assert pool.forked_at.tolist() == [[0, 0, 3, 2, 2]]
    assert pool.origin[0, 2, :3].tolist() == [Origin.FORCED, Origin.SHARED, Origin.SHARED]
    assert not pool.written[0, 2:].any()
    assert (pool.status[0, 2:] == Status.RUNNING).all() and pool.running.all()
    assert len(set(pool.id[0].tolist())) == 5
    np.testing.assert_array_equal(fork_one(pool, 0, 1).tokens, pool.tokens)  # no place is left


def tree_run(*parts, length, **sizes):
    parts = *parts, generate.sync(), filter.reward(scripted), filter.tree_advantage()
    return ScriptedRun(
        *parts, outcomes=coin(lambda prompt: 0.5), lengths=length, group_size=2, max_new_tokens=12, **sizes
    )


@pytest.mark.slow
@pytest.mark.parametrize(("length", "leaves", "tokens"), [(8, 18, 6 + 18 + 36), (5, 6, 6 + 12), (3, 2, 6)])
def test_fork_every_makes_a_full_tree_and_decodes_each_prefix_once(length, leaves, tokens):
    batch, metrics = tree_run(generate.fork_every(3, branches=3), length=lambda pool, step: length).step()
    assert batch.fresh.sum(axis=1).tolist() == [leaves] * 2
    assert (batch.length[batch.fresh] == length).all()
    assert metrics["tokens/generated"] == batch.written.sum() == 2 * tokens
    assert metrics["tree_advantage/leaves"] == leaves


def test_fork_surprising_takes_each_trees_least_likely_tokens_before_the_answer():
    transform = generate.fork_surprising(2, branches=1, rounds=2, end="9")
    spec = make_spec(transform, groups=1, size=2)
    pool = with_tokens(
        finished_pool(spec, columns=transform.columns(spec)), [[[1, 2, 3, 4, 9, 5], [1, 2, 3]]]
    )
    surprisal = np.zeros(pool.tokens.shape, np.float32)
    surprisal[0, 0, :6], surprisal[0, 1, :3] = [0.1, 0.7, 0.2, 0.9, 0.3, 5.0], [0.02, 0.01, 0.03]

    def again(pool):
        running = pool.with_group_status(pool.finished, gfcr.core.GroupStatus.RUNNING)
        return applied(transform, jax.tree.map(jnp.asarray, running), spec)[1]

    def forks(pool):
        return sorted(zip(pool.parent[pool.parent >= 0], pool.forked_at[pool.parent >= 0], strict=True))

    def ended(pool):
        return pool.replace(status=np.where(pool.status == Status.RUNNING, Status.STOPPED, pool.status))

    first = again(pool.replace(behaviour_logprobs=-surprisal))
    assert forks(first) == [(0, 1), (0, 3), (1, 0), (1, 2)]
    assert first.fresh.sum() == 6
    assert again(first).fresh.sum() == 6  # its forks are still decoding
    second = again(ended(first))
    assert set(forks(second)) - set(forks(first)) == {(0, 2), (0, 4), (1, 1)}
    assert again(ended(second)).fresh.sum() == second.fresh.sum()  # the rounds are spent


@pytest.mark.slow
def test_a_pruned_branch_stops_decoding_and_is_no_leaf():
    prune = control.prune_branches(3, promise=lambda pool: -1.0 * jnp.argsort(jnp.argsort(pool.id)), every=1)
    batch, metrics = tree_run(generate.fork_every(3, depth=2), prune, length=lambda pool, step: 10).step()
    assert metrics["prune_branches/rollouts"] == 2
    assert batch.length.tolist() == [[10, 10, 10, 4]] * 2
    assert batch.valid.tolist() == [[True, True, True, False]] * 2
    assert not batch.advantage[:, 3].any()
    assert (metrics["tree_advantage/leaves"], metrics["rewards/unscored"]) == (3, 0)


@pytest.mark.slow
def test_sampler_and_learner_agree_across_forks_whose_kv_is_copied():
    prompts = [[3, 4, 5], [1, 0, 0, 2, 9, 8, 0, 6, 5]]
    rig = Sampling(prompts, size=2, slots=12, eos=(99,), needs=gfcr.Needs(members=5, reuse_kv=True))
    pool = rig.decode(fork_one(rig.decode(), 0, 7))
    pool = rig.decode(fork_one(fork_one(pool, 2, 13), 1, 1))
    usage = pool.decode_state.usage
    assert (usage.prefills, usage.copied_tokens, usage.prefilled_tokens) == (2, 2 * (7 + 13 + 1), 0)
    assert (pool.length == 16).all()
    expected = dense_logprobs(rig.model, prompts, pool)
    np.testing.assert_allclose(pool.behaviour_logprobs, expected, atol=1e-5)
    learned = rig.forward(rig.model, pool, rig.table, pool.written)[0]
    np.testing.assert_allclose(learned[pool.written], expected[pool.written], atol=1e-5)


@pytest.mark.full
def test_both_schedulers_grow_the_same_trees(tmp_path):
    def run(scheduler):
        keys = {"tree__interval": 3, "batch__group_size": 2, "sampling__scheduler": scheduler}
        return gfcr.train(small_config(pipeline="treerpo", **keys), tmp_path / scheduler)

    ours, drivers = run("in_step"), run("driver")
    for key in ("tokens/generated", "fork_every/forks", "reward"):
        assert [row[key] for row in ours] == [row[key] for row in drivers]
    assert max(row[GAP] for row in ours + drivers if GAP in row) < 1e-4


@pytest.mark.full
@pytest.mark.optimised
def test_the_example_in_the_docs_learns(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "methods.md").read_text()
    (example,) = re.findall(r"## Trees\n.*?```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(example, namespace := {})
    first, *steps, last = namespace["history"]
    assert last["eval/accuracy"] > first["eval/accuracy"] + 0.3
    assert max(row.get(GAP, 0) for row in steps) < 1e-4
    for key in (
        "tokens/stale_fraction",
        "prune_branches/rollouts",
        "prompts/skipped",
        "decode/copied_tokens",
    ):
        assert any(row.get(key) for row in steps), key
