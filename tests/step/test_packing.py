"""Microbatches hold every token once, each after its own prompt, and leave few places empty."""

import jax
import numpy as np
import pytest

from gfcr_jax.step import _packing
from tests.support import make_spec, running_pool, table


def packed(prompt_lengths, lengths, members, size):
    """Each microbatch's `Packing`."""
    groups, group_size = lengths.shape
    pool = running_pool(make_spec(groups=groups, size=group_size, tokens=int(lengths.max())), range(groups))
    prompts = table([[1] * count for count in prompt_lengths])

    @jax.jit
    def build_all(pool):
        plan = _packing.plan(pool, prompts, members, size)
        build = jax.vmap(lambda which: _packing.build(pool, prompts, plan, which, size)[1])
        return plan.count, build(np.arange(lengths.size))

    count, layouts = jax.device_get(build_all(pool.replace(length=lengths)))
    assert (layouts.row[count:] == groups).all()
    return [jax.tree.map(lambda column, index=index: column[index], layouts) for index in range(count)]


@pytest.mark.parametrize("seed", range(2))
def test_each_marked_token_comes_once_after_one_copy_of_its_prompt(seed):
    rng = np.random.default_rng(seed)
    prompts, lengths, members = rng.integers(1, 12, 7), rng.integers(0, 21, (7, 5)), rng.random((7, 5)) < 0.8
    found = []
    for each in packed(prompts, lengths, members, 32):
        for row in set(each.row[each.row < 7]):
            (places,) = np.nonzero(each.row == row)
            assert (np.diff(places) == 1).all()
            shared, own = np.split(places, [prompts[row] - 1])
            assert each.positions[shared].tolist() == list(range(prompts[row] - 1))
            assert (each.index[shared] < 0).all()
            assert (each.positions[own] == prompts[row] - 1 + each.index[own]).all()
            found += [(row, each.member[at], each.index[at]) for at in own]
    assert sorted(found) == [
        (*at, index) for at in np.ndindex(7, 5) for index in range(lengths[at] * members[at])
    ]


def test_long_tailed_rollouts_fill_nine_tenths_of_the_places():
    lengths = np.clip(np.random.default_rng(0).lognormal(np.log(500), 0.9, (32, 8)), 1, 4096).astype(np.int32)
    microbatches = packed([140] * 32, lengths, lengths > 0, 4240)
    assert (lengths.sum() + 32 * 139) / (len(microbatches) * 4240) > 0.9
