"""The usual baselines, and partial rollouts."""

from ml_collections import ConfigDict

from gfcr_jax import control, filter, generate, objectives
from gfcr_jax.core import chain
from gfcr_jax.recipes._recipe import Recipe

# With one update a batch every ratio is 1, and objectives that differ in how they clip would coincide.
_OFF_POLICY_MINIBATCHES = 4


def grpo(config: ConfigDict) -> Recipe:
    """Synchronous groups with standardised advantages, and no filter.

    Paper: "DeepSeekMath: Pushing the Limits of Mathematical Reasoning in Open Language Models",
    https://arxiv.org/abs/2402.03300
    """
    return Recipe(chain(generate.sync(), filter.reward(config.reward), filter.group_advantage()))


def dr_grpo(config: ConfigDict) -> Recipe:
    """GRPO without its divisions by the group's standard deviation and the rollout's length.

    Paper: "Understanding R1-Zero-Like Training: A Critical Perspective", https://arxiv.org/abs/2503.20783
    """
    parts = generate.sync(), filter.reward(config.reward), filter.group_advantage("dr_grpo")
    return Recipe(chain(*parts), objectives.dr_grpo())


def rloo(config: ConfigDict) -> Recipe:
    """Leave-one-out advantages, with the same weight for every token.

    Paper: "Back to Basics: Revisiting REINFORCE Style Optimization for Learning from Human Feedback in LLMs",
    https://arxiv.org/abs/2402.14740
    """
    parts = generate.sync(), filter.reward(config.reward), filter.group_advantage("rloo")
    return Recipe(chain(*parts), objectives.dr_grpo())


def gspo(config: ConfigDict) -> Recipe:
    """GRPO's rollouts, with one clipped ratio a rollout.

    Paper: "Group Sequence Policy Optimization", https://arxiv.org/abs/2507.18071
    """
    return Recipe(grpo(config).chain, objectives.gspo(), _OFF_POLICY_MINIBATCHES)


def cispo(config: ConfigDict) -> Recipe:
    """GRPO's rollouts, with the ratio capped as a weight in place of a clipped loss.

    Paper: "MiniMax-M1: Scaling Test-Time Compute Efficiently with Lightning Attention",
    https://arxiv.org/abs/2506.13585
    """
    return Recipe(grpo(config).chain, objectives.cispo(), _OFF_POLICY_MINIBATCHES)


def dapo(config: ConfigDict) -> Recipe:
    """Dynamic sampling, a soft overlong penalty, a higher upper clip and a token-level loss.

    Paper: "DAPO: An Open-Source LLM Reinforcement Learning System at Scale", https://arxiv.org/abs/2503.14476
    """
    rollouts = chain(
        generate.sync(),
        filter.reward(config.reward),
        filter.overlong_penalty(),
        control.drop_flat(),
        filter.group_advantage(),
    )
    return Recipe(rollouts, objectives.dapo())


def april(config: ConfigDict) -> Recipe:
    """GRPO on partial rollouts.

    Paper: "APRIL: Active Partial Rollouts in Reinforcement Learning to Tame Long-tail Generation",
    https://arxiv.org/abs/2509.18521
    """
    return Recipe(chain(generate.april(), filter.reward(config.reward), filter.group_advantage()))
