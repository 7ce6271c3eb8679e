"""R1-VL's rewards for the reasoning: does it mention the key steps, and is it laid out as asked?"""

import re
from collections.abc import Callable, Collection, Sequence

from gfcr_jax.errors import require, require_column
from gfcr_jax.reasoning import CLOSING, OPENING, after_thinking
from gfcr_jax.rewards._cells import is_padding, nested_cell
from gfcr_jax.rewards._reward import CORRECT, WRONG, Grade, Row, RuleReward, UnusableRowError, Verdict

_NUMBER = "{n}"
_STEP = "### Step {n}:"
_SECTIONS = ("### Image Description:", "### Rationales:", _STEP, "### The final answer is:")


def key_steps(column: str = "key_steps", *, heading: str | None = _STEP) -> RuleReward:
    r"""Returns a reward that is the share of the row's key steps that the completion mentions.

    A step is mentioned if any of its spellings is a substring, in any letter case. The paper adds 0.1 of this
    to the reward for the answer.

    Paper: "R1-VL: Learning to Reason with Multimodal Large Language Models via Step-wise Group Relative
    Policy Optimization", https://arxiv.org/abs/2503.12937

    >>> steps = [["6/3 = 2", "6 divided by 3"], "radius"]
    >>> key_steps()(completions=["### Step 1: 6 divided by 3 is 2.\n### So the radius"], key_steps=[steps])
    [0.5]

    Args:
        column: Holds a list of steps, each a text or a list of its spellings, or `{"Steps": that list}`.
        heading: Only the text from such a heading to the next line that starts with `###` is searched. `{n}`
            stands for a number. With None, the whole completion is.
    """
    require(isinstance(column, str), f"rewards.key_steps takes a column's name, not {column!r:.60}.")
    if heading is not None:
        _require_heading("rewards.key_steps", heading)
    return _KeySteps(column, None if heading is None else re.compile(_pattern(heading)))


def structure(sections: Sequence[str] = _SECTIONS) -> RuleReward:
    r"""Returns a reward that is 1 if the completion has each heading once and in order, and otherwise 0.

    Only what follows any `<think>` block is read.

    Paper: "R1-VL: Learning to Reason with Multimodal Large Language Models via Step-wise Group Relative
    Policy Optimization", https://arxiv.org/abs/2503.12937

    >>> reward = structure(["Step {n}:", "Answer:"])
    >>> reward(completions=["Step 1: a Step 2: b Answer: 4", "Step 2: b Answer: 4", "Answer: 4 Step 1: a"])
    [1.0, 0.0, 0.0]

    Args:
        sections: The headings, as exact text. One with `{n}` may repeat, and must count 1, 2, 3 and so on.
    """
    require(
        isinstance(sections, list | tuple) and sections,
        f"rewards.structure takes a list of headings, such as ['Plan:', 'Answer:'], not {sections!r:.60}.",
    )
    for heading in sections:
        _require_heading("rewards.structure", heading)
        require(
            OPENING not in heading and CLOSING not in heading,
            f"rewards.structure reads only what follows the reasoning, so it would never find {heading!r}. "
            "Require that block with rewards.format_gate.",
        )
        require(sections.count(heading) == 1, f"rewards.structure got {heading!r} twice. List it once.")
    return _Structure(tuple(sections))


def _require_heading(owner: str, heading: object) -> None:
    require(
        isinstance(heading, str) and heading.replace(_NUMBER, "").strip() and heading.count(_NUMBER) <= 1,
        f"{owner}: a heading must be text with at most one {_NUMBER}, as in {_STEP!r}, not {heading!r:.60}.",
    )


def _pattern(heading: str) -> str:
    # The bound keeps the search linear in a long run of digits.
    return r"\d{1,9}".join(map(re.escape, heading.split(_NUMBER)))


class _KeySteps(RuleReward):
    only_shapes = True

    def __init__(self, column: str, heading: re.Pattern[str] | None) -> None:
        self.__name__ = "key_steps"
        self._column = column
        self._heading = heading

    def check_setup(self, column_names: Collection[str]) -> None:
        require_column("rewards.key_steps", self._column, list(column_names))

    def row_check(self) -> Callable[[Row], object]:
        return self._steps

    def verify(self, row: Row, completion: str) -> Verdict:
        steps = self._steps(row)
        if self._heading:
            bodies = self._heading.split(completion)[1:]
            completion = "\n".join(body.partition("\n###")[0] for body in bodies)
        text = completion.lower()
        mentioned = sum(any(spelling in text for spelling in step) for step in steps)
        if 0 < mentioned < len(steps):
            return Verdict(mentioned / len(steps), Grade.PARTIAL, f"{mentioned} of {len(steps)} steps")
        return CORRECT if mentioned else WRONG

    def _steps(self, row: Row) -> list[list[str]]:
        """Each step's spellings, in lower case."""
        cell = nested_cell(row, self._column)
        steps = cell.get("Steps") if isinstance(cell, dict) else cell
        if not isinstance(steps, list) or not steps:
            raise UnusableRowError(f"its `{self._column}` is {cell!r:.60}, which lists no steps")
        return [self._spellings(step) for step in steps]

    def _spellings(self, step: object) -> list[str]:
        given = [each for each in (step if isinstance(step, list) else [step]) if not is_padding(each)]
        # Every text contains a blank, so that is no spelling.
        spellings = [str(each).lower() for each in given if str(each).strip()]
        if not spellings or any(type(each) in (bool, list, dict) for each in given):
            raise UnusableRowError(
                f"the step {step!r:.60} in its `{self._column}` is not a text or a list of texts"
            )
        return spellings


class _Structure(RuleReward):
    names_columns = False

    def __init__(self, sections: tuple[str, ...]) -> None:
        self.__name__ = "structure"
        self._sections = sections
        # Longest first, so that "Answer" is not found in place of "Answer check".
        longest_first = sorted(sections, key=len, reverse=True)
        self._any_heading = re.compile("|".join(map(_pattern, longest_first)))

    def verify(self, row: Row, completion: str) -> Verdict:
        found = (match[0] for match in self._any_heading.finditer(after_thinking(completion)))
        heading = next(found, None)
        for section in self._sections:
            count = 0
            while heading == (expected := section.replace(_NUMBER, str(count + 1))):
                heading, count = next(found, None), count + 1
                if _NUMBER not in section:
                    break
            if not count:
                instead = "is missing" if heading is None else f"should come before {heading!r}"
                return Verdict(0.0, Grade.BAD_FORMAT, f"{expected!r} {instead}")
        return CORRECT if heading is None else Verdict(0.0, Grade.BAD_FORMAT, f"{heading!r} is out of place")
