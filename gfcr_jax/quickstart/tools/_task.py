"""Multiply two numbers of three digits, such as `382*917`, which is far beyond a model this small."""

from pathlib import Path
from typing import Any, Literal

import numpy as np

MODEL = Path(__file__).parent / "model"
"""The base model's Hugging Face folder. `python -m gfcr_jax.quickstart.tools OUT` rebuilds it."""

_COUNT = 256


def draw_factors(rng: np.random.Generator) -> tuple[int, int]:
    return int(rng.integers(100, 1000)), int(rng.integers(100, 1000))


def problems(split: Literal["train", "eval"]) -> list[dict[str, str]]:
    """Rows with `prompt` and `answer`. No two share an answer, within a split or across them."""
    rng = np.random.default_rng(0)
    prompts: dict[int, str] = {}
    while len(prompts) < 2 * _COUNT:
        a, b = draw_factors(rng)
        prompts.setdefault(a * b, f"{a}*{b}")
    rows = [{"prompt": prompt, "answer": str(product)} for product, prompt in prompts.items()]
    return rows[("train", "eval").index(split) :: 2]


def reward(completions: list[str], answer: list[str], **columns: Any) -> list[float]:
    """1 if the last turn is the product. Calling the tool earns nothing in itself."""
    return [float(text == gold) for text, gold in zip(completions, answer, strict=True)]
