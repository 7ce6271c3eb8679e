"""What sets each recipe apart, on scripted rollouts whose results can be worked out by hand.

ar3po and reinforce_ada are in control/test_group_size.py, train_long_think_short in control/test_sampling.py,
repo and exgrpo in replay/test_members.py, starpo_s in filter/test_selection.py, and mopps in
control/test_vade.py.
"""

import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax.core import Origin
from gfcr_jax.testing import RIGHT
from tests.objectives.test_objectives import EXAMPLE
from tests.support import recipe_run, scripted, small_config

pytestmark = pytest.mark.slow


def first(*counts):
    """Of prompt i's group, the first `counts[i]` rollouts are right."""
    return lambda pool, step: jnp.arange(pool.id.shape[1]) < jnp.array(counts)[pool.prompt_id, None]


def one_group(name, correct, lengths=3, *, size=4, **options):
    lengths = jnp.array(lengths)
    run = recipe_run(
        name,
        outcomes=first(correct),
        lengths=lambda _, step: lengths,
        prompts=1,
        groups=1,
        group_size=size,
        **options,
    )
    return run.step()


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [("grpo", 1.5, -0.5), ("dr_grpo", 0.75, -0.25), ("rloo", 1, -1 / 3), ("maxrl", 3, -1)],
)
def test_each_baseline_has_its_own_advantages(name, right, wrong):
    assert_close(one_group(name, 1)[0].advantage[0, :, 0], [right, wrong, wrong, wrong])


@pytest.mark.parametrize(
    ("name", "loss", "minibatches"),
    [
        ("grpo", -0.248523, 1),
        ("dr_grpo", -0.258012, 1),
        ("rloo", -0.258012, 1),
        ("dapo", -0.428819, 1),
        ("gspo", -0.237382, 4),
        ("cispo", np.mean(np.exp([0.1, 0.3, -0.1, -0.3, 0.4]) * [0.9, 0.2, 2.1, -0.5, -0.4]), 4),
    ],
)
def test_each_baseline_has_its_worked_loss(name, loss, minibatches):
    recipe = getattr(gfcr.recipes, name)(small_config())
    assert_close(recipe.objective.loss(EXAMPLE)[0], loss)
    assert recipe.minibatches == minibatches


def test_dapo_trains_on_mixed_groups_alone_and_penalises_the_last_fifth():
    lengths = jnp.array([3, 8, 9, 10])
    run = recipe_run(
        "dapo",
        outcomes=first(0, 1, 4, 1),
        lengths=lambda _, step: lengths,
        prompts=4,
        group_size=4,
        max_new_tokens=10,
    )
    batch, _ = run.step()
    assert sorted(batch.prompt_id) == [1, 3]
    assert_close(batch.reward, [[1, 0, -0.5, -1]] * 2)


def test_april_trains_the_first_groups_to_end_and_finishes_the_others_under_newer_weights():
    def length(pool, step):
        return jnp.array([2, 3, 5, 6, 8])[jnp.minimum(pool.serial, 4), None]

    run = recipe_run("april", outcomes=first(1), lengths=length, group_size=4)
    batch, metrics = run.step()
    assert (batch.length[:, 0].tolist(), metrics["tokens/in_flight"]) == ([2, 3], 2 * 4 * 3)
    batch, _ = run.step()
    assert batch.length[:, 0].tolist() == [5, 6]
    assert batch.version[1, 0, :6].tolist() == [0, 0, 0, 1, 1, 1]


def test_greso_counts_each_flat_group_against_its_prompt_and_skips_it():
    run = recipe_run("greso", outcomes=first(0, 1, 4, 1), prompts=4, group_size=4)
    steps = [run.step()[1] for _ in range(20)]
    streak = run.state.transforms["greso"].streak
    assert (streak > 0).tolist() == [True, False, True, False]
    assert streak.sum() == sum(each["groups/dropped/drop_flat"] for each in steps) < 20
    assert sum(each["prompts/skipped"] for each in steps) > 0


def test_vade_counts_a_prompts_results_and_returns_to_the_informative_one():
    correct = 8, 8, 8, 3
    run = recipe_run("vade", outcomes=first(*correct), prompts=4, groups=1)
    (prompt,) = run.step()[0].prompt_id
    state = run.state.transforms["vade"]
    assert (state.successes[prompt], state.failures[prompt]) == (correct[prompt], 8 - correct[prompt])
    assert np.mean([run.step()[0].prompt_id == 3 for _ in range(60)]) > 0.6


def test_mmr1_draws_half_of_a_batch_from_the_prompts_that_vary_and_samples_nothing_more():
    run = recipe_run("mmr1", outcomes=first(0, 1, 4, 2, 0, 4, 0, 4), prompts=8, groups=4, group_size=4)
    for batch, metrics in [run.step() for _ in range(8)][4:]:
        assert sorted(batch.prompt_id[batch.recalled]) == [1, 3]
        assert_close(metrics["draw_by_variance/variance"], (3 / 16 + 1 / 4) / 2)
        assert metrics["rollouts/generated"] == 16


def test_vcrl_replaces_flat_groups_with_the_prompts_that_varied():
    run = recipe_run("vcrl", outcomes=lambda pool, step: (step == 1) & (jnp.arange(4) < 2), group_size=4)
    (varied, _), (batch, metrics) = run.step(), run.step()
    assert sorted(batch.prompt_id) == sorted(varied.prompt_id)
    assert (metrics["groups/dropped/drop_low_variance"], metrics["variance_bank/recalled"]) == (2, 2)


def test_sec_moves_its_draws_towards_the_category_with_advantages():
    rows = [{"prompt": "1", "category": "mixed"}, {"prompt": "2", "category": "solved"}]
    run = recipe_run("sec", outcomes=first(2, 4), rows=rows, prompts=2, group_size=4)
    shares = [run.step()[1]["category_bandit/share/mixed"] for _ in range(2)]
    value = 0.1 * 0.5 / np.std([1, 1, 0, 0], ddof=1)
    assert_close(shares, [0.5, 1 / (1 + np.exp(-value))])


def test_knapsack_rl_moves_rollouts_from_a_solved_prompt_to_a_hard_one():
    run = recipe_run("knapsack_rl", outcomes=first(99, 1), prompts=2, group_size=6)
    batches = [run.step()[0] for _ in range(2)]
    assert [each.fresh.sum(axis=1)[np.argsort(each.prompt_id)].tolist() for each in batches] == [
        [6, 6],
        [2, 10],
    ]


def test_adaptthink_makes_half_skip_their_reasoning_and_pays_them_a_bonus():
    second_token = gfcr.filter.jax_reward(lambda completion_ids: completion_ids[:, 1] == RIGHT)
    keys = {"reasoning.start": "7", "reasoning.end": "9", "reward": second_token}
    batch, _ = one_group("adaptthink", 4, keys=keys)
    assert batch.tokens[0, :, 0].tolist() == [9, 7, 9, 7]
    assert_close(batch.advantage[0, :, 0], [0.05, 0, 0.05, 0])


def test_shorterbetter_charges_for_each_token_away_from_the_shortest_correct_answer():
    batch, _ = one_group("shorterbetter", 2, [2, 6, 1, 4])
    assert_close(batch.reward[0], [2, 2 - 0.004, -0.001, -0.002])


def test_gfpo_compares_only_the_half_with_most_reward_per_token():
    batch, _ = one_group("gfpo", 3, [2, 6, 4, 7])
    assert_close(batch.advantage[0, :, 0], [1, 0, -1, 0])
    # If those two tie, the others join them. The rewards are discounted by half of length / 8.
    batch, _ = one_group("gfpo", 3, [2, 6, 2, 1])
    rewards = np.array([1 - 2 / 16, 1 - 6 / 16, 1 - 2 / 16, 0])
    assert_close(batch.advantage[0, :, 0], (rewards - rewards.mean()) / rewards.std())


def test_seed_grpo_weighs_a_group_down_by_the_entropy_of_its_answers():
    reward = gfcr.filter.reward(scripted, final_answer=lambda text: text[-1])
    batch, _ = one_group("seed_grpo", 2, keys={"reward": reward})
    weight = 1 / (1 + 0.0417 * np.log(2) / np.log(4))
    assert_close(batch.weight[0] * batch.advantage[0, :, 0], weight * np.array([0.5, 0.5, -0.5, -0.5]))


def test_prm_adds_the_rewards_of_the_steps_to_come():
    def sound(steps):
        return [[float("1" in step) for step in each] for each in steps]

    batch, _ = one_group(
        "prm", 1, 2, size=2, keys={"reasoning.step_reward": sound, "reasoning.separator": ""}
    )
    outcome, step = 0.5 / np.std([1, 0], ddof=1), 0.5 / np.std([1, 1, 0, 0], ddof=1)
    assert_close(batch.advantage[0, :, :2], np.outer([1, -1], [outcome + 2 * step, outcome + step]))


def test_decs_with_its_default_judge_counts_against_what_follows_the_answer():
    rows, keys = [{"prompt": "1", "answer": str(RIGHT)}], {"reasoning.separator": ""}
    batch, metrics = one_group("decs", 2, [2, 6, 3, 3], rows=rows, keys=keys)
    assert metrics["redundancy_advantage/tokens"] == (1 + 5) / 2
    for position, bonuses in enumerate([[1, 1], [1 - 2 / 8, 1 - 6 / 8]]):
        earned = np.array([*(1 + 0.1 * np.array(bonuses)), 0, 0])
        assert_close(batch.advantage[0, :, position], (earned - earned.mean()) / earned.std(ddof=1))


def test_remix_replays_two_fifths_of_each_batch_for_a_hundred_steps():
    run = recipe_run("remix", outcomes=first(1), prompts=64, groups=5, group_size=4)
    steps = [run.step()[1] for _ in range(101)]
    counts = [(each["reuse_groups/groups"], each["rollouts/generated"]) for each in steps]
    assert counts == [(0, 20), *[(2, 12)] * 99, (0, 20)]


def test_gfcr_trains_a_pair_of_each_fresh_group_and_only_the_success_of_a_replayed_one():
    # An odd prompt's second rollout is its only right one. An even prompt is always solved.
    outcomes = [[1, 1, 1, 1], [0, 1, 0, 0]]
    run = recipe_run("gfcr", outcomes=outcomes, prompts=2000, groups=6, group_size=4)
    batches, steps = zip(*(run.step() for _ in range(12)), strict=True)
    for batch in batches:
        assert (batch.prompt_id % 2 == 1).all()
        assert_close(
            batch.advantage[..., 0] * batch.weight,
            [[-0.375 * (not old), 0.75, 0, 0] for old in batch.recalled],
        )
    assert max(each["reuse_groups/groups"] for each in steps) == 3
    assert sum(each["groups/dropped/screen_promising"] for each in steps) > 0


def test_speed_rl_screens_with_a_third_of_each_group():
    outcomes = [[1, 1, 1] + [0] * 6, [0, 0, 1] + [0] * 6]
    batch, metrics = recipe_run("speed_rl", outcomes=outcomes, prompts=40, groups=2, group_size=9).step()
    assert batch.outcome.tolist() == [outcomes[1]] * 2
    assert metrics["tokens/dropped"] == 3 * 3 * metrics["groups/dropped/screen_mixed"] > 0


def test_dots_replays_half_of_each_batch_from_groups_that_were_not_flat():
    run = recipe_run("dots", outcomes=[[1, 1], [1, 0]], prompts=400, groups=8, group_size=2)
    batches = [run.step()[0] for _ in range(5)]
    assert batches[-1].recalled.sum() == 4
    assert all((batch.prompt_id[batch.recalled] % 2 == 1).all() for batch in batches)


def test_treerpo_forks_at_each_interval_and_decodes_each_prefix_once():
    _, metrics = one_group(
        "treerpo", 1, 8, size=2, max_new_tokens=12, keys={"tree.interval": 3, "tree.branches": 3}
    )
    assert (metrics["tree_advantage/leaves"], metrics["tokens/generated"]) == (18, 2 * 3 + 6 * 3 + 18 * 2)


def test_treerl_forks_each_rollout_at_two_tokens():
    batch, metrics = one_group("treerl", 1, 6, size=2, keys={"tree.branches": 3})
    assert metrics["tree_advantage/leaves"] == 2 + 2 * 2 * 3
    assert np.bincount(batch.parent[batch.parent >= 0]).tolist() == [2 * 3] * 2


def test_star_imitates_only_what_a_hint_rescues_from_a_failed_group():
    run = recipe_run(
        "star", outcomes=lambda pool, _: pool.assisted & (jnp.arange(8) % 2 == 1), groups=1, group_size=4
    )
    batch, metrics = run.step()
    assert batch.weight[0].tolist() == batch.advantage[0, :, 0].tolist() == [0, 0, 0, 0, 0, 1, 0, 1]
    assert (metrics["retry_with_hint/groups"], metrics["retry_with_hint/rescued"]) == (1, 1)


def test_segment_replay_gives_a_failing_prompt_more_and_more_of_its_solution():
    rows = [{"prompt": "1", "answer": "42", "steps": "11 12 13 14 15 16 17 18 42"}]
    options = {
        "rows": rows,
        "keys": {"data.solution_column": "steps"},
        "prompts": 1,
        "groups": 1,
        "max_new_tokens": 16,
    }
    run = recipe_run("segment_replay", outcomes=first(0), lengths=lambda _, step: 12, **options)
    batches = [run.step()[0] for _ in range(4)]
    given = [each.tokens[0, 0, each.origin[0, 0] == Origin.FORCED].tolist() for each in batches]
    assert given == [list(range(11, 11 + count)) for count in (0, 2, 4, 6)]
