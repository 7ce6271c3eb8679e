"""Brings a prompt or an answer into its one standard form. Callers add the file and row to errors."""

import ast
import json
import math
import re
import reprlib
import warnings
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from gfcr_jax.data._limits import MAX_LITERAL_CHARACTERS, TOO_DEEP, check_json_text, check_row
from gfcr_jax.data._media import media_in_message
from gfcr_jax.errors import UserError

Prompt = str | list[dict[str, Any]]

_CHAT_AS_TEXT = re.compile(
    r"""\s*\[\s*\{\s*["']((role|content)["']\s*:|from["']\s*:\s*["'](system|human|user)["'])"""
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_MAX_PLAIN_EXPONENT = 400


def is_missing(value: Any) -> bool:
    """Whether a cell is empty: None, blank text, or the NaN that pandas writes."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_empty(value: Any) -> bool:
    """Like `is_missing`, and also for a list with no items."""
    if isinstance(value, str):
        return not value.strip()
    value = to_plain(value)
    return is_missing(value) or (isinstance(value, list | tuple) and not value)


def to_plain(value: Any) -> Any:
    """Turns a NumPy array or scalar into Python's own types."""
    return value.tolist() if hasattr(value, "tolist") else value


def parse_nested(text: str) -> Any:
    """Reads a list or dict that was saved in a text cell, as JSON or as Python prints it; else None."""
    text = text.strip()
    if not text.startswith(("[", "{")):
        return None
    check_json_text(text)
    try:
        value = json.loads(text)
    except RecursionError:
        raise UserError(TOO_DEEP) from None
    except ValueError:
        value = _parse_literal(text)
    check_row(value)
    return value


def _parse_literal(text: str) -> Any:
    if len(text) > MAX_LITERAL_CHARACTERS:
        raise UserError(
            f"a cell holds a list or dict that is not JSON, and is over the limit of "
            f"{MAX_LITERAL_CHARACTERS:,} characters for that. Write it as JSON."
        )
    try:
        with warnings.catch_warnings(action="ignore"):  # Python's remarks on escapes are about source code
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
        return None


def is_chat_as_text(text: str) -> bool:
    return bool(_CHAT_AS_TEXT.match(text))


def as_prompt(value: Any) -> Prompt:
    """Returns text, or a list of messages that each have a text `role` and `content`."""
    value = to_plain(value)
    if isinstance(value, str):
        if not is_chat_as_text(value):
            return _checked_text(value)
        value = parse_nested(value)
        if value is None:
            raise UserError(
                "the prompt looks like a list of messages but is not valid JSON. Write it as JSON."
            )
    if isinstance(value, list | tuple) and value and all(isinstance(item, Mapping) for item in value):
        return [_as_message(message, number) for number, message in enumerate(value, 1)]
    raise UserError(
        f'the prompt is {_shown(value)}. Write it as text, or as messages with "role" and "content".'
    )


def _as_message(original: Mapping[str, Any], number: int) -> dict[str, Any]:
    # Parquet gives every message every key, and chat templates test whether a key is there.
    message = {key: value for key, value in original.items() if value is not None}
    if "role" not in message and isinstance(message.get("from"), str) and "value" in message:
        speaker = message.pop("from")
        message.update(role=_SHAREGPT_ROLES.get(speaker, speaker), content=message.pop("value"))
    if kind := media_in_message(message):
        raise UserError(
            f"message {number} of the prompt holds more than text: {kind}, which the model would not get. "
            "Leave out such rows, or remove that part if the text is enough to solve them."
        )
    role = message.get("role")
    content = to_plain(message.get("content", "" if "tool_calls" in message else None))
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise UserError(f"message {number} of the prompt holds more than text. Keep only its text.")
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise UserError(
            f'message {number} of the prompt is {_shown(original)}. Give it a "role" and a "content", '
            "both text."
        )
    # Templates compare roles with lower-case names, and some skip a message whose role matches none.
    return {**message, "role": role.strip().lower(), "content": _checked_text(content)}


def _shown(value: Any) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:
        return "a number of thousands of digits"


def _checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"the prompt holds half of a Unicode surrogate pair ({text[error.start]!r}). Remove it."
        ) from None
    return text


def exact_number(literal: str) -> Decimal | str:
    """Reads a JSON number without rounding it."""
    try:
        return Decimal(literal)
    except ArithmeticError:  # an exponent of 19 digits or more
        return literal


def as_answer(value: Any) -> str | None:
    """Returns the answer as text, with a number's digits unchanged; None when there is no answer."""
    value = to_plain(value)
    if is_empty(value):
        return None
    if isinstance(value, str):
        return value
    if isinstance(value, float | Decimal):
        # A maths verifier would read 1e-07 as e minus 7.
        number = Decimal(str(value))
        return format(number, "f") if abs(number.adjusted()) <= _MAX_PLAIN_EXPONENT else str(number)
    if isinstance(value, list | tuple) and len(value) == 1:
        return as_answer(value[0])
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise UserError("the answer is binary data. Store it as text.") from None
    try:
        if isinstance(value, bool | list | tuple | dict):
            return json.dumps(value, ensure_ascii=False, default=to_json_value)
        return str(value)
    except (TypeError, ValueError) as error:  # a key that JSON cannot have, or thousands of digits
        raise UserError(f"the answer cannot be written as text ({error}). Store it as text.") from None


def to_json_value(value: Any) -> Any:
    """Stands in for a value that JSON has no type for, the same way in every process."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, Mapping):
        return dict(value)
    if callable(value) and hasattr(value, "__qualname__"):
        return value.__qualname__
    return re.sub(r" at 0x[0-9a-f]+>", ">", str(value))
