import dataclasses
import math

import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import filter
from gfcr_jax.core import Origin
from tests.support import applied, finished_pool, make_spec


def advantages(trees, *args, weight=1, **options):
    """Each tree lists its members as (parent, forked_at, length, reward). A reward of None was pruned."""
    spec = make_spec(groups=len(trees), size=len(trees[0]))
    parent, at, length, reward = ([[member[i] for member in tree] for tree in trees] for i in range(4))
    pool = finished_pool(dataclasses.replace(spec, needs=gfcr.Needs()), reward, lengths=length)
    at = jnp.array(at)
    pool = pool.replace(
        parent=jnp.array(parent),
        forked_at=at,
        weight=pool.weight * jnp.array(weight),
        origin=jnp.where(jnp.arange(8) < at[..., None], Origin.SHARED, pool.origin),
    )
    return applied(filter.tree_advantage(*args, **options), pool, spec)[1]


#         /- 0: right
#      A <
#     /   \- 2: wrong       Two tokens a segment.
# root
#     \   /- 1: wrong
#      B <
#         \- 3: wrong
WORKED = [(-1, 0, 4, 1), (-1, 0, 4, 0), (0, 2, 4, 0), (1, 2, 4, 0)]


def test_treerpo_on_a_worked_tree():
    # A is 1/2 and B is 0, about a mean of 1/4. Under A, 1 and 0 lie about 1/2. B's children are equal.
    a, leaf = (1 / 4) / (1 / 4 * 3 / 4), (1 / 2) / (1 / 4)
    expected = [[a, a, leaf, leaf], [-a, -a, 0, 0], [0, 0, -leaf, -leaf], [0, 0, 0, 0]]
    np.testing.assert_allclose(advantages([WORKED]).advantage[0, :, :4], expected, atol=1e-6)
    by_std = advantages([WORKED], scale="std").advantage[0, 0, :4]
    np.testing.assert_allclose(by_std, [math.sqrt(0.5)] * 4, atol=1e-6)
    assert not advantages([WORKED], min_spread=0.5).advantage[0, :, :2].any()


def test_treerl_on_a_worked_tree():
    # Less the others' mean, the right leaf is 1 and each wrong one -1/3. So A is 1/3, B -1/3 and the root 0.
    a = math.sqrt(2) * 2 / 3
    expected = [[a, a, 5 / 3, 5 / 3], [-a, -a, -1 / 3, -1 / 3], [0, 0, -1, -1], [0, 0, -1 / 3, -1 / 3]]
    np.testing.assert_allclose(advantages([WORKED], "treerl").advantage[0, :, :4], expected, atol=1e-6)


def test_a_pruned_member_still_trains_the_segment_that_leads_to_its_fork():
    pool = advantages([[(-1, 0, 3, None), (-1, 0, 4, 0), (0, 2, 4, 1), (1, 2, 3, None)]])
    assert pool.advantage[0, :, :4].tolist() == [[2, 2, 0, 0], [-2, -2, 0, 0], [0] * 4, [0] * 4]
    assert pool.weight.tolist() == [[1, 1, 1, 0]]


def test_a_member_out_of_the_loss_still_trains_the_segment_that_leads_to_a_fork_in_it():
    pool = advantages([WORKED], weight=[0, 0, 0.5, 0])  # as `mask_truncated` leaves them
    assert pool.weight.tolist() == [[0.5, 0, 0.5, 0]]
    np.testing.assert_allclose(pool.advantage[0, ::2, :4], [[4 / 3, 4 / 3, 0, 0], [0, 0, -2, -2]], atol=1e-6)


def random_tree(rng, members=9):
    tree = [(-1, 0, int(rng.integers(2, 9))) for _ in range(rng.integers(1, 4))]
    while len(tree) < members:
        parent = int(rng.integers(len(tree)))
        _, start, length = tree[parent]
        if length - start > 1:
            at = int(rng.integers(start + 1, length))
            tree.append((parent, at, int(rng.integers(at + 1, 9))))
    return [(*member, rng.choice([0, 0, 1, 1, 0.25, None])) for member in tree]


def by_recursion(tree, estimator):
    """Builds the nodes, and walks down from the root."""
    found = np.zeros((len(tree), 8))
    rewards = {member: each[3] for member, each in enumerate(tree) if each[3] is not None}
    if estimator == "treerl":
        total, others = sum(rewards.values()), max(len(rewards) - 1, 1)
        rewards = {member: reward - (total - reward) / others for member, reward in rewards.items()}

    def segment(member, start):
        """Returns its end, its value, and the rewards of the leaves below it."""
        end = min([at for parent, at, *_ in tree if parent == member and at > start], default=None)
        if end is None:
            return tree[member][2], rewards.get(member), [rewards[member]] if member in rewards else []
        forks = [each for each, (parent, at, *_) in enumerate(tree) if (parent, at) == (member, end)]
        return end, *node([member, *forks], end)

    def node(members, start):
        children = {member: each for member in members if (each := segment(member, start))[2]}
        leaves = [reward for _, _, below in children.values() for reward in below]
        if not leaves:
            return None, []
        values = [value for _, value, _ in children.values()]
        mean = np.mean(leaves if estimator == "treerl" else values)
        for member, (end, value, below) in children.items():
            if estimator == "treerl":
                found[member, start:end] = math.sqrt(len(below)) * (2 * value - mean)
            elif np.ptp(values) > 0.1 + 1e-6:
                found[member, start:end] = (value - mean) / (mean * (1 - mean))
        return mean, leaves

    node([member for member, each in enumerate(tree) if each[0] < 0], 0)
    return found


@pytest.mark.parametrize("estimator", ["treerpo", "treerl"])
def test_random_trees_match_a_plain_recursion(estimator):
    rng = np.random.default_rng(0)
    trees = [random_tree(rng) for _ in range(60)]
    expected = np.stack([by_recursion(tree, estimator) for tree in trees])
    assert (expected != 0).mean() > 0.1
    np.testing.assert_allclose(advantages(trees, estimator).advantage, expected, atol=1e-4)
