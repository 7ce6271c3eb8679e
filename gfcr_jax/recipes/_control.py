"""Methods that decide where the rollouts go."""

import optax
from ml_collections import ConfigDict

from gfcr_jax import control, filter, generate, objectives, replay
from gfcr_jax.core import chain
from gfcr_jax.recipes._basic import dapo, dr_grpo, grpo
from gfcr_jax.recipes._recipe import Recipe


def greso(config: ConfigDict) -> Recipe:
    """DAPO, skipping prompts that keep giving flat groups."""
    return dapo(config).add(control.greso())


def vade(config: ConfigDict) -> Recipe:
    """GRPO on the prompts that Thompson sampling expects to be most informative."""
    # The paper has no random share. On the quickstart the model then forgets the prompts that it had solved.
    return grpo(config).add(control.vade(revisit=0.25))


def vcrl(config: ConfigDict) -> Recipe:
    """GRPO in which groups that vary little give way to banked prompts that varied much."""
    return grpo(config).add(control.variance_bank(), control.drop_low_variance())


def sec(config: ConfigDict) -> Recipe:
    """GRPO with a bandit over the categories in `data.category_column`."""
    return grpo(config).add(control.category_bandit(config.data.category_column))


def with_half_groups(recipe: Recipe, config: ConfigDict) -> Recipe:
    """Half a group first, and the rest if none is correct."""
    size = config.batch.group_size
    stage = -(-size // 2)
    return recipe.add(control.initial_size(stage), control.grow_groups(stage, size))


def ar3po(config: ConfigDict) -> Recipe:
    """Half a group first, the rest if none is correct, and an earlier correct answer if still none is."""
    return with_half_groups(grpo(config), config).add(replay.reuse_correct(capacity=config.replay.capacity))


def reinforce_ada(config: ConfigDict) -> Recipe:
    """Up to four groups' worth, until two are correct and two wrong; half a group of them is trained on."""
    size = config.batch.group_size
    stages = control.grow_groups(size, 4 * size, correct=2, wrong=2)
    return Recipe(dr_grpo(config).chain).add(stages, filter.keep_balanced(max(size // 2, 2)))


def knapsack_rl(config: ConfigDict) -> Recipe:
    """GRPO with the batch's rollouts shared out by each prompt's latest success rate."""
    return grpo(config).add(control.knapsack())


def train_long_think_short(config: ConfigDict) -> Recipe:
    """GRPO with a token budget that falls linearly to a third, and a reward for using half of it."""
    limit = config.sampling.max_new_tokens
    budget = control.scheduled_budget(optax.linear_schedule(limit, limit / 3, max(config.steps - 1, 1)))
    return grpo(config).add(budget, filter.length_target())


def adaptthink(config: ConfigDict) -> Recipe:
    """Half of each group skips its reasoning, and earns a bonus where that costs no accuracy."""
    rollouts = chain(
        control.think_or_not(config.reasoning.start, config.reasoning.end),
        generate.sync(),
        filter.reward(config.reward),
        filter.thinking_advantage(config.reasoning.end),
    )
    return Recipe(rollouts, objectives.adaptthink())
