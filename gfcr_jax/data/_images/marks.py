"""How a prompt's text says where its images are.

A mark such as `<image:0f3a...>` names an image by a digest of its pixels. So a prompt with images is still
text, and whatever edits, compares or stores prompts keeps them.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from gfcr_jax.data._values import Prompt
from gfcr_jax.errors import require

MARK = re.compile(r"(<image:[0-9a-f]{32}>)")
BLANK = "<image>"
"""The place of an image that is yet to be named, as verl writes it."""


def texts_of(prompt: Prompt) -> list[str]:
    return [prompt] if isinstance(prompt, str) else [message["content"] for message in prompt]


def marks_in(prompt: Prompt) -> list[str]:
    """The marks of the prompt's images, in order."""
    return [mark for text in texts_of(prompt) for mark in MARK.findall(text)]


def without_marks(text: str, replacement: str = BLANK) -> str:
    """The text for a reader that cannot see the images."""
    return MARK.sub(replacement, text)


def edited(prompt: Prompt, edit: Callable[[str], Any]) -> Any:
    """A copy with `edit` applied to the text, or to each message's."""
    if isinstance(prompt, str):
        return edit(prompt)
    return [{**message, "content": edit(message["content"])} for message in prompt]


def as_parts(text: str, image_part: Callable[[str], dict[str, Any]]) -> list[dict[str, Any]]:
    """A message's text as transformers' list of parts. `image_part` makes a mark's."""
    pieces = list(filter(None, MARK.split(text))) or [""]
    return [image_part(each) if MARK.fullmatch(each) else {"type": "text", "text": each} for each in pieces]


def count_blanks(prompt: Prompt) -> int:
    return sum(text.count(BLANK) for text in texts_of(prompt))


def with_images(prompt: Prompt, marks: Sequence[str]) -> Prompt:
    """Fills the prompt's blanks with the marks. With no blanks, they precede the first user message."""
    blanks, own = count_blanks(prompt), marks_in(prompt)
    if not blanks and set(marks) <= set(own):
        return prompt
    if blanks or own:
        require(
            blanks == len(marks),
            f"the prompt has {blanks} place(s) for an image, but the row's `image` or `images` column has "
            f'{len(marks)}. Give one {BLANK} or {{"type": "image"}} part for each image.',
        )
        remaining = iter(marks)
        return edited(prompt, lambda text: re.sub(BLANK, lambda _: next(remaining), text))
    if isinstance(prompt, str):
        return "".join(marks) + prompt
    at = next((index for index, message in enumerate(prompt) if message["role"] == "user"), None)
    require(
        at is not None, "the row has an image, but its prompt has no user message to show it in. Add one."
    )
    return [
        {**message, "content": "".join(marks) + message["content"]} if index == at else message
        for index, message in enumerate(prompt)
    ]
