"""Accuracy, pass@k and majority vote from judged samples, each with its standard error over problems."""

import collections
import math
from collections.abc import Hashable, Sequence

import numpy as np

from gfcr_jax.training._evaluator import Results


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The unbiased estimate that k samples hold a correct one: 1 - C(n - c, k) / C(n, k)."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def majority_vote(answers: Sequence[Hashable | None], correct: Sequence[bool]) -> float:
    """How often the commonest answer is correct when ties are broken at random. None casts no vote."""
    verdicts = collections.defaultdict(list)
    for answer, verdict in zip(answers, correct, strict=True):
        if answer is not None:
            verdicts[answer].append(verdict)
    most = max(map(len, verdicts.values()), default=0)
    return float(np.mean([each for each in verdicts.values() if len(each) == most])) if most else 0.0


def standard_error(values: np.ndarray, problem: np.ndarray) -> float:
    """Of the mean of `values[prompts]`, clustered by `problem[prompts]`: a copy is no further evidence.

    With each problem equally often, it is the standard error of the problems' means.
    """
    residuals = np.bincount(np.unique(problem, return_inverse=True)[1], values - values.mean())
    return math.sqrt(np.sum(residuals**2) * len(residuals) / (len(residuals) - 1)) / len(values)


def summarise(greedy: Results, sampled: Results | None) -> dict[str, float]:
    """The figures that `gfcr eval` prints for one set."""
    by_prompt: dict[str, Sequence[float]] = {"accuracy": greedy.correct[:, 0].tolist()}
    if sampled:
        n = sampled.correct.shape[1]
        for k in sorted({*(2**power for power in range(n.bit_length())), n}):
            by_prompt[f"pass@{k}"] = [pass_at_k(n, int(c), k) for c in sampled.correct.sum(axis=1)]
        if sampled.answers and any(answer is not None for group in sampled.answers for answer in group):
            by_prompt[f"majority@{n}"] = list(map(majority_vote, sampled.answers, sampled.correct))
    figures: dict[str, float] = {"prompts": len(greedy.correct), "unscored": int(greedy.unscored.sum())}
    problem = np.arange(len(greedy.correct)) if greedy.problem is None else greedy.problem
    distinct = len(np.unique(problem))
    if distinct < len(problem):
        figures["distinct_prompts"] = distinct
    for name, values in by_prompt.items():
        figures[name] = float(np.mean(values))
        if distinct > 1:
            figures[f"{name}/stderr"] = standard_error(np.array(values, float), problem)
    return figures
