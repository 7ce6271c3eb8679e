"""Limits on time, memory and cores."""

import os
import traceback
from collections.abc import Sequence
from typing import Any

from gfcr_jax.errors import is_positive_number, require

_MIN_MEMORY_MB = 64


class TimeLimitError(Exception):
    """A call ran past its time limit.

    It is not a TimeoutError, so that it can be told from one that the call itself raised.

    Attributes:
        frames: Where the call was stuck, outermost first. Empty if it ran in another process.
    """

    def __init__(self, seconds: float, frames: Sequence[traceback.FrameSummary] = ()) -> None:
        self.seconds = seconds
        self.frames = frames

    def __str__(self) -> str:
        return f"no result within {self.seconds:g} s"


def require_limits(owner: str, **limits: Any) -> None:
    """Checks that each named argument of `owner` is a finite number above 0, and `memory_mb` large enough."""
    for name, value in limits.items():
        require(is_positive_number(value), f"{owner}: {name} must be a number above 0, not {value!r}.")
        require(
            name != "memory_mb" or value >= _MIN_MEMORY_MB,
            f"{owner}: Python cannot start in memory_mb={value}. Give at least {_MIN_MEMORY_MB}.",
        )


def worker_count() -> int:
    """How many verifier processes may run at once. More than the cores would cause false timeouts."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 32)
