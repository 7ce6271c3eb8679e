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


def sapo(config: ConfigDict) -> Recipe:
    """GRPO's rollouts, with a smooth gate in place of the clip.

    Paper: "Soft Adaptive Policy Optimization", https://arxiv.org/abs/2511.20347
    """
    return Recipe(grpo(config).chain, objectives.sapo(), _OFF_POLICY_MINIBATCHES)


def dppo(config: ConfigDict) -> Recipe:
    """GRPO's rollouts, with a limit on each token's change of probability in place of the clip.

    Paper: "Rethinking the Trust Region in LLM Reinforcement Learning", https://arxiv.org/abs/2602.04879
    """
    return Recipe(grpo(config).chain, objectives.dppo(), _OFF_POLICY_MINIBATCHES)


def clip_cov(config: ConfigDict) -> Recipe:
    """GRPO's rollouts, with no gradient for a few of the tokens that lower entropy most.

    Paper: "The Entropy Mechanism of Reinforcement Learning for Reasoning Language Models",
    https://arxiv.org/abs/2505.22617
    """
    return Recipe(grpo(config).chain, objectives.clip_cov(), _OFF_POLICY_MINIBATCHES)


def kl_cov(config: ConfigDict) -> Recipe:
    """GRPO's rollouts, with a penalty on the tokens that lower entropy most.

    Paper: "The Entropy Mechanism of Reinforcement Learning for Reasoning Language Models",
    https://arxiv.org/abs/2505.22617
    """
    return Recipe(grpo(config).chain, objectives.kl_cov(), _OFF_POLICY_MINIBATCHES)


def maxrl(config: ConfigDict) -> Recipe:
    """Advantages over the group's mean reward, which climbs the logarithm of the success rate.

    Paper: "Maximum Likelihood Reinforcement Learning", https://arxiv.org/abs/2602.02710
    """
    parts = generate.sync(), filter.reward(config.reward), filter.group_advantage("maxrl")
    return Recipe(chain(*parts), objectives.dapo(clip_high=0.2))


def gdpo(config: ConfigDict) -> Recipe:
    """GRPO in which each reward function is standardised by itself.

    Paper: "GDPO: Group reward-Decoupled Normalization Policy Optimization for Multi-reward RL Optimization",
    https://arxiv.org/abs/2601.05242
    """
    reward = filter.reward(config.reward)
    return Recipe(chain(generate.sync(), reward, filter.decoupled_advantage(reward)))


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
