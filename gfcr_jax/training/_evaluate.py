"""`gfcr.evaluate`."""

import contextlib
import os

from ml_collections import ConfigDict

from gfcr_jax.checkpoint import load_trained
from gfcr_jax.core import Transform
from gfcr_jax.errors import require
from gfcr_jax.step import Params, Policy, load_policy
from gfcr_jax.training._evaluator import Evaluator, Results
from gfcr_jax.training._job import Job
from gfcr_jax.training._scores import summarise


def evaluate(
    config: ConfigDict, workdir: str | os.PathLike[str] | None = None, *, samples: int = 8
) -> dict[str, dict[str, float]]:
    """Evaluates `config.model`, or the newest checkpoint in `workdir`, on each set of `config.data.eval`.

    Args:
        config: Gives the data, the reward and the sampling settings.
        workdir: A run of the same model.
        samples: Rollouts a prompt for pass@k and the majority vote; 0 gives greedy accuracy alone.

    Returns:
        For each set's name: `prompts`, `unscored`, greedy `accuracy`, `pass@k` for powers of two up to
        `samples`, and `majority@samples`, each estimate with its `/stderr`. Rows that repeat a problem do
        not shrink that, and a set with any also has `distinct_prompts`.
    """
    require(samples >= 0, f"samples must be 0 or more, not {samples}.")
    job = Job(config, others_of=judges)
    job.require_a_reward()
    sets = job.evaluation_sets()
    require(sets, "There is nothing to evaluate. Set config.data.eval (--config.data.eval=FILE).")
    evaluators = {
        name: (Evaluator(job, prompts), Evaluator(job, prompts, samples) if samples else None)
        for name, prompts in sets.items()
    }
    policy, params = base_or_trained(job, workdir)

    def run(evaluator: Evaluator) -> Results:
        with contextlib.closing(evaluator):
            return evaluator(params, policy)

    return {
        name: summarise(run(greedy), run(sampled) if sampled else None)
        for name, (greedy, sampled) in evaluators.items()
    }


def judges(part: Transform) -> bool:
    """Whether evaluation runs it. A teacher, for one, need not be there."""
    return bool(part.verifier or part.in_evaluation)


def base_or_trained(job: Job, source: str | os.PathLike[str] | None) -> tuple[Policy, Params]:
    """The job's model, with the weights of a run or a checkpoint if one is given."""
    layout, dtype = job.setup.learner_layout, job.setup.dtype
    if source is None:
        policy, params = load_policy(job.model, layout, dtype=dtype, lora=job.lora, seed=job.config.seed)
    else:
        policy, params, _ = load_trained(source, dtype=dtype, base_model=str(job.config.model), layout=layout)
    return policy.replace(others=job.setup.load_others()), params
