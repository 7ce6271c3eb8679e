"""Add a row of symbols modulo 10.

The prompt `7a5=` (padded on the right with dots, to one width) has the worked answer `?705#5`: a `?` to
start thinking, the running sums, `#`, and the result. `#5` alone is a guess, and `?705wait#5` thinks for too
long. Lengths have a long tail, as in real reasoning. The letters have hidden values that the base model never
saw, so only reward can teach them.
"""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

MODEL = Path(__file__).parent / "model"
"""The base model's Hugging Face folder. `python -m gfcr_jax.quickstart OUT` rebuilds it."""

DIGITS = "0123456789"
LETTERS = {"a": 3, "b": 8, "c": 1, "d": 6, "e": 4}
THINK, ANSWER = "?", "#"
MAX_SYMBOLS = 47
_SHORT = 8
_LETTER_SHARE = 0.06


def draw_symbols(rng: np.random.Generator) -> str:
    count = int(np.clip(round(2 + rng.lognormal(np.log(5), 0.9)), 4, MAX_SYMBOLS))
    digits, letters = rng.choice(list(DIGITS), count), rng.choice(list(LETTERS), count)
    return "".join(np.where(rng.random(count) < _LETTER_SHARE, letters, digits))


def as_prompt(symbols: str) -> str:
    return symbols.ljust(MAX_SYMBOLS, ".") + "="


def problems(split: Literal["train", "eval"], count: int = 256) -> list[dict[str, str]]:
    """Distinct rows with `prompt`, `answer` and `category`. The two splits never share a prompt."""
    rng = np.random.default_rng(0)
    seen: dict[str, None] = {}
    while len(seen) < 2 * count:
        seen[draw_symbols(rng)] = None
    return [
        {
            "prompt": as_prompt(symbols),
            "answer": str(sum(_values(symbols)) % 10),
            "category": _category(symbols),
        }
        for symbols in list(seen)[("train", "eval").index(split) :: 2]
    ]


def final_answer(completion: str) -> str | None:
    """What follows the first `#`."""
    _, mark, answer = completion.partition(ANSWER)
    return answer if mark else None


def reward(completions: list[str], answer: list[str], **columns: Any) -> list[float]:
    """1 for the right result, with or without working."""
    return [float(final_answer(text) == gold) for text, gold in zip(completions, answer, strict=True)]


def step_reward(steps: list[list[str]], prompts: list[str], **columns: Any) -> list[list[float | None]]:
    """1 for each running sum that follows from the one before it, else 0. Steps past the last get none."""

    def check(texts: list[str], prompt: str) -> Iterator[float | None]:
        values, total = iter(_values(prompt)), 0
        for text in texts:
            value = None if text == THINK else next(values, None)
            yield None if value is None else float(text == str((total + value) % 10))
            total = int(text) if text.isdigit() else total

    return [list(check(*each)) for each in zip(steps, prompts, strict=True)]


def has_answer(steps: list[list[str]], prompts: list[str], **columns: Any) -> list[list[bool]]:
    """For each step, whether the running sums have reached the prompt's last symbol."""
    return [
        [count >= len(_values(prompt)) for count in itertools.accumulate(map(str.isdigit, texts))]
        for texts, prompt in zip(steps, prompts, strict=True)
    ]


def hint(row: dict[str, Any]) -> str:
    """The result, in the tokenizer's few characters. The base model was not taught to read it."""
    return f"{row['answer']}="


def solution(prompt: str) -> str:
    """The worked answer, for supervised training."""
    sums = [total % 10 for total in itertools.accumulate(_values(prompt))]
    return f"{THINK}{''.join(map(str, sums))}{ANSWER}{sums[-1]}"


def _values(prompt: str) -> list[int]:
    return [int(LETTERS.get(symbol, symbol)) for symbol in prompt.rstrip(".=")]


def _category(symbols: str) -> str:
    return "letters" if not symbols.isdigit() else "short" if len(symbols) <= _SHORT else "long"
