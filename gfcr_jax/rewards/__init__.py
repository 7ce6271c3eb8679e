"""Rewards that run on the host, and prompt templates to match. Nothing here imports JAX."""

from gfcr_jax.rewards._code import code
from gfcr_jax.rewards._format import format_gate
from gfcr_jax.rewards._judge import judge
from gfcr_jax.rewards._math import answer_marked, math
from gfcr_jax.rewards._prompts import code_prompt, math_or_code_prompt, math_prompt, sql_prompt
from gfcr_jax.rewards._scorer import Scorer, Scores
from gfcr_jax.rewards._sql import sql

__all__ = [
    "Scorer",
    "Scores",
    "answer_marked",
    "code",
    "code_prompt",
    "format_gate",
    "judge",
    "math",
    "math_or_code_prompt",
    "math_prompt",
    "sql",
    "sql_prompt",
]
