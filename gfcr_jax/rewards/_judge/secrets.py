"""Removes credentials from text that is about to be shown or logged."""

import re
import urllib.parse
from collections.abc import Iterable

HIDDEN = "***"
# A shorter value is no secret, and hiding "1" or "on" would only garble the text.
_SHORTEST_SECRET = 4
# A server may quote only the start of a key, or escape some of its characters.
_TELLING_PIECE = 8
_WORD = re.compile(r"[^\s\"'`,;()<>{}\[\]]+")
_CREDENTIAL = re.compile(
    r"(?<=://)[^/\s]{1,500}(?=@)|(?<=\bBearer )[^\s\"']+|\bsk-[\w*-]{6,}"
    r"|(?:(?<=key=)|(?<=token=)|(?<=secret=)|(?<=password=))[^\s&\"']+",
    re.IGNORECASE,
)


class Secrets:
    """Values to hide. Its repr shows none of them."""

    __slots__ = ("_pieces",)

    def __init__(self, values: Iterable[str] = ()) -> None:
        spellings = {spelling for value in values for spelling in (value, urllib.parse.unquote(value))}
        self._pieces = {
            word[start : start + _TELLING_PIECE]
            for spelling in spellings
            for word in _WORD.findall(spelling)
            if len(word) >= _SHORTEST_SECRET
            for start in range(max(len(word) - _TELLING_PIECE, 0) + 1)
        }

    def hide(self, text: str) -> str:
        """Blanks each word that holds a part of a secret, and whatever else looks like a credential."""

        def shown(word: re.Match[str]) -> str:
            return HIDDEN if any(piece in word[0] for piece in self._pieces) else word[0]

        return _CREDENTIAL.sub(HIDDEN, _WORD.sub(shown, text))
