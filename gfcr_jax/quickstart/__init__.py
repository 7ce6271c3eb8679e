"""The offline task of `configs/quickstart.py`, and its tiny base model."""

from gfcr_jax.quickstart._task import (
    ANSWER,
    MODEL,
    THINK,
    final_answer,
    has_answer,
    hint,
    problems,
    reward,
    solution,
    step_reward,
)

__all__ = ["MODEL", "final_answer", "has_answer", "hint", "problems", "reward", "solution", "step_reward"]
