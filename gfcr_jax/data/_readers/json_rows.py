"""Streams rows from JSON Lines, or from a JSON array of any size."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from gfcr_jax.data._limits import MAX_ROW_CHARACTERS, MAX_ROW_VALUES, ROW_TOO_LONG, TOO_DEEP, check_json_text
from gfcr_jax.data._readers.record import Record
from gfcr_jax.errors import UserError

_CHUNK_CHARACTERS = 2**20
# Joined files leave byte-order marks between rows, and old Windows tools end a file with Ctrl-Z.
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")
_NOTE = re.compile(r"(#|//|```).*")  # comments, and the fence around data copied from a chat
_STARTS_WITH_MESSAGE = re.compile(r'\[\{\s*"role"\s*:\s*"(system|user)"')


def read_json(text: TextIO, name: str) -> Iterator[Record]:
    """Yields each top-level value, or each item of a top-level array."""
    scanner = _Scanner(text, name)
    while scanner.peek():
        if scanner.peek() != "[" or (scanner.at_chat() and not name.lower().endswith(".json")):
            line = scanner.line
            yield Record(f"line {line}", *scanner.take_value(f"line {line}"))
            continue
        scanner.take_bracket()
        row = 0
        while (character := scanner.peek()) != "]":
            if not character:
                raise UserError(
                    f"{name}, line {scanner.line}: the file ends after row {row}, before its array is closed "
                    "with ']'. It may be cut short; copy or export it again."
                )
            row += 1
            place = f"row {row} (line {scanner.line})"
            yield Record(place, *scanner.take_value(place))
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

    def __init__(self, text: TextIO, name: str):
        self.line = 1
        self._text = text
        self._name = name
        self._window = ""
        self._position = 0
        self._decoder = json.JSONDecoder(object_pairs_hook=_object_with_unique_keys)

    def peek(self) -> str:
        """Skips to the next value and returns its first character, or "" at the end."""
        while True:
            gap = _BETWEEN_ROWS.match(self._window, self._position)
            assert gap is not None
            self._advance(gap.end())
            character = self._window[self._position : self._position + 1]
            if character in ("#", "/", "`") and self._skip_note():
                continue
            if character or not self._read_more():
                return character

    def _skip_note(self) -> bool:
        while self._window.find("\n", self._position) < 0:
            if len(self._window) - self._position > MAX_ROW_CHARACTERS:
                raise UserError(f"{self._name}, line {self.line}: {ROW_TOO_LONG}")
            if not self._read_more():
                break
        note = _NOTE.match(self._window, self._position)
        if note:
            self._advance(note.end())
        return note is not None

    def at_chat(self) -> bool:
        """Whether the array that starts here is one conversation, not a list of rows."""
        while len(self._window) - self._position < 64 and self._read_more():
            pass
        return _STARTS_WITH_MESSAGE.match(self._window, self._position) is not None

    def take_bracket(self) -> None:
        self._position += 1

    def take_value(self, place: str) -> tuple[Any, str]:
        """Returns the next value and its text."""
        where = f"{self._name}, {place}"
        while True:
            try:
                value, end = self._decoder.raw_decode(self._window, self._position)
            except json.JSONDecodeError as error:
                # No JSON token spans lines, so more text cannot mend a fault on a line that is complete.
                if self._window.find("\n", error.pos) < 0:
                    self._check_size(len(self._window), where)
                    if self._read_more():
                        continue
                raise UserError(f"{where}: {self._explain(error)}") from None
            except RecursionError:
                raise UserError(f"{where}: {TOO_DEEP}") from None
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
            except ValueError:
                raise UserError(
                    f"{where}: a whole number is over the limit of {sys.get_int_max_str_digits():,} digits. "
                    "Put it in double quotes."
                ) from None
            self._check_size(end, where)
            text = self._window[self._position : end]
            self._advance(end)
            return value, text

    def _check_size(self, end: int, where: str) -> None:
        try:
            check_json_text(self._window[self._position : end])
        except UserError as error:
            raise UserError(f"{where}: {error}") from None

    def _explain(self, error: json.JSONDecodeError) -> str:
        line = self.line + self._window.count("\n", self._position, error.pos)
        before = self._window[max(self._position, error.pos - 20) : error.pos]
        nearby = before + self._window[error.pos : error.pos + 20]
        if error.pos >= len(self._window) or error.msg.startswith("Unterminated"):
            return "not valid JSON: the file ends inside this row. It may be cut short; export it again."
        if "escape" in error.msg:
            fix = "Write each backslash twice, as in \\\\sqrt."
        elif "trailing comma" in error.msg or (before.rstrip()[-1:] + self._window[error.pos]) in (
            ",}",
            ",]",
        ):
            fix = "Remove the comma before the closing bracket."
        else:
            fix = 'Write each row as one object, such as {"prompt": "...", "answer": "..."}.'
        return f"not valid JSON ({error.msg.removesuffix(' at')} on line {line}, near {nearby!r}). {fix}"

    def _advance(self, position: int) -> None:
        self.line += self._window.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        # Doubling keeps the retries on one long row few. It stops where one more piece could hold too many
        # values, since they are only counted after a retry has built them.
        pending = len(self._window) - self._position
        more = self._text.read(max(_CHUNK_CHARACTERS, min(pending, MAX_ROW_VALUES)))
        if more:
            self._window = self._window[self._position :] + more
            self._position = 0
        return bool(more)
