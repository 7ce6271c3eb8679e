"""A limit that no rollout reaches changes no result."""

import pytest

import gfcr_jax as gfcr
from gfcr_jax.step._live_tokens import over_live_tokens
from gfcr_jax.testing import ScriptedRun
from tests.support import finished_pool, make_spec


@pytest.mark.parametrize(
    ("limit", "longest", "width"), [(1024, 128, 128), (1024, 129, 1024), (1030, 3, 128), (1000, 3, 1000)]
)
def test_the_token_axis_is_cut_only_under_a_long_limit_and_never_within_a_rollout(limit, longest, width):
    pool = finished_pool(make_spec(groups=1, size=2, tokens=limit), lengths=[[1, longest]])

    def describe(pool, mask):
        return pool.tokens.shape[-1], (pool.written & mask).sum()

    assert over_live_tokens(describe, pool, pool.token_mask) == (width, 1 + longest)


@pytest.mark.slow
@pytest.mark.parametrize("generator", [gfcr.generate.sync(oversample=2), gfcr.generate.april()])
def test_the_rounds_report_the_same_under_a_long_limit(generator):
    outcomes, lengths = [[1, 0], [1, 1], [0, 1]] * 3, [[2, 2], [3, 5], [9, 4], [7, 130]] * 2 + [[1, 6]]
    short, long = (
        ScriptedRun(
            generator,
            gfcr.control.drop_flat(),
            outcomes=outcomes,
            lengths=lengths,
            groups=1,
            max_new_tokens=limit,
        )
        for limit in (200, 1024)
    )
    steps = [(short.step()[1], long.step()[1]) for _ in range(5)]
    for expected, found in steps:
        assert {name: found[name] for name in expected} == expected
    assert any(found["tokens/dropped"] for _, found in steps)
    assert any(found["completions/length_up_to/256"] for _, found in steps)
