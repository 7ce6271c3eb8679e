"""Cuts observations down to a number of tokens."""

import bisect
from collections.abc import Callable, Sequence

MARK = "\n[...]\n"
_MAX_CHARACTERS_PER_TOKEN = 64  # so that a flood is cut before it is tokenised


def shortened(texts: Sequence[str], limit: int, count: Callable[[str], int]) -> list[str]:
    """Returns texts of `limit` tokens in all, or of one mark each. The longest ones lose their middles.

    Both ends stay, because output starts with its heading and ends with its result or its error.
    """
    texts = [_without_middle(text, limit * _MAX_CHARACTERS_PER_TOKEN) for text in texts]
    sizes = list(map(count, texts))
    for done, index in enumerate(sorted(range(len(texts)), key=sizes.__getitem__)):
        share = limit // (len(texts) - done)
        if sizes[index] > share:
            texts[index] = _fitted(texts[index], share, count)
            sizes[index] = count(texts[index])
        limit -= sizes[index]
    return texts


def _fitted(text: str, limit: int, count: Callable[[str], int]) -> str:
    lengths = range(len(text))
    too_long = bisect.bisect_right(lengths, limit, key=lambda kept: count(_without_middle(text, kept)))
    return _without_middle(text, max(too_long - 1, 0))


def _without_middle(text: str, kept: int) -> str:
    return text if len(text) <= kept else text[: kept - kept // 2] + MARK + text[len(text) - kept // 2 :]
