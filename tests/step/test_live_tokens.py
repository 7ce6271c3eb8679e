"""A limit that no rollout reaches changes no result, and a long prompt is trained once for its group."""

import dataclasses

import jax
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax.step import Settings, Setup, Target
from gfcr_jax.step._live_tokens import over_live_tokens
from gfcr_jax.testing import ScriptedRun
from tests.support import NO_TRUNCATION, finished_pool, make_spec, table, tiny_model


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


def forward_for(spec, **settings):
    config = dataclasses.replace(tiny_model().config, max_positions=2**16)
    setup = Setup(Settings(**settings), config, Target("cpu", jax.devices()[:1]))
    return setup._forward(spec, NO_TRUNCATION)


@pytest.mark.parametrize(
    ("prompt", "limit", "given", "expected"),
    [
        (100, 256, None, 512),
        (512, 256, None, 768),
        (48, 4096, None, 4144),
        (2000, 256, None, 3024),  # the whole group
        (2000, 4096, None, 7104),  # half the prompt more
        (2000, 256, 2300, 2300),
    ],
)
def test_only_a_long_prompt_widens_the_default_microbatch(prompt, limit, given, expected):
    spec = make_spec(groups=8, size=4, tokens=limit, prompt_tokens=prompt)
    assert forward_for(spec, microbatch_tokens=given).microbatch_tokens == expected


def test_a_long_prompt_is_packed_once_wherever_its_group_stands():
    spec, prompts = make_spec(groups=3, size=4, tokens=256, prompt_tokens=2000), [[1] * 16, [2] * 2000, [3]]
    pool = finished_pool(spec, lengths=[[100], [256], [100]])
    plan = forward_for(spec).plan(pool, table(prompts), pool.token_mask)
    microbatch = np.asarray(plan.microbatch)[np.argsort(plan.rollout)].reshape(3, 4)
    assert microbatch[:, 0].tolist() == microbatch[:, -1].tolist() == [1, 0, 1]
