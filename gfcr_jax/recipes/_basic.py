"""The usual baselines, and partial rollouts."""

from ml_collections import ConfigDict

from gfcr_jax import control, filter, generate, objectives
from gfcr_jax.core import chain
from gfcr_jax.recipes._recipe import Recipe

# With one update a batch every ratio is 1, and objectives that differ in how they clip would coincide.
_OFF_POLICY_MINIBATCHES = 4


def grpo(config: ConfigDict) -> Recipe:
    """Synchronous groups with standardised advantages, and no filter."""
    return Recipe(chain(generate.sync(), filter.reward(config.reward), filter.group_advantage()))


def dr_grpo(config: ConfigDict) -> Recipe:
    """GRPO without its divisions by the group's standard deviation and the rollout's length."""
    parts = generate.sync(), filter.reward(config.reward), filter.group_advantage("dr_grpo")
    return Recipe(chain(*parts), objectives.dr_grpo())


def rloo(config: ConfigDict) -> Recipe:
    """Leave-one-out advantages, with every token weighed alike."""
    parts = generate.sync(), filter.reward(config.reward), filter.group_advantage("rloo")
    return Recipe(chain(*parts), objectives.dr_grpo())


def gspo(config: ConfigDict) -> Recipe:
    """GRPO's rollouts, with one clipped ratio a rollout."""
    return Recipe(grpo(config).chain, objectives.gspo(), _OFF_POLICY_MINIBATCHES)


def cispo(config: ConfigDict) -> Recipe:
    """GRPO's rollouts, with the ratio capped as a weight in place of a clipped loss."""
    return Recipe(grpo(config).chain, objectives.cispo(), _OFF_POLICY_MINIBATCHES)


def dapo(config: ConfigDict) -> Recipe:
    """Dynamic sampling, a soft overlong penalty, a higher upper clip and a token-level loss."""
    rollouts = chain(
        generate.sync(),
        filter.reward(config.reward),
        filter.overlong_penalty(),
        control.drop_flat(),
        filter.group_advantage(),
    )
    return Recipe(rollouts, objectives.dapo())


def april(config: ConfigDict) -> Recipe:
    """GRPO on partial rollouts."""
    return Recipe(chain(generate.april(), filter.reward(config.reward), filter.group_advantage()))
