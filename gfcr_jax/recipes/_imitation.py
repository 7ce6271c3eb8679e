"""The stages before and after RL, which learn from solutions or from a teacher."""

from ml_collections import ConfigDict

from gfcr_jax import control, filter, generate, objectives
from gfcr_jax.core import chain
from gfcr_jax.recipes._recipe import Recipe

_BY_TOKEN = objectives.dapo(clip_high=0.2)


def sft(config: ConfigDict) -> Recipe:
    """Cross-entropy on the solutions of `batch.groups` rows a step. Only evaluation samples.

    Paper: "Training language models to follow instructions with human feedback",
    https://arxiv.org/abs/2203.02155
    """
    solutions = generate.supervise(config.data.solution_column, every_row=True, overlong=config.data.overlong)
    return Recipe(chain(solutions, filter.reward_in_evaluation(config.reward)), _BY_TOKEN)


def distill(config: ConfigDict) -> Recipe:
    """Samples each prompt once, and moves each token towards `config.teacher`. The reward only evaluates.

    No baseline needs a group, and a second sample of a prompt teaches less than another prompt does.

    Paper: "On-Policy Distillation of Language Models: Learning from Self-Generated Mistakes",
    https://arxiv.org/abs/2306.13649
    """
    column = config.data.solution_column if config.teacher == "self" else None
    teacher = filter.distill(config.teacher, column=column)
    return Recipe(
        chain(control.initial_size(1), generate.sync(), filter.reward_in_evaluation(config.reward), teacher),
        _BY_TOKEN,
    )
