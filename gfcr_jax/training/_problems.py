"""Finds the rows of an evaluation set that pose one problem, as some benchmarks repeat each many times."""

import numpy as np

from gfcr_jax.data import PromptSet, content_digest


def problem_numbers(prompts: PromptSet, *, has_environment: bool) -> np.ndarray:
    """[N] A number for each row, which rows with the same prompt and answer share.

    An environment may build the task from any column, so then the whole row counts, but for ids and the like.
    """
    if not (prompts.num_duplicates or prompts.num_conflicts):
        return np.arange(len(prompts))
    numbers: dict[tuple[bytes, bytes], int] = {}

    def number(index: int) -> int:
        (row,) = prompts.rows([index])
        tokens = prompts.tokens[prompts.offsets[index] : prompts.offsets[index + 1]]
        content = content_digest(None, row if has_environment else {"answer": row["answer"]})
        return numbers.setdefault((tokens.tobytes(), content), len(numbers))

    return np.array(list(map(number, range(len(prompts)))))


def first_rows(problem: np.ndarray, count: int) -> np.ndarray:
    """[count] The first rows, in order, except that every problem is taken once before any is taken again."""
    by_problem = np.argsort(problem, kind="stable")
    copy = np.empty_like(by_problem)
    copy[by_problem] = np.arange(len(problem)) - np.searchsorted(problem[by_problem], problem[by_problem])
    return np.sort(np.argsort(copy, kind="stable")[:count])
