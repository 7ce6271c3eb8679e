"""Methods that sample a tree in place of a flat group."""

from ml_collections import ConfigDict

from gfcr_jax import filter, generate, objectives
from gfcr_jax.core import chain
from gfcr_jax.recipes._recipe import Recipe

# Average over tokens. An average within each rollout would overweight a fork with few tokens of its own.
_BY_TOKEN = objectives.dapo(clip_high=0.2)


def treerpo(config: ConfigDict) -> Recipe:
    """A tree of three levels at fixed intervals, in which each segment is compared with its siblings.

    Paper: "TreeRPO: Tree Relative Policy Optimization", https://arxiv.org/abs/2506.05183
    """
    forks = generate.fork_every(config.tree.interval, branches=config.tree.branches)
    return Recipe(
        chain(forks, generate.sync(), filter.reward(config.reward), filter.tree_advantage()), _BY_TOKEN
    )


def treerl(config: ConfigDict) -> Recipe:
    """Forks each rollout at its two most surprising tokens, and credits segments by the leaves below them.

    Paper: "TreeRL: LLM Reinforcement Learning with On-Policy Tree Search", https://arxiv.org/abs/2506.11902
    """
    forks = generate.fork_surprising(branches=config.tree.branches, end=config.reasoning.end)
    return Recipe(
        chain(forks, generate.sync(), filter.reward(config.reward), filter.tree_advantage("treerl")),
        _BY_TOKEN,
    )
