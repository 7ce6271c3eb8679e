"""Tells whether a proposed prompt is really new."""

import re
import unicodedata
from typing import Any

from gfcr_jax.core import Host
from gfcr_jax.rewards import message_text

# Thai, Lao, kana and Chinese characters. These have no spaces, so each character counts as a word.
_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|[^\s.,;:!?'\"`$\u3001\u3002\u2018\u2019\u201c\u201d]")


class Novelty:
    """The held-out and the training prompts, compared without regard to case, spacing or punctuation."""

    def __init__(self, host: Host):
        self._held_out = {words for prompt in host.held_out() for words in _requests(prompt)}
        self._in_data = {hash(_whole(row["prompt"])) for row in host.all_rows()}

    def refusal(self, prompt: Any) -> str | None:
        """Returns "held_out", "in_data", or None for a new prompt."""
        whole, requests = _whole(prompt), _requests(prompt)
        # Test containment in both directions, because only one of the two may be inside a template.
        if any(held in whole or any(request in held for request in requests) for held in self._held_out):
            return "held_out"
        return "in_data" if hash(whole) in self._in_data else None


def _requests(prompt: Any) -> list[str]:
    """What the prompt asks: its last user message. Earlier ones may be examples that every prompt has."""
    texts = [prompt] if isinstance(prompt, str) else [message_text(m) for m in prompt if m["role"] == "user"]
    return [words for words in map(_words, texts[-1:]) if words.strip()]


def _whole(prompt: Any) -> str:
    return _words(prompt if isinstance(prompt, str) else " ".join(map(message_text, prompt)))


def _words(text: str) -> str:
    """Words and operators, with spaces around each, so that "2 + 2" is not found in "12 + 23"."""
    words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    return f" {' '.join(words)} "
