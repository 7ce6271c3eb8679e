"""Finds what a row has for the model to imitate: a column's text, or the assistant's turns of a chat."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gfcr_jax.data._rows.columns import CONVERSATION_NAMES, fold, look_up
from gfcr_jax.data._values import Prompt, as_answer, as_prompt, is_empty, to_plain
from gfcr_jax.errors import UserError

Message = dict[str, Any]


class Solution(NamedTuple):
    prompt: Prompt
    """The row's own, unless that holds earlier turns of the solution."""
    messages: list[Message]
    """What follows it. The first and the last are the assistant's."""


def find_solution(row: Mapping[str, Any], column: str | None) -> Solution | None:
    """The row's solution, if it has one. With no `column` it is in `completion`, or else in `messages`."""
    for name in [column] if column else ("completion", *CONVERSATION_NAMES):
        keys = [name] if name in row else [key for key in row if fold(key) == fold(name)]
        value = row[keys[0]] if keys else look_up(row, tuple(name.split(".")))
        if is_empty(value):
            continue
        messages = _as_messages(value, name)
        if messages[0]["role"] == "assistant" and fold(name) not in CONVERSATION_NAMES:
            return Solution(row["prompt"], _up_to_last_reply(messages))
        return _from_conversation(row["prompt"], messages)
    return None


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


def _from_conversation(prompt: Prompt, messages: list[Message]) -> Solution | None:
    opening = _before_first_reply(messages)
    rest = _up_to_last_reply(messages[len(opening) :])
    if not rest:
        return None
    if not isinstance(prompt, str):
        return Solution(_before_first_reply(prompt), rest)
    # Many data sets repeat the first message as `prompt`. Any other text came from a template.
    is_copy = any(message["content"].strip() == prompt.strip() for message in opening)
    return Solution(opening if is_copy else prompt, rest)


def _before_first_reply(messages: list[Message]) -> list[Message]:
    """A greeting that comes before the user's first message is no reply."""
    roles = [message["role"] for message in messages]
    asked = roles.index("user") if "user" in roles else 0
    return messages[: next((at for at in range(asked + 1, len(roles)) if roles[at] == "assistant"), None)]


def _up_to_last_reply(messages: list[Message]) -> list[Message]:
    ends = [at + 1 for at, message in enumerate(messages) if message["role"] == "assistant"]
    return messages[: max(ends, default=0)]
