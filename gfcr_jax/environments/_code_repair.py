"""Generate, run, repair: the model sees why its program failed, and tries again."""

from collections.abc import Callable
from typing import Any

from gfcr_jax import rewards
from gfcr_jax.environments._protocol import CountedReply, Environment, Reply
from gfcr_jax.errors import require
from gfcr_jax.sandbox import choose_isolation, one_core, require_limits

_REQUEST = "Reply with the whole program in one ```python block."


def code_repair(
    *, shown: float = 0.5, timeout: float = 10.0, memory_mb: int = 1024, allow_unisolated: bool = False
) -> Callable[[], Environment]:
    """Returns a factory of environments that run the model's program and show it the first failure.

    Feedback comes from the row's first tests only, and the episode ends when those pass. Its reward is then 1
    if the rest pass too, so fitting the program to the feedback earns nothing. A row with a single test gets
    the error, but never the test's text or its expected result, unless `shown` is 1.

    Args:
        shown: The share of a row's tests that give feedback, rounded down but at least one test.
        timeout: Seconds for a row's asserts, or for each stdin/stdout case.
        memory_mb: The program's limit on address space, in MiB.
        allow_unisolated: Run programs even where they cannot be kept from your files and network.
    """
    require_limits("code_repair", shown=shown, timeout=timeout, memory_mb=memory_mb)
    require(shown <= 1, f"code_repair: shown is a share of the tests, so at most 1, not {shown}.")
    code = rewards.code(timeout=timeout, memory_mb=memory_mb, allow_unisolated=allow_unisolated)

    def make() -> Environment:
        choose_isolation(allow_unisolated, "code_repair(allow_unisolated=True)")
        return _Repair(code, shown)

    vars(make)["stateless"] = True  # every turn holds a whole program
    return make


class _Repair:
    def __init__(self, code: Any, shown: float):
        self._code = code
        self._shown = shown
        self._row: dict[str, Any] = {}

    def reset(self, row: dict[str, Any]) -> None:
        self._code.check_setup(row)
        self._row = row

    def step(self, action: str) -> Reply:
        try:
            with one_core():
                reward, status, feedback = self._code.review(self._row, action, self._shown)
        except rewards.UnusableRowError:  # As for the code reward, a few unusable rows do not stop a run.
            return CountedReply("", done=True, errors=1)
        if not feedback:
            return Reply("", reward=reward, done=True)
        gap = " " if status == "no_answer" else "\n\n"
        return CountedReply(f"{feedback}{gap}{_REQUEST}", timeouts=int(status == "timeout"))

    def close(self) -> None:
        self._row = {}
