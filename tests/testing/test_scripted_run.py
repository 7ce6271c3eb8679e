import dataclasses

import jax.numpy as jnp
import pytest

import gfcr_jax as gfcr
from gfcr_jax.core import GroupStatus, Status
from gfcr_jax.testing import ScriptedRun, by_prompt


def test_a_recipe_runs_with_the_script_in_place_of_its_reward():
    chain = gfcr.recipes.rloo(gfcr.default_config()).chain
    run = ScriptedRun(chain, outcomes=[[1, 0, 0.5], [None, 1, 0]], lengths=[[2, 20, 4]])
    batch, metrics = run.step()
    assert by_prompt(batch, batch.advantage) == {0: [0.75, -0.75, 0], 1: [0, 1, -1]}
    assert by_prompt(batch, batch.length) == {0: [2, 8, 4], 1: [2, 8, 4]}
    assert by_prompt(batch, batch.status == Status.TRUNCATED)[0] == [False, True, False]
    assert (metrics["rewards/unscored"], metrics["accuracy"]) == (1, pytest.approx(2 / 5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda pool: pool.replace(advantage=pool.advantage + 1), "Padding or an invalid rollout"),
        (lambda pool: pool.add_advantage(jnp.float32(jnp.nan)), "advantage holds NaN"),
        (lambda pool: pool.replace(length=pool.length // 2), "24 tokens were generated, but 8"),
        (lambda pool: pool.with_group_status(pool.finished, GroupStatus.EMPTY), "prompts were drawn"),
    ],
)
def test_a_transform_that_breaks_an_invariant_is_caught(edit, complaint):
    broken = gfcr.Transform(
        name="mine", phase="advantage", apply=lambda state, pool, _: (state, edit(pool), {})
    )
    with pytest.raises(AssertionError, match=complaint):
        ScriptedRun(broken, outcomes=1).step()


@pytest.mark.parametrize("outcomes", [[1, 0], [[1, 0], [1]], "right", []])
def test_a_script_of_no_known_form_is_refused(outcomes):
    with pytest.raises(gfcr.UserError, match="row for each prompt"):
        ScriptedRun(outcomes=outcomes)


def test_a_chain_has_at_most_one_drafter_and_one_verifier():
    for part, field in ((gfcr.replay.speculate(), "draft"), (gfcr.filter.reward("math"), "verifier")):
        with pytest.raises(gfcr.UserError, match=f"'other' each have a {field}"):
            gfcr.chain(part, dataclasses.replace(part, name="other"))


@pytest.mark.slow
def test_an_environment_reads_each_turn_and_its_observation_follows():
    actions = []

    class TwoTurns:
        def reset(self, row):
            self.turns = 0

        def step(self, action):
            actions.append(action)
            self.turns += 1
            return gfcr.environments.Reply("again", done=self.turns == 2)

        def close(self):
            pass

    run = ScriptedRun(gfcr.generate.interact(TwoTurns), outcomes=[[1, 0]], lengths=2)
    batch, metrics = run.step()
    run.host.close()
    assert sorted(actions) == ["1", "1 1", "2", "2 2"]
    assert by_prompt(batch, batch.length) == {0: [4, 4]}
    assert (batch.tokens[0, 0, :4].tolist(), metrics["tokens/generated"]) == ([1, 1, 7, 1], 6)
