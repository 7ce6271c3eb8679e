"""Stop strings as text: which values are allowed, and where a turn that one ended is cut."""

import os
from collections.abc import Sequence
from typing import Any

from gfcr_jax._errors import require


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
    return tuple(dict.fromkeys(strings))


def turn_texts(tokenizer: Any, turns: Sequence[Sequence[int]], stop: Sequence[str]) -> list[str]:
    """The text of each of the model's turns, without what its last token wrote past a stop string."""
    texts = tokenizer.decode(turns)
    for index, (text, tokens) in enumerate(zip(texts, turns, strict=True)):
        present = [string for string in stop if string in text]
        if not present:
            continue
        # A string that ends before the last token was forced on the model, and did not stop it.
        earlier = len(os.path.commonprefix([text, *tokenizer.decode([tokens[:-1]])]))  # noqa: RUF071
        starts = {string: text.find(string, max(earlier + 1 - len(string), 0)) for string in present}
        end = min((start + len(string) for string, start in starts.items() if start >= 0), default=None)
        texts[index] = text[:end]
    return texts
