"""Stop strings as text: which values are allowed, and where a turn that one ended is cut."""

import os
from collections.abc import Sequence
from typing import Any

from gfcr_jax.errors import require


def checked_stop(value: Any, setting: str = "sampling.stop") -> tuple[str, ...]:
    """The distinct stop strings in a setting, which is None, one string or a list of strings."""
    strings = [value] if isinstance(value, str) else [] if value is None else value
    require(
        isinstance(strings, list | tuple) and all(isinstance(string, str) for string in strings),
        f'{setting} must be a list of strings, such as ["</answer>"], not {value!r:.80}.',
    )
    for string in strings:
        require(string, f"{setting} holds an empty string, which would end every completion. Remove it.")
        require(
            string.encode(errors="replace").decode() == string,
            f"{setting} holds {string!a}, which has half of a surrogate pair. Write the character itself.",
        )
        require(
            "\b" not in string and "\f" not in string,
            f"{setting} holds {string!r}, in which \\b or \\f became a control character. Double the "
            "backslash, as in '\\\\boxed'.",
        )
    return tuple(dict.fromkeys(strings))


def cut_at_stop(text: str, tokens: Sequence[int], stop: Sequence[str], tokenizer: Any) -> str:
    """`text`, which ends with the turn `tokens`, without what the last of them wrote past a stop string."""
    if not any(string in text for string in stop):
        return text
    turn, without_last = tokenizer.decode([tokens, tokens[:-1]])
    # A string that ends before the last token was forced on the model, and did not stop it.
    earlier = len(os.path.commonprefix([turn, without_last]))  # noqa: RUF071
    starts = {string: turn.find(string, max(earlier + 1 - len(string), 0)) for string in stop}
    end = min((start + len(string) for string, start in starts.items() if start >= 0), default=len(turn))
    return text.removesuffix(turn[end:]) if text.endswith(turn) else text
