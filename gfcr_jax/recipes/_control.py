"""Methods that decide where the rollouts go."""

import math

import optax
from ml_collections import ConfigDict

from gfcr_jax import control, filter, generate, objectives, replay
from gfcr_jax.core import chain
from gfcr_jax.recipes._basic import dapo, dr_grpo, grpo
from gfcr_jax.recipes._recipe import Recipe


def greso(config: ConfigDict) -> Recipe:
    """DAPO, skipping prompts that keep giving flat groups.

    Paper: "Act Only When It Pays: Efficient Reinforcement Learning for LLM Reasoning via Selective Rollouts",
    https://arxiv.org/abs/2506.02177
    """
    return dapo(config).add(control.greso(), control.keep_breadth())


def vade(config: ConfigDict) -> Recipe:
    """GRPO on the prompts that Thompson sampling expects to be most informative.

    Paper: "VADE: Variance-Aware Dynamic Sampling via Online Sample-Level Difficulty Estimation for Multimodal
    RL", https://arxiv.org/abs/2511.18902
    """
    return grpo(config).add(control.vade(), control.keep_breadth())


def mopps(config: ConfigDict) -> Recipe:
    """GRPO on the prompts whose success rate Thompson sampling puts nearest a half.

    Paper: "Can Prompt Difficulty be Online Predicted for Accelerating RL Finetuning of Reasoning Models?",
    https://arxiv.org/abs/2507.04632
    """
    return grpo(config).add(control.mopps(), control.keep_breadth())


def mmr1(config: ConfigDict) -> Recipe:
    """GRPO with half of each batch drawn in proportion to the variance of each prompt's outcomes.

    Paper: "MMR1: Enhancing Multimodal Reasoning with Variance-Aware Sampling and Open Resources",
    https://arxiv.org/abs/2509.21268
    """
    return grpo(config).add(control.draw_by_variance())


def speed_rl(config: ConfigDict) -> Recipe:
    """Samples a third of each group, and the rest only if that has both a right and a wrong answer.

    Paper: "SPEED-RL: Faster Training of Reasoning Models via Online Curriculum Learning",
    https://arxiv.org/abs/2506.09016
    """
    rollouts = chain(
        control.initial_size(max(round(config.batch.group_size / 3), 2)),
        generate.april(4, round_size=2),  # most groups in flight are small, and most are dropped
        filter.reward(config.reward),
        control.screen_mixed(),
        filter.group_advantage(),
    )
    return Recipe(rollouts, objectives.dapo())


def dots(config: ConfigDict) -> Recipe:
    """Chooses prompts by a predictor, and replays recent groups that were not flat as half of each batch.

    Paper: "Improving Data Efficiency for LLM Reinforcement Fine-tuning Through Difficulty-targeted Online
    Data Selection and Rollout Replay", https://arxiv.org/abs/2506.05316
    """
    recent = replay.reuse_groups(0.5, max_age=4, only_mixed=True, capacity=config.replay.capacity)
    return Recipe(grpo(config).chain, objectives.repo()).add(recent, control.predict_mixed())


def vcrl(config: ConfigDict) -> Recipe:
    """GRPO in which groups that vary little are replaced by banked prompts whose groups varied more.

    Paper: "VCRL: Variance-based Curriculum Reinforcement Learning for Large Language Models",
    https://arxiv.org/abs/2509.19803
    """
    return grpo(config).add(control.variance_bank(), control.drop_low_variance())


def sec(config: ConfigDict) -> Recipe:
    """GRPO with a bandit over the categories in `data.category_column`.

    Paper: "Self-Evolving Curriculum for LLM Reasoning", https://arxiv.org/abs/2505.14970
    """
    return grpo(config).add(control.category_bandit(config.data.category_column))


def ar3po(config: ConfigDict) -> Recipe:
    """Samples half a group, and the rest if none is correct. If all fail, reuses an earlier correct answer.

    Paper: "Improving Sampling Efficiency in RLVR through Adaptive Rollout and Response Reuse",
    https://arxiv.org/abs/2509.25808
    """
    size = config.batch.group_size
    stage, earlier = math.ceil(size / 2), replay.reuse_correct(capacity=config.replay.capacity)
    return grpo(config).add(control.initial_size(stage), control.grow_groups(stage, size), earlier)


def reinforce_ada(config: ConfigDict) -> Recipe:
    """Samples up to four times the group size, until two rollouts are correct and two wrong.

    It trains on a balanced selection of half the group size.

    Paper: "Reinforce-Ada: An Adaptive Sampling Framework for Reinforce-Style LLM Training",
    https://arxiv.org/abs/2510.04996
    """
    size = config.batch.group_size
    stages = control.grow_groups(size, 4 * size, correct=2, wrong=2)
    return Recipe(dr_grpo(config).chain).add(stages, filter.keep_balanced(max(size // 2, 2)))


def knapsack_rl(config: ConfigDict) -> Recipe:
    """GRPO with the batch's rollouts shared out by each prompt's latest success rate.

    Paper: "Knapsack RL: Unlocking Exploration of LLMs via Optimizing Budget Allocation",
    https://arxiv.org/abs/2509.25849
    """
    return grpo(config).add(control.knapsack())


def train_long_think_short(config: ConfigDict) -> Recipe:
    """GRPO with a token budget that falls linearly to a third, and a reward for using half of it.

    Paper: "Train Long, Think Short: Curriculum Learning for Efficient Reasoning",
    https://arxiv.org/abs/2508.08940
    """
    limit = config.sampling.max_new_tokens
    budget = control.scheduled_budget(optax.linear_schedule(limit, limit / 3, max(config.steps - 1, 1)))
    return grpo(config).add(budget, filter.length_target())


def adaptthink(config: ConfigDict) -> Recipe:
    """Half of each group skips its reasoning, and earns a bonus where that costs no accuracy.

    Paper: "AdaptThink: Reasoning Models Can Learn When to Think", https://arxiv.org/abs/2505.13417
    """
    rollouts = chain(
        control.think_or_not(config.reasoning.start, config.reasoning.end),
        generate.sync(),
        filter.reward(config.reward),
        filter.thinking_advantage(config.reasoning.end),
        filter.guard_thinking(config.reasoning.end),
    )
    return Recipe(rollouts, objectives.adaptthink())


def hybrid_reasoning(config: ConfigDict) -> Recipe:
    """Half of each group thinks, and the first token learns the better mode. Start from `sft` on both modes.

    Paper: "Think Only When You Need with Large Hybrid-Reasoning Models", https://arxiv.org/abs/2505.14631
    """
    rollouts = chain(
        control.think_or_not(config.reasoning.start, config.reasoning.end),
        generate.sync(),
        filter.reward(config.reward),
        filter.mode_advantage(config.reasoning.end),
    )
    return Recipe(rollouts, objectives.grpo(0.5, 0.5))
