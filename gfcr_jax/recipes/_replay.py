"""Methods that train on earlier rollouts again."""

from ml_collections import ConfigDict

from gfcr_jax import control, filter, generate, objectives, replay
from gfcr_jax.core import chain
from gfcr_jax.recipes._basic import dr_grpo, grpo
from gfcr_jax.recipes._recipe import Recipe


def repo(config: ConfigDict) -> Recipe:
    """From a prompt's third visit, adds the better half of its last two groups to its fresh group.

    Paper: "RePO: Replay-Enhanced Policy Optimization", https://arxiv.org/abs/2506.09340
    """
    rollouts = chain(
        generate.sync(),
        filter.reward(config.reward),
        replay.reuse_members(
            retrieve="highest_reward", min_stored=2 * config.batch.group_size, capacity=config.replay.capacity
        ),
        filter.group_advantage(epsilon=1e-4, split_replayed=True),
    )
    return Recipe(rollouts, objectives.repo())


def exgrpo(config: ConfigDict) -> Recipe:
    """Half of each batch revisits partly solved prompts, each with its most confident correct answer.

    Paper: "ExGRPO: Learning to Reason from Experience", https://arxiv.org/abs/2510.02245
    """
    experience = replay.reuse_members(
        1,
        store="correct_of_mixed",
        retrieve="lowest_entropy",
        distinct=True,
        recalled_only=True,
        capacity=config.replay.capacity,
    )
    selectors = control.retire_solved(max_share=0.25), control.success_buckets(), control.keep_breadth()
    return Recipe(dr_grpo(config).chain, objectives.exgrpo()).add(*selectors, experience)


def remix(config: ConfigDict) -> Recipe:
    """For 100 steps, two fifths of each batch are groups from the last two policies.

    Paper: "Squeeze the Soaked Sponge: Efficient Off-policy Reinforcement Finetuning for Large Language
    Model", https://arxiv.org/abs/2507.06892
    """
    recent = replay.reuse_groups(until_step=100, capacity=config.replay.capacity)
    return Recipe(grpo(config).chain, objectives.remix(), minibatches=2).add(recent)


def segment_replay(config: ConfigDict) -> Recipe:
    """GRPO in which a failing prompt starts from the opening of a correct answer or reference solution.

    Paper: This library's own design.
    """
    prefixes = replay.scaffold(
        column=config.data.solution_column, end=config.reasoning.end, capacity=config.replay.capacity
    )
    return grpo(config).add(prefixes)


def star(config: ConfigDict) -> Recipe:
    """Imitates the model's own correct answers, and retries its failures with the answer as a hint.

    Paper: "STaR: Bootstrapping Reasoning With Reasoning", https://arxiv.org/abs/2203.14465
    """
    retry = replay.retry_with_hint(config.reasoning.hint)
    return Recipe(
        chain(
            generate.sync(),
            filter.reward(config.reward),
            retry,
            filter.guard_hints(),
            filter.imitate_correct(),
        ),
        objectives.dapo(),
    )
