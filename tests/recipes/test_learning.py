"""Each recipe trains the quickstart, and is judged by where it ends."""

import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import quickstart
from gfcr_jax.cli._config_file import loaded_config

# For each recipe, a metric that only its mechanism moves, and a value that it must pass at some step.
MECHANISMS = {
    "gspo": ("clip_ratio/region_mean", 0),
    "cispo": ("updates", 1),
    "sapo": ("updates", 1),
    "dppo": ("clip_ratio/region_mean", 0),
    "clip_cov": ("clip_cov/spared", 0),
    "kl_cov": ("kl_cov/penalty", 0),
    "hybrid_reasoning": ("mode_advantage/thinking_wins", 0.8),
    "dapo": ("groups/dropped/drop_flat", 0),
    "april": ("tokens/stale_fraction", 0),
    "greso": ("prompts/skipped", 0),
    "vade": ("prompts/skipped", 0),
    "gfcr": ("reuse_groups/groups", 0),
    "speed_rl": ("groups/dropped/screen_mixed", 0),
    "mopps": ("prompts/skipped", 0),
    "mmr1": ("draw_by_variance/recalled", 0),
    "dots": ("predict_mixed/probed_tokens", 0),
    "vcrl": ("variance_bank/recalled", 0),
    "sec": ("category_bandit/largest_share", 0.35),
    "ar3po": ("reuse_correct/groups", 0),
    "reinforce_ada": ("grow_groups/size", 16),
    "knapsack_rl": ("knapsack/moved", 0),
    "train_long_think_short": ("length_target/closeness", 0.5),
    "adaptthink": ("thinking_advantage/accuracy_thinking", 0.8),
    "shorterbetter": ("shortest_correct/distance", 0),
    "gfpo": ("keep_concise/rejected", 0),
    "seed_grpo": ("answer_agreement/entropy", 0),
    "starpo_s": ("groups/dropped/keep_varied", 23),
    "prm": ("process_advantage/magnitude", 0),
    "decs": ("redundancy_advantage/tokens", 0),
    "repo": ("tokens/replayed", 0),
    "exgrpo": ("tokens/replayed", 0),
    "remix": ("tokens/replayed", 0),
    "treerpo": ("decode/copied_tokens", 0),
    "treerl": ("decode/copied_tokens", 0),
    "star": ("retry_with_hint/groups", 0),
    "segment_replay": ("scaffold/prefix_tokens", 0),
}
# These differ only in their arithmetic, which test_mechanisms.py checks.
BASELINES = ("grpo", "dr_grpo", "rloo", "maxrl", "gdpo")
# These need more than a reward, and are trained in tests/stages.
IMITATING = ("sft", "distill")
SHORTENING = ("shorterbetter", "gfpo")
# Without their guards these lose what they have learnt. On which seed depends on the processor's rounding, so
# they must get through several to pass.
FRAGILE = ("gfpo", "star", "exgrpo")
SEEDS = (100, 200, 300, 400, 500, 0)


def test_every_recipe_is_trained_here():
    assert {*BASELINES, *MECHANISMS, *IMITATING, "Recipe"} == set(gfcr.recipes.__all__)


def run_recipe(workdir, name, edit=lambda config: None, *, steps=200, seed=0):
    """Also returns the share of worked answers that hesitate just before step 100. It starts at 0.4."""
    hesitated = {}

    def reward(completions, answer, trainer_state, **columns):
        worked = [text for text in completions if quickstart.THINK in text]
        hesitated.setdefault(trainer_state.global_step, ["wait" in text for text in worked])
        return quickstart.reward(completions, answer)

    keys = f"pipeline={name}", f"steps={steps}", f"seed={seed}", "eval.every=25"
    with loaded_config("quickstart", [f"--config.{key}" for key in keys]) as config:
        config.reward = gfcr.filter.reward(reward, final_answer=quickstart.final_answer)
        edit(config)
        history = gfcr.train(config, workdir)
    return history, np.concatenate([hesitated.get(step, []) for step in range(80, 100)]).mean()


def case(name):
    return pytest.param(name, marks=pytest.mark.slow if name == "grpo" else pytest.mark.full)


@pytest.mark.optimised
@pytest.mark.parametrize("name", [case(name) for name in (*BASELINES, *MECHANISMS)])
def test_each_recipe_learns_the_quickstart_and_shows_its_mechanism(name, tmp_path, caplog):
    for seed in SEEDS if name in FRAGILE else [0]:
        history, hesitation = run_recipe(tmp_path / str(seed), name, seed=seed)
        if name in MECHANISMS:
            metric, floor = MECHANISMS[name]
            assert max(row.get(metric, 0) for row in history) > floor
        # A recipe that collapses can recover for a while, so each of the last five evaluations counts.
        first, *later = (row["eval/accuracy"] for row in history if "eval/accuracy" in row)
        assert min(later[-5:]) - first >= 0.3, f"Seed {seed} went from {first:.2f} to {np.round(later, 2)}."
        assert hesitation < 0.05 or name not in SHORTENING  # under grpo it is still 0.33
        assert "has done nothing" not in caplog.text


@pytest.mark.full
@pytest.mark.optimised
def test_decs_shortens_the_reasoning_once_it_admits_easy_groups(tmp_path):
    def admit_easy_groups(config):
        recipe = gfcr.recipes.decs(config)
        paced = gfcr.filter.pace_easy_groups(start=0.5)
        parts = [paced if part.name == paced.name else part for part in recipe.chain.parts]
        config.pipeline = gfcr.Recipe(gfcr.chain(*parts), recipe.objective)

    assert run_recipe(tmp_path, "decs", admit_easy_groups, steps=100)[1] < 0.05
