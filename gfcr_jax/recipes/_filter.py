"""Methods that change the signal in a group."""

from ml_collections import ConfigDict

from gfcr_jax import filter, generate, objectives
from gfcr_jax.core import chain
from gfcr_jax.recipes._basic import dr_grpo, grpo
from gfcr_jax.recipes._recipe import Recipe


def shorterbetter(config: ConfigDict) -> Recipe:
    """GRPO with a penalty for straying from the length of the group's shortest correct answer.

    Paper: "ShorterBetter: Guiding Reasoning Models to Find Optimal Inference Length for Efficient Reasoning",
    https://arxiv.org/abs/2504.21370
    """
    return grpo(config).add(filter.shortest_correct())


def gfpo(config: ConfigDict) -> Recipe:
    """Advantages only within the half of each group that has the most reward per token.

    Paper: "Sample More to Think Less: Group Filtered Policy Optimization for Concise Reasoning",
    https://arxiv.org/abs/2508.09726
    """
    parts = (
        generate.sync(),
        filter.reward(config.reward),
        filter.length_discount(),  # otherwise correct rollouts of any length get equal rewards
        filter.keep_concise(whole_if_flat=True),
        filter.group_advantage(ddof=0),
    )
    return Recipe(chain(*parts), objectives.dapo(clip_high=0.2))


def seed_grpo(config: ConfigDict) -> Recipe:
    """Dr. GRPO, with less weight on groups whose answers disagree.

    Paper: "SEED-GRPO: Semantic Entropy Enhanced GRPO for Uncertainty-Aware Policy Optimization",
    https://arxiv.org/abs/2505.12346
    """
    recipe = dr_grpo(config)
    verifier = recipe.chain.verifier
    return recipe.add(filter.answer_agreement(verifier.final_answer if verifier else None))


def starpo_s(config: ConfigDict) -> Recipe:
    """Samples four batches, and trains on the quarter whose rewards vary most.

    Paper: "RAGEN: Understanding Self-Evolution in LLM Agents via Multi-Turn Reinforcement Learning",
    https://arxiv.org/abs/2504.20073
    """
    parts = (
        generate.sync(oversample=4),
        filter.reward(config.reward),
        filter.keep_varied(),
        filter.group_advantage(),
    )
    return Recipe(chain(*parts), objectives.grpo(clip_high=0.28))


def prm(config: ConfigDict) -> Recipe:
    """GRPO plus process supervision from `reasoning.step_reward`.

    Paper: "DeepSeekMath: Pushing the Limits of Mathematical Reasoning in Open Language Models",
    https://arxiv.org/abs/2402.03300
    """
    reasoning = config.reasoning
    steps = filter.step_rewards(reasoning.step_reward, separator=reasoning.separator, end=reasoning.end)
    return grpo(config).add(steps, filter.process_advantage())


def decs(config: ConfigDict) -> Recipe:
    """Penalises the reasoning after the first step that `reasoning.has_answer` accepts.

    Paper: "Overthinking Reduction with Decoupled Rewards and Curriculum Data Scheduling",
    https://arxiv.org/abs/2509.25827
    """
    reasoning = config.reasoning
    judge = reasoning.has_answer or filter.mentions_answer
    rollouts = chain(
        generate.sync(),
        filter.reward(config.reward),
        filter.step_rewards(judge, separator=reasoning.separator, end=reasoning.end),
        filter.pace_easy_groups(),
        filter.redundancy_advantage(),
    )
    return Recipe(rollouts, objectives.dapo())
