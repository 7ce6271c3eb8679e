import jax.numpy as jnp
import pytest

import gfcr_jax as gfcr
from gfcr_jax.core import Origin
from gfcr_jax.testing import RIGHT, ScriptedRun


@gfcr.filter.jax_reward
def last_token(completion_ids, completion_lengths):
    return completion_ids[jnp.arange(len(completion_ids)), completion_lengths - 1] == RIGHT


def scaffolded(right, row, **options):
    parts = gfcr.generate.sync(), gfcr.filter.reward(last_token), gfcr.filter.group_advantage()
    return ScriptedRun(
        gfcr.replay.scaffold(**options),
        *parts,
        outcomes=right,
        lengths=lambda _, step: 12,
        own_reward=True,
        rows=[row],
        prompts=1,
        groups=1,
        max_new_tokens=16,
    )


def prefix(batch):
    return batch.tokens[0, 0, batch.origin[0, 0] == Origin.FORCED].tolist()


@pytest.mark.slow
def test_the_prefix_grows_until_the_group_has_a_gradient_and_shrinks_as_it_is_learned():
    def right(pool, step):
        helped = (pool.origin == Origin.FORCED).sum(axis=-1) >= 6
        return (pool.id == 0) | (helped & (jnp.arange(4) == 0)) | (step > 5)

    run = scaffolded(right, {"answer": "42"})
    batches = [run.step()[0] for _ in range(8)]
    assert [len(prefix(batch)) for batch in batches] == [0, 0, 3, 6, 6, 6, 3, 0]
    assert [bool(batch.advantage.any()) for batch in batches[1:5]] == [False, False, True, True]
    assert not batches[3].written[0, :, :6].any()
    assert not batches[3].judged.any()  # selectors must not take the prompt for solved


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "expected"), [({}, [11, 12, 13, 14, 15, 16]), ({"end": "15"}, [11, 12, 13])]
)
def test_a_reference_solution_is_cut_before_its_answer(options, expected):
    row = {"answer": "42", "solution": "11 12 13 14 15 16 17 142 42 18 19"}
    run = scaffolded(lambda *_: False, row, column="solution", **options)
    assert prefix([run.step()[0] for _ in range(5)][-1]) == expected
