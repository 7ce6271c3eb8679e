"""Stores tokenised prompts and their rows compactly, and counts what is left out."""

import array
import contextlib
import dataclasses
import hashlib
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gfcr_jax.data._digest import content_digest
from gfcr_jax.data._images.marks import marks_in
from gfcr_jax.data._images.store import ImageStore
from gfcr_jax.data._rows.reader import ORIGINAL_ANSWER
from gfcr_jax.data._tokenizer.chat import PromptFormat
from gfcr_jax.data._values import Prompt
from gfcr_jax.errors import UserError, require

_ROWS_NAMED = 3


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PromptSet:
    """N tokenised prompts and their rows. Nothing in it changes, so threads may share it."""

    tokens: np.ndarray  # int32[all tokens]; prompt i is tokens[offsets[i] : offsets[i + 1]]
    offsets: np.ndarray  # int64[N + 1]
    column_names: tuple[str, ...]  # `prompt`, `answer`, then the others
    fingerprint: str  # of the kept rows' content and order, whatever file or format held them
    format: PromptFormat  # how these prompts became tokens, and how further turns do
    images: ImageStore | None  # what the ids from FIRST_IMAGE_TOKEN up stand for; None if there are none
    sources: Mapping[str, int]  # how many prompts each gave, in the order of their ids
    summary: str  # a line for each file, for the user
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

    def source_of(self, index: int) -> str:
        """The name of the source that gave this prompt."""
        return list(self.sources)[np.searchsorted(np.cumsum(list(self.sources.values())), index, "right")]

    def without(self, indices: Iterable[int]) -> "PromptSet":
        """A copy without these prompts. The fingerprint, summary and counts still describe the files."""
        kept = np.ones(len(self), bool)
        kept[list(indices)] = False
        if kept.all():
            return self
        tokens, offsets = _select(self.tokens, self.offsets, kept)
        rows, row_offsets = _select(np.frombuffer(self._pickled_rows, np.uint8), self._row_offsets, kept)
        by_source = np.split(kept, np.cumsum(list(self.sources.values()))[:-1])
        return dataclasses.replace(
            self,
            tokens=tokens,
            offsets=offsets,
            sources={name: int(each.sum()) for name, each in zip(self.sources, by_source, strict=True)},
            _pickled_rows=rows.data,
            _row_offsets=row_offsets,
        )

    def _row(self, index: int) -> dict[str, Any]:
        if not 0 <= index < len(self):
            raise IndexError(f"prompt {index} is outside a set of {len(self)}")
        stored = pickle.loads(self._pickled_rows[self._row_offsets[index] : self._row_offsets[index + 1]])
        stored.setdefault(ORIGINAL_ANSWER, stored["answer"])  # a column may mix text with numbers
        if self.images is not None:
            stored = self.images.with_references(stored)
        return {column: stored.get(column) for column in self.column_names}


def _select(values: np.ndarray, offsets: np.ndarray, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The kept stretches of `values`, end to end, and their offsets."""
    lengths = np.diff(offsets)
    selected = values[np.repeat(kept, lengths)]
    selected.flags.writeable = False
    return selected, np.concatenate([[0], np.cumsum(lengths[kept])])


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


class _File:
    """What became of the rows of one file, list or data set."""

    def __init__(self, name: str):
        self.name = name
        self.read = self.kept = 0
        self.has_overlong_images = False
        self.shortest_overlong = float("inf")
        self.overlong, self.duplicates, self.conflicts, self.unanswered = (_Tally() for _ in range(4))

    @property
    def how_to_fit(self) -> str:
        smaller = ", or give images fewer tokens with data.image_options" if self.has_overlong_images else ""
        return f"Raise sampling.max_prompt_tokens{smaller}"


class PromptSetBuilder:
    """Appends to flat buffers, so that no Python object is kept for a token or a row."""

    def __init__(
        self, format: PromptFormat, max_prompt_tokens: int, drop_overlong: bool, drop_duplicates: bool
    ):
        self._format = format
        self._limit = max_prompt_tokens
        self._drop_overlong = drop_overlong
        self._drop_duplicates = drop_duplicates
        self._seen_prompts, self._seen_rows = set[bytes](), set[bytes]()  # as short digests
        self._fingerprint = hashlib.sha256(content_digest(format.tools, {}) if format.tools else b"")
        self._tokens, self._offsets = array.array("i"), array.array("q", [0])
        self._rows, self._row_offsets = bytearray(), array.array("q", [0])
        self._columns: dict[str, None] = {}
        self._files: list[_File] = []
        self._sources: dict[str, int] = {}

    @contextlib.contextmanager
    def reading(self, source: str, name: str) -> Iterator[None]:
        """Counts the rows that are added meanwhile as the file `name`'s, which is all or part of `source`."""
        self._file = file = _File(name)
        self._files.append(file)
        yield
        if not file.kept and file.overlong.count:
            raise UserError(
                f"{name}: every prompt is over the limit of {self._limit:,} tokens; the shortest has "
                f"{file.shortest_overlong:,}. {file.how_to_fit}."
            )
        require(file.kept, f"{name}: every row repeats one of an earlier source. Leave this one out.")
        self._sources[source] = self._sources.get(source, 0) + file.kept

    def admit(self, place: str, shown: Prompt, row: dict[str, Any]) -> Entry | None:
        """Returns the row ready to be tokenised, or None for a duplicate that is dropped."""
        self._file.read += 1
        try:
            digest, pickled_row = content_digest(shown, row), pickle.dumps(row)
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
            raise UserError(
                f"the row cannot be stored ({error}). Keep to text, numbers, and shallow lists and dicts."
            ) from None
        prompt_digest = content_digest(shown, {})
        if digest in self._seen_rows:
            self._file.duplicates.add(place)
            if self._drop_duplicates:
                return None
        elif prompt_digest in self._seen_prompts:
            self._file.conflicts.add(place)
        self._seen_prompts.add(prompt_digest)
        self._seen_rows.add(digest)
        return Entry(place, shown, digest, pickled_row, dict.fromkeys(row), row["answer"] is not None)

    def add(self, entry: Entry, ids: list[int]) -> None:
        if not ids:
            raise UserError(
                f"{self._file.name}, {entry.place}: the tokenizer gives no tokens for this prompt. "
                "Use characters that it knows, or remove the row."
            )
        if len(ids) > self._limit:
            self._file.has_overlong_images |= self._format.images is not None and bool(marks_in(entry.shown))
            if not self._drop_overlong:
                raise UserError(
                    f"{self._file.name}, {entry.place}: the prompt is {len(ids):,} tokens, over the limit of "
                    f"{self._limit:,}. {self._file.how_to_fit}, or shorten or remove the row."
                )
            self._file.overlong.add(entry.place)
            self._file.shortest_overlong = min(self._file.shortest_overlong, len(ids))
            return
        if (images := self._format.images) is not None:
            images.add(marks := marks_in(entry.shown))
            ids = images.numbered(ids, marks)
        self._file.kept += 1
        self._tokens.extend(ids)
        self._offsets.append(len(self._tokens))
        self._rows += entry.pickled_row
        self._row_offsets.append(len(self._rows))
        self._columns.update(entry.columns)
        self._fingerprint.update(entry.digest)
        if not entry.has_answer:
            self._file.unanswered.add(entry.place)

    def finish(self) -> PromptSet:
        return PromptSet(
            tokens=np.frombuffer(memoryview(self._tokens).toreadonly(), np.int32),
            offsets=np.frombuffer(memoryview(self._offsets).toreadonly(), np.int64),
            column_names=tuple(self._columns),
            fingerprint=self._fingerprint.hexdigest(),
            format=self._format,
            images=self._format.images or None,
            sources=self._sources,
            summary="\n".join(map(self._summary, self._files)),
            num_read=sum(file.read for file in self._files),
            num_overlong=sum(file.overlong.count for file in self._files),
            num_duplicates=sum(file.duplicates.count for file in self._files),
            num_conflicts=sum(file.conflicts.count for file in self._files),
            num_unanswered=sum(file.unanswered.count for file in self._files),
            _pickled_rows=memoryview(self._rows).toreadonly(),
            _row_offsets=np.frombuffer(self._row_offsets, np.int64),
        )

    def _summary(self, file: _File) -> str:
        parts = [
            f"{file.read:,} rows read",
            f"{file.kept:,} kept",
            file.overlong.describe(f"dropped as over {self._limit:,} tokens"),
            file.duplicates.describe("duplicates dropped" if self._drop_duplicates else "duplicates kept"),
        ]
        if file.conflicts.count:
            parts.append(file.conflicts.describe("repeat a prompt with another answer or other columns"))
        if file.unanswered.count == file.kept:
            parts.append("no answers")
        elif file.unanswered.count:
            parts.append(file.unanswered.describe("without an answer"))
        return f"{file.name}: {', '.join(parts)}"
