"""Stores tokenised prompts and their rows compactly, and counts what is left out."""

import array
import dataclasses
import hashlib
import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gfcr_jax._errors import UserError
from gfcr_jax.data._chat import PromptFormat
from gfcr_jax.data._duplicates import DuplicateFinder, Novelty, content_digest
from gfcr_jax.data._rows import ORIGINAL_ANSWER
from gfcr_jax.data._values import Prompt

_ROWS_NAMED = 3


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PromptSet:
    """N tokenised prompts and their rows. Nothing in it changes, so threads may share it."""

    tokens: np.ndarray  # int32[all tokens]; prompt i is tokens[offsets[i] : offsets[i + 1]]
    offsets: np.ndarray  # int64[N + 1]
    column_names: tuple[str, ...]  # `prompt`, `answer`, then the others
    fingerprint: str  # of the kept rows' content and order, whatever file or format held them
    format: PromptFormat  # how these prompts became tokens, and how further turns do
    summary: str  # one line for the user
    num_read: int
    num_overlong: int
    num_duplicates: int  # repeats of an earlier row, whether dropped or kept
    num_conflicts: int  # rows with an earlier row's prompt but other content; always kept
    num_unanswered: int  # kept rows whose answer is None
    _pickled_rows: memoryview
    _row_offsets: np.ndarray  # int64[N + 1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __repr__(self) -> str:
        return f"<PromptSet {self.summary}>"

    def rows(self, indices: Iterable[int]) -> list[dict[str, Any]]:
        """Returns a fresh copy of each row, with None in any column that it lacks."""
        return [self._row(int(index)) for index in indices]

    def _row(self, index: int) -> dict[str, Any]:
        if not 0 <= index < len(self):
            raise IndexError(f"prompt {index} is outside a set of {len(self)}")
        stored = pickle.loads(self._pickled_rows[self._row_offsets[index] : self._row_offsets[index + 1]])
        stored.setdefault(ORIGINAL_ANSWER, stored["answer"])  # a column may mix text with numbers
        return {column: stored.get(column) for column in self.column_names}


class Entry(NamedTuple):
    """A row on its way to the tokenizer."""

    place: str
    shown: Prompt
    digest: bytes
    pickled_row: bytes
    columns: dict[str, None]
    has_answer: bool


class _Tally:
    """Counts rows, and remembers where the first few are."""

    def __init__(self) -> None:
        self.count = 0
        self._places: list[str] = []

    def add(self, place: str) -> None:
        self.count += 1
        if self.count <= _ROWS_NAMED:
            self._places.append(place)

    def describe(self, what: str) -> str:
        places = ", ".join(self._places + ["..."] * (self.count > _ROWS_NAMED))
        return f"{self.count:,} {what}" + (f" ({places})" if places else "")


class PromptSetBuilder:
    """Appends to flat buffers, so that no Python object is kept for a token or a row."""

    def __init__(
        self,
        name: str,
        format: PromptFormat,
        max_prompt_tokens: int,
        drop_overlong: bool,
        drop_duplicates: bool,
    ):
        self._name = name
        self._format = format
        self._limit = max_prompt_tokens
        self._drop_overlong = drop_overlong
        self._drop_duplicates = drop_duplicates
        self._finder = DuplicateFinder()
        self._fingerprint = hashlib.sha256(content_digest(format.tools, {}) if format.tools else b"")
        self._tokens, self._offsets = array.array("i"), array.array("q", [0])
        self._rows, self._row_offsets = bytearray(), array.array("q", [0])
        self._columns: dict[str, None] = {}
        self._num_read = 0
        self._shortest_overlong = float("inf")
        self._overlong, self._duplicates = _Tally(), _Tally()
        self._conflicts, self._unanswered = _Tally(), _Tally()

    def admit(self, place: str, shown: Prompt, row: dict[str, Any]) -> Entry | None:
        """Returns the row ready to be tokenised, or None for a duplicate that is dropped."""
        self._num_read += 1
        try:
            digest, pickled_row = content_digest(shown, row), pickle.dumps(row)
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
            raise UserError(
                f"the row cannot be stored ({error}). Keep to text, numbers, and shallow lists and dicts."
            ) from None
        novelty = self._finder.see(shown, digest)
        if novelty is Novelty.CONFLICT:
            self._conflicts.add(place)
        elif novelty is Novelty.DUPLICATE:
            self._duplicates.add(place)
            if self._drop_duplicates:
                return None
        return Entry(place, shown, digest, pickled_row, dict.fromkeys(row), row["answer"] is not None)

    def add(self, entry: Entry, ids: list[int]) -> None:
        if not ids:
            raise UserError(
                f"{self._name}, {entry.place}: the tokenizer gives no tokens for this prompt. "
                "Use characters that it knows, or remove the row."
            )
        if len(ids) > self._limit:
            if not self._drop_overlong:
                raise UserError(
                    f"{self._name}, {entry.place}: the prompt is {len(ids):,} tokens, over the limit of "
                    f"{self._limit:,}. Raise sampling.max_prompt_tokens, or shorten or remove the row."
                )
            self._overlong.add(entry.place)
            self._shortest_overlong = min(self._shortest_overlong, len(ids))
            return
        self._tokens.extend(ids)
        self._offsets.append(len(self._tokens))
        self._rows += entry.pickled_row
        self._row_offsets.append(len(self._rows))
        self._columns.update(entry.columns)
        self._fingerprint.update(entry.digest)
        if not entry.has_answer:
            self._unanswered.add(entry.place)

    def finish(self) -> PromptSet:
        if not self._tokens:
            raise UserError(
                f"{self._name}: every prompt is over the limit of {self._limit:,} tokens; the shortest has "
                f"{self._shortest_overlong:,}. Raise sampling.max_prompt_tokens."
            )
        return PromptSet(
            tokens=np.frombuffer(memoryview(self._tokens).toreadonly(), np.int32),
            offsets=np.frombuffer(memoryview(self._offsets).toreadonly(), np.int64),
            column_names=tuple(self._columns),
            fingerprint=self._fingerprint.hexdigest(),
            format=self._format,
            summary=self._summary(),
            num_read=self._num_read,
            num_overlong=self._overlong.count,
            num_duplicates=self._duplicates.count,
            num_conflicts=self._conflicts.count,
            num_unanswered=self._unanswered.count,
            _pickled_rows=memoryview(self._rows).toreadonly(),
            _row_offsets=np.frombuffer(self._row_offsets, np.int64),
        )

    def _summary(self) -> str:
        num_kept = len(self._offsets) - 1
        parts = [
            f"{self._num_read:,} rows read",
            f"{num_kept:,} kept",
            self._overlong.describe(f"dropped as over {self._limit:,} tokens"),
            self._duplicates.describe("duplicates dropped" if self._drop_duplicates else "duplicates kept"),
        ]
        if self._conflicts.count:
            parts.append(self._conflicts.describe("repeat a prompt with another answer or other columns"))
        if self._unanswered.count == num_kept:
            parts.append("no answers")
        elif self._unanswered.count:
            parts.append(self._unanswered.describe("without an answer"))
        return f"{self._name}: {', '.join(parts)}"
