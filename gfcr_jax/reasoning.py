"""Tells a model's reasoning from its answer, also when the prompt wrote the opening `<think>`."""

import re
from collections.abc import Mapping
from typing import Any

OPENING, CLOSING = "<think>", "</think>"
_ANSWER_MARKS = r"\\boxed|####|<answer>|</think>|(?i:answer(?: is|\W*:))|答案[是为:\uff1a]"
# A prompt may only speak of the tag. One that it writes for the model starts a line, a sentence or a turn,
# and no other turn follows it.
_BEFORE_A_TURN = re.compile(r"(?:^|[\n.?!>\]]|\b(?:assistant|model|answer|response|solution|a):) *\Z", re.I)
_ANOTHER_TURN = re.compile(
    r"<[|\uff5c][^<>\s]+>|</\w+>|<\w+_of_turn>|\[/?INST\]|\b(?:user|human|assistant|question|problem|q):",
    re.I,
)


class Completion(str):
    """A completion's text, with what only its prompt can show. To a user's function it is just the text."""

    in_reasoning: bool = False
    """Whether it starts inside a reasoning block."""

    @classmethod
    def of(cls, text: str, *, in_reasoning: bool) -> "Completion":
        completion = cls(text)
        completion.in_reasoning = in_reasoning
        return completion


def with_opening(completion: str, prompt: Any = None) -> str:
    """The completion, after the `<think>` that its prompt wrote, if it never closes that.

    Args:
        prompt: Text or messages. It is read only if `completion` is not a `Completion`, which knows better.
    """
    if CLOSING in completion:
        return completion
    is_open = completion.in_reasoning if isinstance(completion, Completion) else opens_reasoning(prompt)
    return OPENING + completion if is_open else completion


def leaves_open(text: str) -> bool:
    """Whether the text has an opening tag with no closing one after it."""
    return text.rfind(OPENING) > text.rfind(CLOSING)


def opens_reasoning(prompt: Any) -> bool:
    """Whether the text, or the assistant's message that ends a chat, leaves the model in its reasoning."""
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[-1], Mapping):
        return prompt[-1].get("role") == "assistant" and leaves_open(str(prompt[-1].get("content")))
    if not (isinstance(prompt, str) and leaves_open(prompt)):
        return False
    before, _, after = prompt.rpartition(OPENING)
    return not after.strip() or bool(_BEFORE_A_TURN.search(before[-40:]) and not _ANOTHER_TURN.search(after))


def after_thinking(completion: str) -> str:
    """Returns what follows the reasoning block: nothing, if the block is never closed."""
    return with_opening(completion).rpartition(CLOSING)[2].partition(OPENING)[0]


def without_unfinished_thinking(completion: str, prompt: Any = None) -> str:
    """Returns the text up to a reasoning block that is never closed, in which a guess is no answer."""
    finished, closing, rest = with_opening(completion, prompt).rpartition(CLOSING)
    return finished + closing + rest.partition(OPENING)[0]


def answer_marks(end: str | None) -> str:
    """A regular expression for the usual ways to announce an answer, and for the text `end`."""
    return f"{_ANSWER_MARKS}|{re.escape(end)}" if end else _ANSWER_MARKS
