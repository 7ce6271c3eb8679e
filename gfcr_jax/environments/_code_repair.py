"""Generate, run, repair: the model sees why its program failed, and tries again."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from gfcr_jax.environments._protocol import CountedReply, Environment, Reply, require_positive
from gfcr_jax.environments._python import check_limits
from gfcr_jax.environments._threads import one_core
from gfcr_jax.errors import require
from gfcr_jax.rewards import (
    CORRECT,
    AssertTask,
    Code,
    Grade,
    StdioTask,
    UnusableRowError,
    Verdict,
    choose_isolation,
    program_in,
    read_task,
)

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
    check_limits("code_repair", timeout, memory_mb)
    require_positive("code_repair", shown=shown)
    require(shown <= 1, f"code_repair: shown is a share of the tests, so at most 1, not {shown}.")
    code = Code(False, timeout, memory_mb, allow_unisolated)

    def make() -> Environment:
        choose_isolation(allow_unisolated, "code_repair(allow_unisolated=True)")
        return _Repair(code, shown)

    vars(make)["stateless"] = True  # every turn holds a whole program
    return make


class _Repair:
    def __init__(self, code: Code, shown: float):
        self._code = code
        self._shown = shown
        self._task: AssertTask | StdioTask | None = None

    def reset(self, row: dict[str, Any]) -> None:
        self._code.check_setup(row)
        try:
            self._task = read_task(row)
        except UnusableRowError:
            self._task = None  # As for the code reward, a few such rows do not stop a run.

    def step(self, action: str) -> Reply:
        # Imports that fail show only when the tests are run.
        with contextlib.suppress(UnusableRowError):
            if self._task is not None:
                return self._try(action, self._task)
        return CountedReply("", done=True, errors=1)

    def _try(self, action: str, task: AssertTask | StdioTask) -> Reply:
        program = program_in(action, task)
        if not program.strip():
            return Reply(f"There is no program in your reply. {_REQUEST}")
        total = len(task.tests if isinstance(task, AssertTask) else task.cases)
        count = max(1, int(total * self._shown))
        with one_core():
            verdicts = self._code.run_tests(program, _first(task, count))
            if verdicts[-1] == CORRECT:
                # From the start again, because an assert may rely on what the earlier ones did.
                passes = count == total or self._code.run_tests(program, task)[-1] == CORRECT
                return Reply("", reward=float(passes), done=True)
            may_quote = count < total or self._shown == 1
            feedback = self._feedback(program, task, verdicts, may_quote)
        return CountedReply(f"{feedback}\n\n{_REQUEST}", timeouts=int(verdicts[-1].status is Grade.TIMEOUT))

    def close(self) -> None:
        self._task = None

    def _feedback(
        self, program: str, task: AssertTask | StdioTask, verdicts: list[Verdict], may_quote: bool
    ) -> str:
        verdict, index = verdicts[-1], len(verdicts) - 1
        is_wrong = verdict.status is Grade.WRONG
        lines = ["The program failed a test." if is_wrong else f"The program stopped: {verdict.detail}"]
        if may_quote and isinstance(task, StdioTask):
            given, expected = task.cases[index]
            lines += ["Input:", given.strip(), "Expected output:", expected.strip()]
            if is_wrong:
                lines += ["Its output:", self._code.run(program, given).stdout.strip()]
        # Asserts share one time limit, so which of them ran over is unknown.
        elif may_quote and isinstance(task, AssertTask) and verdict.status is not Grade.TIMEOUT:
            lines += ["Test:", task.tests[index].strip()]
        return "\n".join(lines)


def _first(task: AssertTask | StdioTask, count: int) -> AssertTask | StdioTask:
    if isinstance(task, AssertTask):
        return dataclasses.replace(task, tests=task.tests[:count])
    return StdioTask(task.cases[:count])
