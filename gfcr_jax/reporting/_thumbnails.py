"""Chooses the thumbnails that the page shows beside a logged prompt."""

import re
from typing import NamedTuple

from gfcr_jax.data import marks_in
from gfcr_jax.reporting._texts import prompt_text, shortened
from gfcr_jax.storage import Row

# A log may come from anyone, so nothing but a small JPEG of its own gets into the page.
_URL = re.compile(r"data:image/jpeg;base64,[A-Za-z0-9+/=]{1,40000}")
_MOST_CHARACTERS_IN_ALL = 1_500_000


class Thumbnail(NamedTuple):
    number: int
    """As in the `<image 1>` of the prompt's text."""
    url: str


class Gallery:
    """Shows prompts with their thumbnails, until those have used up their room in the page."""

    def __init__(self) -> None:
        self._room = _MOST_CHARACTERS_IN_ALL

    def shown(self, line: Row, limit: int) -> tuple[str, list[Thumbnail]]:
        """The text of a logged line's prompt, in at most about `limit` characters, and its thumbnails."""
        text, logged = shortened(prompt_text(line.get("prompt", "")), limit), line.get("thumbnails")
        thumbnails = []
        for number, mark in enumerate(dict.fromkeys(marks_in(text)), 1):
            text = text.replace(mark, f"<image {number}>")
            url = logged.get(mark) if isinstance(logged, dict) else None
            if isinstance(url, str) and _URL.fullmatch(url) and len(url) <= self._room:
                self._room -= len(url)
                thumbnails.append(Thumbnail(number, url))
        return text, thumbnails
