"""The bytes that each token of a vocabulary adds to a text."""

import functools
import re
from typing import Any, NamedTuple

from gfcr_jax.data import vocabulary_of

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE names a printable byte by its own character, and the others by the characters from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


class TokenBytes(NamedTuple):
    first: bytes  # at the start of a text, where SentencePiece drops a space
    later: bytes
    hidden: bool  # a control token, which `Tokenizer.decode` leaves out


def token_bytes(tokenizer: Any) -> list[TokenBytes]:
    """The bytes of every token, by id. They are found by decoding, so they are what a reward would read."""

    @functools.cache
    def names() -> dict[int, str]:
        return {token: name for name, token in vocabulary_of(tokenizer).items()}

    def bytes_of(token: int) -> TokenBytes:
        once, twice = tokenizer.decode([[token], [token, token]])
        hidden = not twice
        if hidden:
            once, twice = tokenizer.spell([token]), tokenizer.spell([token, token])
        if "\N{REPLACEMENT CHARACTER}" in once and (raw := _named_bytes(names()[token])):
            return TokenBytes(raw, raw, hidden)
        return TokenBytes(once.encode(), twice[len(once) :].encode(), hidden)

    return list(map(bytes_of, range(tokenizer.vocab_size)))


def _named_bytes(name: str) -> bytes | None:
    """Part of a character cannot be decoded, so its bytes are read from the token's name."""
    if match := _BYTE_TOKEN.fullmatch(name):
        return bytes.fromhex(match[1])
    return bytes(map(_BYTE_OF.__getitem__, name)) if set(name) <= _BYTE_OF.keys() else None
