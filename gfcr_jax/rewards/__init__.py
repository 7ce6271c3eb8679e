"""Rewards that run on the host, and prompt templates to match. Nothing here imports JAX."""

from gfcr_jax.rewards._code import Code, code, program_in
from gfcr_jax.rewards._code_task import AssertTask, StdioTask, read_task
from gfcr_jax.rewards._format import format_gate
from gfcr_jax.rewards._function import DEFAULT_TIMEOUT, FunctionReward, trl_extras
from gfcr_jax.rewards._judge import judge
from gfcr_jax.rewards._math import answer_marked, math
from gfcr_jax.rewards._prompts import code_prompt, math_or_code_prompt, math_prompt, sql_prompt
from gfcr_jax.rewards._resolve import BUILT_IN, as_reward
from gfcr_jax.rewards._reward import (
    CORRECT,
    Grade,
    Submissions,
    UnusableRowError,
    Verdict,
    last_text,
    message_text,
    worker_count,
)
from gfcr_jax.rewards._sandbox import MIN_MEMORY_MB, Isolation, choose_isolation, run_python
from gfcr_jax.rewards._scorer import Scorer, Scores
from gfcr_jax.rewards._sql import Databases, run_in_worker, sql
from gfcr_jax.rewards._workers import WorkerCrashError, WorkerTimeoutError

__all__ = [
    "BUILT_IN",
    "CORRECT",
    "DEFAULT_TIMEOUT",
    "MIN_MEMORY_MB",
    "AssertTask",
    "Code",
    "Databases",
    "FunctionReward",
    "Grade",
    "Isolation",
    "Scorer",
    "Scores",
    "StdioTask",
    "Submissions",
    "UnusableRowError",
    "Verdict",
    "WorkerCrashError",
    "WorkerTimeoutError",
    "answer_marked",
    "as_reward",
    "choose_isolation",
    "code",
    "code_prompt",
    "format_gate",
    "judge",
    "last_text",
    "math",
    "math_or_code_prompt",
    "math_prompt",
    "message_text",
    "program_in",
    "read_task",
    "run_in_worker",
    "run_python",
    "sql",
    "sql_prompt",
    "trl_extras",
    "worker_count",
]
