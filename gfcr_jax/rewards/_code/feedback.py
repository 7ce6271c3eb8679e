"""Tells a model why its program failed, without giving away the tests that decide its reward."""

import dataclasses

from gfcr_jax.rewards._code.program import program_in
from gfcr_jax.rewards._code.reward import Code
from gfcr_jax.rewards._code.task import AssertTask, StdioTask, Task, read_task
from gfcr_jax.rewards._reward import CORRECT, WRONG, Grade, Row, UnusableRowError, Verdict


def review_program(code: Code, row: Row, completion: str, shown: float) -> Verdict:
    """Runs the completion's program against the row's first tests, a share `shown` of them.

    If one fails, the verdict's `detail` is the feedback. If all pass, there is no `detail`, and the reward
    says whether the other tests pass too. An unusable row gives the reward None.
    """
    try:
        task = read_task(row)
        program = program_in(completion, task)
        if not program.strip():
            return Verdict(0.0, Grade.NO_ANSWER, "There is no program in your reply.")
        total = len(task.tests)
        count = max(1, int(total * shown))
        *passed, verdict = code.run_tests(program, _first(task, count))
        if verdict == CORRECT:
            # From the start again, because an assert may rely on what the earlier ones did.
            return CORRECT if count == total or code.run_tests(program, task)[-1] == CORRECT else WRONG
    except UnusableRowError:
        return Verdict(None, Grade.UNSCORABLE)
    is_wrong = verdict.status is Grade.WRONG
    lines = ["The program failed a test." if is_wrong else f"The program stopped: {verdict.detail}"]
    may_quote = count < total or shown == 1
    if may_quote and isinstance(task, StdioTask):
        given, expected = task.tests[len(passed)]
        lines += ["Input:", given.strip(), "Expected output:", expected.strip()]
        if is_wrong:
            lines += ["Its output:", code.run(program, given).stdout.strip()]
    # Asserts share one time limit, so which of them ran over is unknown.
    elif may_quote and isinstance(task, AssertTask) and verdict.status is not Grade.TIMEOUT:
        lines += ["Test:", task.tests[len(passed)].strip()]
    return verdict._replace(detail="\n".join(lines))


def _first(task: Task, count: int) -> Task:
    if isinstance(task, AssertTask):
        return dataclasses.replace(task, tests=task.tests[:count])
    return StdioTask(task.tests[:count])
