"""The code reward: does the completion's program pass the row's tests?"""

import re
import textwrap
from collections.abc import Callable, Collection

from gfcr_jax.errors import UserError
from gfcr_jax.reasoning import after_thinking
from gfcr_jax.rewards._code_asserts import failure, run_asserts
from gfcr_jax.rewards._code_match import same_output
from gfcr_jax.rewards._code_task import TEST_COLUMNS, AssertTask, StdioTask, read_task
from gfcr_jax.rewards._fences import answer_text, fenced_blocks
from gfcr_jax.rewards._reward import (
    CORRECT,
    NO_ANSWER,
    Grade,
    Reward,
    Row,
    RuleReward,
    Verdict,
    require_positive,
)
from gfcr_jax.rewards._sandbox import MIN_MEMORY_MB, Outcome, choose_isolation, run_python

_NOT_A_DEFINITION = re.compile(r"^(?!import |from |def |class |[@#)\s]|$)", re.MULTILINE)


def code(
    *,
    partial_credit: bool = False,
    timeout: float = 10.0,
    memory_mb: int = 1024,
    allow_unisolated: bool = False,
) -> Reward:
    """Returns a reward that is 1 if the completion's Python program passes all of the row's tests.

    Args:
        partial_credit: Give the fraction of tests passed.
        timeout: Seconds for all of a row's asserts, or for each stdin/stdout case.
        memory_mb: The program's limit on address space, in MiB.
        allow_unisolated: Run programs even where they cannot be kept from your files and network.
    """
    require_positive("code", timeout=timeout, memory_mb=memory_mb)
    if memory_mb < MIN_MEMORY_MB:
        raise UserError(f"Python cannot start in memory_mb={memory_mb}. Give at least {MIN_MEMORY_MB}.")
    return Code(partial_credit, timeout, memory_mb, allow_unisolated)


class Code(RuleReward):
    """The reward that `code` returns."""

    can_vote = False

    def __init__(self, partial_credit: bool, timeout: float, memory_mb: int, allow_unisolated: bool) -> None:
        self.__name__ = "code"
        self._partial_credit = partial_credit
        self._timeout = timeout
        self._memory_mb = memory_mb
        self._allow_unisolated = allow_unisolated

    def check_setup(self, column_names: Collection[str]) -> None:
        if not any(column in column_names for column in TEST_COLUMNS):
            raise UserError(
                f"The code reward needs tests, but the columns are: {', '.join(column_names)}. Add `tests`: "
                'a list of asserts, or of {"input": ..., "output": ...} cases.'
            )
        choose_isolation(self._allow_unisolated)

    def row_check(self) -> Callable[[Row], object]:
        return read_task

    def verify(self, row: Row, completion: str) -> Verdict:
        task = read_task(row)
        program = program_in(completion, task)
        if not program.strip():
            return NO_ANSWER
        verdicts = self.run_tests(program, task)
        total = len(task.tests if isinstance(task, AssertTask) else task.cases)
        failures = [verdict for verdict in verdicts if verdict != CORRECT]
        if not failures:
            return CORRECT
        if failures[-1].status is Grade.TIMEOUT:
            return failures[-1]
        passed = len(verdicts) - len(failures)
        if self._partial_credit and passed:
            return Verdict(passed / total, Grade.PARTIAL, f"passed {passed} of {total} tests")
        return failures[0]

    def run_tests(self, program: str, task: AssertTask | StdioTask) -> list[Verdict]:
        """Returns a verdict for each test that ran, or one for the program if it did not finish."""
        if isinstance(task, AssertTask):
            return run_asserts(program, task, not self._partial_credit, self.run)
        return self._run_cases(program, task)

    def run(self, source: str, stdin: str, paired: bool = False) -> Outcome:
        return run_python(
            source,
            stdin=stdin,
            isolation=choose_isolation(self._allow_unisolated),
            timeout=self._timeout,
            memory_mb=self._memory_mb,
            paired=paired,
        )

    def _run_cases(self, program: str, task: StdioTask) -> list[Verdict]:
        verdicts = []
        for number, (given, expected) in enumerate(task.cases, 1):
            outcome = self.run(program, given)
            if outcome.error:
                verdicts.append(failure(outcome))
            elif same_output(outcome.stdout, expected):
                verdicts.append(CORRECT)
            else:
                verdicts.append(Verdict(0.0, Grade.WRONG, f"test {number} failed"))
            if outcome.timed_out or (verdicts[-1] != CORRECT and not self._partial_credit):
                break
        return verdicts


def program_in(completion: str, task: AssertTask | StdioTask) -> str:
    """Returns the program in a reply: bare, fenced, or only the body of the prompt's function."""
    text = answer_text(after_thinking(completion))
    blocks = [block for block in fenced_blocks(text) if block.code.strip()]
    labelled = [block.code for block in blocks if block.language.startswith("py")]
    candidates = [block.code for block in blocks if block.language.startswith("py") or not block.language]
    # A base model may write on from the prompt, and then close a fence that the prompt opened.
    unfenced = re.split(r"^```", text, maxsplit=1, flags=re.MULTILINE)[0]
    if isinstance(task, StdioTask):
        reading = [code for code in candidates if re.search(r"\binput\b.?\)|\binput\(|stdin|open\(0", code)]
        program = textwrap.dedent((reading or labelled or candidates or [unfenced])[-1])
        # /dev/stdin is a link into /proc, which the sandbox leaves out.
        return re.sub(r"""\bopen\((["'])/dev/stdin\1""", "open(0", program)

    names = "|".join(map(re.escape, task.entry_points))
    definition = re.compile(rf"^[ \t]*(?:def|class) +(?:{names})\b|^(?:{names}) *=", re.MULTILINE)
    defining = [index for index, code in enumerate(candidates) if definition.search(code)]
    if defining:
        # Other blocks are mostly examples of use, but imports and helpers may have a block of their own.
        helpers = [
            code
            for code in candidates[: defining[-1]]
            if re.match(r"\s*(?:import|from|def|class) ", code)
            and not definition.search(code)
            and not _NOT_A_DEFINITION.search(code)
        ]
        return "\n".join([*helpers, _dedent(candidates[defining[-1]])])
    if definition.search(unfenced):
        return _dedent(unfenced)
    if task.starter and re.match(r"\s*?^[ \t]+\S", code := (labelled or candidates or [unfenced])[-1], re.M):
        return f"{task.starter.rstrip()}\n{code}"
    continues_prompt = (
        task.stub and unfenced.strip() and unfenced.lstrip("\n")[0] in " \t" and "return" in unfenced
    )
    body = unfenced if continues_prompt else (labelled or candidates or [unfenced])[-1]
    return _complete(task.stub, body) if task.stub and body.strip() else body


def _dedent(code: str) -> str:
    # Only where the whole is indented, since `dedent` also changes blank lines inside strings.
    first_line_only = code.lstrip(" ") if re.match(r" (?:def|import|from|class) ", code) else code
    return (
        textwrap.dedent(first_line_only) if first_line_only.lstrip("\r\n")[:1].isspace() else first_line_only
    )


def _complete(stub: str, body: str) -> str:
    """Appends a body to the prompt's function, restoring indentation that the reply lacks."""
    first, _, rest = body.lstrip("\r\n").partition("\n")
    if not first[:1].isspace():
        following = re.search(r"^([ \t]*)\S", rest, re.MULTILINE)
        depth = len(following[1]) if following else 0
        opens_block = first.partition("#")[0].rstrip().endswith((":", "(", "[", "{", ",", "\\"))
        # Stripping a reply takes the indentation of its first line only.
        stripped = depth >= (5 if opens_block else 4) and not re.search(r"^\S", rest, re.MULTILINE)
        body = f"    {first}\n{rest}" if stripped else textwrap.indent(body, "    ")
    return f"{stub.rstrip()}\n{body}"
