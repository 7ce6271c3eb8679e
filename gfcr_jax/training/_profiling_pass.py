"""`gfcr.profile`."""

import contextlib
import os

import jax
import numpy as np
from ml_collections import ConfigDict

from gfcr_jax.checkpoint import profile_text
from gfcr_jax.core import History
from gfcr_jax.errors import UserError, require
from gfcr_jax.storage import locate, write_whole, writing
from gfcr_jax.training._evaluate import base_or_trained, judges
from gfcr_jax.training._evaluator import Evaluator
from gfcr_jax.training._job import Job


def profile(
    config: ConfigDict,
    out: str | os.PathLike[str],
    workdir: str | os.PathLike[str] | None = None,
    *,
    samples: int | None = None,
) -> dict[str, int]:
    """Samples every training prompt once over, and writes how each did to `out`, for `config.warm_start`.

    Args:
        config: Gives the data, the reward and the sampling settings.
        out: A JSONL file that does not exist yet.
        workdir: A run, or one of its checkpoints, to use in place of `config.model`.
        samples: Rollouts a prompt; by default `batch.group_size`.

    Returns:
        The number of prompts that were `all_correct`, `mixed`, `all_wrong` and `unscored`.
    """
    require(samples is None or samples >= 1, f"samples must be at least 1, not {samples}.")
    job = Job(config, others_of=judges)
    job.require_a_reward()
    target = locate(out)
    require(not target.exists(), f"{out} exists already. Remove it, or name another file.")
    prompts = job.training_set()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write {out}: {error}. Name another file.") from None
    evaluator = Evaluator(job, prompts, samples or config.batch.group_size, whole=True)
    policy, params = base_or_trained(job, workdir)
    with contextlib.closing(evaluator):
        results = evaluator(params, policy)
    judged, correct = (~results.unscored).sum(axis=1), results.correct.sum(axis=1)
    length = (results.length * results.correct).sum(axis=1) / np.maximum(correct, 1)
    if jax.process_index() == 0:
        with writing(target):
            write_whole(target, profile_text(History(judged, correct, length), prompts, with_prompts=True))
    kinds = {
        "all_correct": (correct == judged) & (judged > 0),
        "mixed": (correct > 0) & (correct < judged),
        "all_wrong": (correct == 0) & (judged > 0),
        "unscored": judged == 0,
    }
    return {kind: int(marks.sum()) for kind, marks in kinds.items()}
