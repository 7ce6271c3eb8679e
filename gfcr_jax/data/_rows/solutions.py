"""Finds what a row has for the model to imitate: a column's text, or the assistant's turns of a chat."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gfcr_jax.data._rows.columns import CONVERSATION_NAMES, fold, look_up
from gfcr_jax.data._rows.reader import ORIGINAL_ANSWER
from gfcr_jax.data._values import Prompt, as_answer, as_prompt, is_empty, to_plain
from gfcr_jax.errors import UserError, require

Message = dict[str, Any]
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Solution(NamedTuple):
    prompt: Prompt
    """The row's own, unless that holds earlier turns of the solution."""
    messages: list[Message]
    """What follows it. The first and the last are the assistant's."""


def find_solution(row: Mapping[str, Any], column: str | None, *, keeps_prompt: bool) -> Solution | None:
    """The row's solution, if it has one. With no `column` it is in `completion`, or else in `messages`.

    Args:
        keeps_prompt: Whether the user chose or wrote the row's prompt, so that nothing may replace it.
    """
    for name in [column] if column else ("completion", *CONVERSATION_NAMES):
        if is_empty(value := _cell(row, name)):
            continue
        messages = _as_messages(value, name)
        for role in (message["role"] for message in messages):
            require(role in _ROLES, f"a message in {name!r} has the role {role!r}. Use {', '.join(_ROLES)}.")
        if messages[0]["role"] == "assistant" and fold(name) not in CONVERSATION_NAMES:
            return Solution(row["prompt"], _up_to_last_reply(messages))
        opening = _before_first_reply(messages)
        if not (rest := _up_to_last_reply(messages[len(opening) :])):
            return None
        if keeps_prompt and row["prompt"] != messages[: len(row["prompt"])]:
            return Solution(row["prompt"], rest[-1:])
        return Solution(opening, rest)
    return None


def _cell(row: Mapping[str, Any], name: str) -> Any:
    """The column as the file has it. The reader has put the gold answer in the place of `answer`."""
    if name == "answer" and not is_empty(row.get(ORIGINAL_ANSWER)):
        return row[ORIGINAL_ANSWER]
    keys = [name] if name in row else [key for key in row if fold(key) == fold(name)]
    return row[keys[0]] if keys else look_up(row, tuple(name.split(".")))


def _as_messages(value: Any, column: str) -> list[Message]:
    value = to_plain(value)
    try:
        is_chat = isinstance(value, list | tuple) and all(isinstance(each, Mapping) for each in value)
        read = as_prompt(value if is_chat or isinstance(value, str) else _one_text(value))
    except UserError as error:
        raise UserError(str(error).replace("the prompt", f"the column {column!r}")) from None
    return [{"role": "assistant", "content": read}] if isinstance(read, str) else read


def _one_text(value: Any) -> str | None:
    if isinstance(value, list | tuple) and len(value) > 1:
        raise UserError(f"the prompt holds a list of {len(value)} solutions. Give each a row of its own.")
    return as_answer(value)


def _before_first_reply(messages: list[Message]) -> list[Message]:
    """A greeting that comes before the user's first message is no reply."""
    roles = [message["role"] for message in messages]
    asked = roles.index("user") if "user" in roles else 0
    return messages[: next((at for at in range(asked + 1, len(roles)) if roles[at] == "assistant"), None)]


def _up_to_last_reply(messages: list[Message]) -> list[Message]:
    ends = [at + 1 for at, message in enumerate(messages) if message["role"] == "assistant"]
    return messages[: max(ends, default=0)]
