"""Streams rows from JSON Lines, or from a JSON array of any size."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from gfcr_jax.data._limits import MAX_ROW_VALUES, TOO_DEEP, check_json_text
from gfcr_jax.data._readers.record import Record
from gfcr_jax.errors import UserError

_CHUNK_CHARACTERS = 2**20
_PEEK_CHARACTERS = 64
_NOTE = re.compile(r"#|//|```")  # starts a comment, or the fence around data copied from a chat
# Joined files leave byte-order marks between rows, and old Windows tools end a file with Ctrl-Z.
_BETWEEN_ROWS = re.compile(rf"(?:[\s,\ufeff\x1a]++|(?:{_NOTE.pattern}).*+\n)*+")
_STARTS_WITH_MESSAGE = re.compile(r'\[\{\s*"role"\s*:\s*"(system|user)"')


def read_json(text: TextIO, name: str) -> Iterator[Record]:
    """Yields each top-level value, or each item of a top-level array."""
    scanner = _Scanner(text)
    try:
        while start := scanner.peek():
            is_conversation = _STARTS_WITH_MESSAGE.match(start) and not name.lower().endswith(".json")
            if start.startswith("[") and not is_conversation:
                yield from _array_items(scanner)
            else:
                yield scanner.take_value()
    except UserError as error:
        raise UserError(f"{name}, {scanner.place}: {error}") from None


def _array_items(scanner: "_Scanner") -> Iterator[Record]:
    scanner.take_bracket()
    rows = 0
    while not (start := scanner.peek()).startswith("]"):
        if not start:
            raise UserError(
                f"the file ends after row {rows}, before its array is closed with ']'. "
                "It may be cut short; copy or export it again."
            )
        rows += 1
        scanner.place = f"row {rows} ({scanner.place})"
        yield scanner.take_value()
    scanner.take_bracket()


def _object_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if value is not result[key] and value != result[key]:
                raise UserError(f"the key {key!r:.80} appears twice with different values. Remove one.")
    return result


class _Scanner:
    """Feeds the standard decoder one value at a time from a window on the file."""

    def __init__(self, text: TextIO):
        self.place = "line 1"  # of the value that comes next
        self._line = 1
        self._text = text
        self._window = ""
        self._position = 0
        self._decoder = json.JSONDecoder(object_pairs_hook=_object_with_unique_keys)

    def peek(self) -> str:
        """Skips to the next value and returns its first characters, or "" at the end of the file."""
        while True:
            gap = _BETWEEN_ROWS.match(self._window, self._position)
            assert gap is not None
            self._advance(gap.end())
            self.place = f"line {self._line}"
            start = self._window[self._position : self._position + _PEEK_CHARACTERS]
            in_note = _NOTE.match(start)  # whose line end is not in the window yet
            needs_more = in_note or len(start) < _PEEK_CHARACTERS
            if not (needs_more and self._read_more()):
                return "" if in_note else start

    def take_bracket(self) -> None:
        self._position += 1

    def take_value(self) -> Record:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._window, self._position)
                break
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so more text cannot mend a fault on a line that is complete.
                if self._window.find("\n", error.pos) >= 0 or not self._read_more():
                    raise UserError(self._explain(error)) from None
            except RecursionError:
                raise UserError(TOO_DEEP) from None
            except UserError:
                raise
            except ValueError:
                raise UserError(
                    f"a whole number is over the limit of {sys.get_int_max_str_digits():,} digits. "
                    "Put it in double quotes."
                ) from None
        text = self._window[self._position : end]
        check_json_text(text)
        self._advance(end)
        return Record(self.place, value, text)

    def _explain(self, error: json.JSONDecodeError) -> str:
        line = self._line + self._window.count("\n", self._position, error.pos)
        before = self._window[max(self._position, error.pos - 20) : error.pos]
        nearby = before + self._window[error.pos : error.pos + 20]
        if error.pos >= len(self._window) or error.msg.startswith("Unterminated"):
            return "not valid JSON: the file ends inside this row. It may be cut short; export it again."
        around_error = before.rstrip()[-1:] + self._window[error.pos]
        if "escape" in error.msg:
            fix = "Write each backslash twice, as in \\\\sqrt."
        elif "trailing comma" in error.msg or around_error in (",}", ",]"):
            fix = "Remove the comma before the closing bracket."
        else:
            fix = 'Write each row as one object, such as {"prompt": "...", "answer": "..."}.'
        return f"not valid JSON ({error.msg.removesuffix(' at')} on line {line}, near {nearby!r}). {fix}"

    def _advance(self, position: int) -> None:
        self._line += self._window.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        pending = self._window[self._position :]
        check_json_text(pending)
        # Doubling the window keeps the retries on a long row few. The step is capped, because a retry builds
        # the new values before they are counted.
        more = self._text.read(max(_CHUNK_CHARACTERS, min(len(pending), MAX_ROW_VALUES)))
        if more:
            self._window, self._position = pending + more, 0
        return bool(more)
