"""Microbatches hold every token once, each after its own prompt, and leave few places empty."""

import jax
import numpy as np
import pytest

from gfcr_jax.step._forward import _packing
from tests.support import make_spec, running_pool, table


def planned(prompt_lengths, lengths, sizes, usual, shards=1, members=True):
    """The plan, and a function from a microbatch's number to its rows and `Packing`."""
    groups, group_size = lengths.shape
    pool = running_pool(make_spec(groups=groups, size=group_size, tokens=int(lengths.max())), range(groups))
    pool, prompts = pool.replace(length=lengths), table([[1] * count for count in prompt_lengths])
    plan = jax.jit(lambda pool: _packing.plan(pool, prompts, (lengths > 0) & members, sizes, usual, shards))(
        pool
    )
    build = jax.jit(_packing.build, static_argnums=4)
    return jax.device_get(plan), lambda which, size: jax.device_get(
        build(pool, prompts, plan, which, size)[1:]
    )


@pytest.mark.parametrize(("sizes", "usual", "shards"), [([32], 32, 1), ([8, 16, 48], 16, 3)])
def test_each_marked_token_comes_once_after_a_copy_of_its_prompt(sizes, usual, shards):
    rng = np.random.default_rng(shards)
    prompts, lengths, members = rng.integers(1, 12, 7), rng.integers(0, 21, (7, 5)), rng.random((7, 5)) < 0.8
    plan, build = planned(prompts, lengths, sizes, usual, shards, members)
    assert (np.diff(plan.sizes) <= 0).all()
    found = []
    for which, size in enumerate(plan.sizes[plan.sizes > 0].repeat(shards)):
        rows, each = build(which, int(size))
        for part in set(each.row[each.index >= 0]):
            (places,) = np.nonzero(each.row == part)
            assert (np.diff(places) == 1).all()
            (row,) = set(rows[places])
            shared, own = np.split(places, [prompts[row] - 1])
            assert each.positions[shared].tolist() == list(range(prompts[row] - 1))
            assert (each.index[shared] < 0).all()
            assert (each.positions[own] == prompts[row] - 1 + each.index[own]).all()
            found += [(row, each.member[at], each.index[at]) for at in own]
    assert sorted(found) == [
        (*at, index) for at in np.ndindex(7, 5) for index in range(lengths[at] * members[at])
    ]
    microbatches = [build(which, sizes[-1])[1] for which in range(lengths.size)]
    is_empty = [(each.index < 0).all() and not each.positions.any() for each in microbatches]
    assert is_empty == [which >= plan.count for which in range(lengths.size)]
    assert plan.tokens == len(found) + (prompts - 1) @ (lengths * members).any(axis=1)


@pytest.mark.parametrize(
    ("groups", "sizes", "usual", "shards"),
    [(32, [4240], 4240, 1), (32, [4096, 16_384], 16_384, 1), (128, [1280, 5120], 5120, 8)],
)
def test_long_tailed_rollouts_fill_nine_tenths_of_the_places(groups, sizes, usual, shards):
    lengths = np.random.default_rng(0).lognormal(np.log(500), 0.9, (groups, 8)).clip(1, 4096).astype(np.int32)
    plan, _ = planned([140] * groups, lengths, sizes, usual, shards)
    assert (lengths.sum() + groups * 139) / (plan.sizes.sum() * shards) > 0.9


@pytest.mark.parametrize(("longest", "expected"), [(20, [512, 128]), (1500, [2048]), (3600, [4096, 128])])
def test_only_a_rollout_that_needs_a_large_microbatch_gets_one(longest, expected):
    lengths = np.full((7, 4), 20, np.int32)
    lengths[3, 2] = longest
    plan, _ = planned([2] * 7, lengths, [128, 512, 2048, 4096], 512)
    assert plan.sizes[plan.sizes > 0].tolist() == expected
