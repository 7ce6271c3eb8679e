"""What a step cost, three ways, and the goal at which a compared run ends."""

import dataclasses
import math
import numbers

from gfcr_jax.errors import require
from gfcr_jax.storage import Row

COMPILED = "step_time/compiled"
"""Marks the lines of a compared run whose `step_time` includes compiling."""

# The modelled accelerator is one H100 (3.35 TB/s, and half of its 989 TFLOP/s) with Qwen2.5-7B in bfloat16.
_WEIGHTS, _BYTES_A_SECOND, _FLOPS = 7.6e9, 3.35e12, 989e12 / 2
_PASS_SECONDS = 2 * _WEIGHTS / _BYTES_A_SECOND  # every pass reads every weight
_TOKEN_SECONDS = 2 * _WEIGHTS / _FLOPS
_KV_SECONDS = 57_344 / _BYTES_A_SECOND
_UPDATE_SECONDS = 28 * _WEIGHTS / _BYTES_A_SECOND  # Adam reads four float32 values a weight, and writes three
_EVALUATIONS_TO_THE_CAP = 50


def spent_tokens(row: Row) -> int:
    """The tokens that a step generated, trained on, replayed, and had the policy or a teacher read."""
    kinds = ("generated", "trained", "supervised", "replayed")
    return sum(row.get(f"tokens/{kind}", 0) for kind in kinds) + _read(row)


def modelled_seconds(row: Row) -> float:
    """How long the step's counted work would take on the modelled accelerator, with nothing overlapped."""
    forward_only = row.get("decode/tokens", 0) + row.get("microbatches/forward_tokens", 0) + _read(row)
    return (
        _PASS_SECONDS * row.get("decode/steps", 0)
        + _TOKEN_SECONDS * (forward_only + 3 * row.get("microbatches/tokens", 0))
        + _KV_SECONDS * row.get("decode/kv_tokens", 0)
        + _UPDATE_SECONDS * row.get("updates", 0)
    )


def teacher_tokens(row: Row) -> int:
    return _counted(row, "/teacher_tokens")


def _read(row: Row) -> int:
    return _counted(row, "/probed_tokens") + teacher_tokens(row)


def _counted(row: Row, ending: str) -> int:
    """The sum over transforms. Evaluation is not charged, and a running total is no further cost."""
    names = (name for name in row if name.endswith(ending) and not name.startswith(("eval/", "total/")))
    return sum(row[name] for name in names)


@dataclasses.dataclass(frozen=True)
class Goal:
    """A held-out accuracy to reach, and the most tokens to spend on it. Either may be left open."""

    target: float | None = None
    cap: float | None = None

    def __post_init__(self) -> None:
        require(
            self.target is None or (isinstance(self.target, numbers.Real) and 0 < self.target <= 1),
            f"The target is a held-out accuracy above 0 and at most 1, such as 0.8, not {self.target!r}.",
        )
        require(
            self.cap is None or (isinstance(self.cap, numbers.Real) and 1 <= self.cap < math.inf),
            f"The cap is a number of tokens, such as 2e6, not {self.cap!r}.",
        )

    def wants_evaluation(self, spent_before: int, spent: int) -> bool:
        """Evaluating by tokens gives small and large steps the same number of chances to reach the target."""
        if self.cap is None:
            return False
        before, after = (each * _EVALUATIONS_TO_THE_CAP // self.cap for each in (spent_before, spent))
        return after > before or spent >= self.cap

    def ends(self, row: Row, spent: int) -> bool:
        """Whether a run is over after this complete line, with so many tokens spent in all."""
        if "eval/accuracy" not in row:
            return False
        return row["eval/accuracy"] >= (self.target or math.inf) or spent >= (self.cap or math.inf)
