"""Gives every row of any source a `prompt` and an `answer`."""

import contextlib
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gfcr_jax.data._images.cells import ImageCells, marks_in_columns, with_image_parts, with_parts_as_text
from gfcr_jax.data._images.files import ImageFiles
from gfcr_jax.data._images.marks import BLANK, with_images
from gfcr_jax.data._limits import TOO_DEEP, check_row
from gfcr_jax.data._media import media_in_cell, refuse_media
from gfcr_jax.data._readers.named_sources import listed_sources
from gfcr_jax.data._readers.record import Record
from gfcr_jax.data._readers.sources import Source, read_source, source_folder, source_name
from gfcr_jax.data._rows.code_header import task_beside_header
from gfcr_jax.data._rows.columns import CONVERSATION_NAMES, ColumnFinder, Path, fold, look_up
from gfcr_jax.data._values import Prompt, as_answer, as_prompt, exact_number, is_empty, is_missing
from gfcr_jax.errors import UserError, require

# A row's own `prompt` or `answer` column is kept under these names when a different value replaces it.
ORIGINAL_PROMPT = "original_prompt"
ORIGINAL_ANSWER = "original_answer"

_log = logging.getLogger(__name__)

_TABLE_NAMES = {"data", "rows", "records", "items", "examples", "samples", "questions", "problems", "train"}
_EATEN_LATEX = re.compile(r"\x0crac|\x08(oxed|egin|inom)|\t(imes\b|heta\b|ext\{|frac)|\right\b")


def read_rows(
    source: Source,
    *,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    require_prompt: bool = True,
    encoding: str | None = None,
) -> Iterator[dict[str, Any]]:
    """Yields each row with a `prompt`, an `answer`, and its other columns unchanged.

    A prompt with images is messages that hold them as parts, as `gfcr.sample` and `load_prompts` take them.

    >>> next(read_rows([{"Question": "6 x 7?", "Target": 42}]))
    {'prompt': '6 x 7?', 'answer': '42', 'Question': '6 x 7?', 'Target': 42}

    Args:
        source: A file (JSONL, JSON, CSV, TSV or Parquet, gzipped or not, local or `gs://`), a list of dicts,
            prompts or files, a Hugging Face data set, or the name of one as `OWNER/NAME[:SUBSET][@SPLIT]`.
        prompt_column: The prompt's column, if its name is not a usual one. A dot reaches a nested field.
        answer_column: The same for the answer.
        require_prompt: False for rows that hold a `completion` to score. `prompt` may then be None.
        encoding: A text file's encoding, such as "cp1252". By default it is detected.

    Raises:
        UserError: The source is missing, broken or ambiguous.
    """
    files = ImageFiles() if require_prompt else None
    for part in listed_sources(source):
        for _, row in PlacedRows(
            part, prompt_column, answer_column, require_prompt, encoding=encoding, images=files
        ):
            yield row if files is None else with_image_parts(row, files)


class _BrokenLaterRow(Exception):
    """An error in a later row, found while reading ahead. Its message already names that row."""


def _columns_of(record: Record) -> dict[str, Any]:
    if isinstance(record.value, Mapping):
        return {str(key): value for key, value in record.value.items()}
    return {"prompt": record.value}


def _is_blank(value: Any) -> bool:
    return all(map(is_missing, value.values())) if isinstance(value, Mapping) else is_missing(value)


def _is_table(key: str, value: Any) -> bool:
    has_rows = isinstance(value, list) and all(isinstance(row, dict) for row in value)
    return has_rows and fold(key) in _TABLE_NAMES


def _lost_backslash(row: dict[str, Any]) -> bool:
    """In JSON and Python, the \\f of \\frac and the \\b of \\boxed are valid escapes, and vanish quietly."""
    return any(isinstance(text, str) and _EATEN_LATEX.search(text) for text in (row["prompt"], row["answer"]))


class PlacedRows:
    """Like `read_rows` for one source, with each row's place in it, such as "line 7". Iterate over it once.

    The `completion_column` is never taken for the answer, though its name may be a usual one. Images go into
    `images` and leave marks in the row. Without it they are refused.
    """

    def __init__(
        self,
        source: Source,
        prompt_column: str | None,
        answer_column: str | None,
        require_prompt: bool = True,
        completion_column: str = "completion",
        encoding: str | None = None,
        images: ImageFiles | None = None,
    ):
        self.images = None if images is None else ImageCells(images, source_folder(source))
        self._completion = fold(completion_column)
        self._prompts = ColumnFinder("prompt", prompt_column, self._read_ahead_until)
        self._answers = ColumnFinder("answer", answer_column, self._read_ahead_until, self._completion)
        self._source, self._encoding = source, encoding
        self._is_file = isinstance(source, str | os.PathLike) and os.path.isfile(source)  # noqa: PTH113
        # To look ahead, a local file is read again. For any other source, `tee` holds the rows in between.
        self._records = self._read_records() if self._is_file else itertools.tee(self._read_records(), 1)[0]
        self._has_seen_every_row = False
        self._require_prompt = require_prompt

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        name = source_name(self._source)
        columns: list[str] | None = None
        has_warned = False
        for record in self._records:
            if self._require_prompt and _is_blank(record.value):
                continue
            where = f"{name}, {record.place}"
            try:
                row = self._read(record, where)
            except _BrokenLaterRow as error:
                raise UserError(str(error)) from None
            except UserError as error:
                raise UserError(f"{where}: {error}") from None
            except RecursionError:  # inside an array or another object that `check_row` does not open
                raise UserError(f"{where}: {TOO_DEEP}") from None
            if not has_warned and _lost_backslash(row):
                has_warned = True
                _log.warning("%s: a LaTeX command lost its backslash. Write it twice.", where)
            if columns is None:
                columns = list(_columns_of(record))
            yield record.place, row
        if columns is None:
            raise UserError(f"{name}: there are no rows. Check the path, and that a table has a header line.")
        # A column that the user named may be absent from some rows, but not from all.
        for finder in (self._prompts, self._answers):
            require(finder.has_column or not finder.requested, f"{name}: {finder.not_found_in(columns)}")

    def _knows(self, column: str) -> bool:
        return self._prompts.knows(column) or self._answers.knows(column) or fold(column) == "completion"

    def _read_records(self) -> Iterator[Record]:
        name, count = source_name(self._source), 0
        try:
            for outer in read_source(self._source, self._knows, self._encoding):
                count += 1
                try:
                    check_row(outer.value)
                except UserError as error:
                    raise UserError(f"{name}, {outer.place}: {error}") from None
                yield from self._unwrap(outer)
        except ImportError as error:
            # `datasets` asks for a codec before it gives us the row, and installing one would not help.
            if "To support decoding" not in str(error):
                raise
            raise UserError(
                f"{name}, row {count + 1}: a column holds an image, audio or a video, which the model would "
                "not get. Leave out such rows, or remove the column if the text is enough to solve them."
            ) from None

    def _read_ahead_until(self, is_found: Callable[[], bool]) -> bool:
        """Shows the finders the rows to come until `is_found` holds, and returns whether it ever does."""
        if is_found() or self._has_seen_every_row:
            return is_found()
        ahead = self._read_records() if self._is_file else itertools.tee(self._records)[1]
        try:
            for record in ahead:
                columns = _columns_of(record)
                with contextlib.suppress(UserError):  # raised again, with its place, when the row is read
                    self._answers.survey(columns, self._prompts.survey(columns, self._answers.requested))
                if is_found():
                    return True
        except UserError as error:
            raise _BrokenLaterRow(str(error)) from None
        self._has_seen_every_row = True
        return False

    def _unwrap(self, record: Record) -> list[Record]:
        """Opens a JSON document such as {"version": 1, "data": [rows]}. Any other record is one row."""
        if record.json_text is None or not isinstance(record.value, dict):
            return [record]
        tables = [key for key, value in record.value.items() if _is_table(key, value)]
        if len(tables) != 1 or any(self._knows(key) for key in record.value if key not in tables):
            return [record]
        exact = json.loads(record.json_text, parse_float=exact_number)[tables[0]]
        return [
            Record(f"row {number} of {tables[0]!r}", row, json.dumps(exact_row, default=as_answer))
            for number, (row, exact_row) in enumerate(zip(record.value[tables[0]], exact, strict=True), 1)
        ]

    def _read(self, record: Record, where: str) -> dict[str, Any]:
        columns, place_images = _columns_of(record), None
        if not self._require_prompt:  # Rows that are only scored never reach a model, so they may hold media.
            columns = {name: with_parts_as_text(value, lambda _: BLANK) for name, value in columns.items()}
            columns = self.images.unread(columns, where) if self.images else columns
        elif self.images:
            columns, place_images = self.images.read(columns, where)
        else:
            for column, value in columns.items():
                refuse_media(column, media_in_cell(column, value))
        prompt_path, prompt = self._find_prompt(columns)
        if place_images and prompt:
            prompt = place_images(prompt)
        prompt_column = prompt_path[0] if prompt_path else None
        answer_path = self._answers.find(columns, taken=prompt_column)
        answer = _read_answer(record, columns, answer_path)
        # `gfcr data` writes a null answer, and keeps the `query` that the prompt came from.
        query_is_prompt = answer_path == ("query",) and answer == prompt
        if query_is_prompt and "answer" in columns and not self._answers.requested:
            answer = None

        # A whole conversation ends with the reference reply, which the model must not be shown.
        is_conversation = prompt_column is not None and fold(prompt_column) in CONVERSATION_NAMES
        if is_conversation and isinstance(prompt, list) and prompt[1:] and prompt[-1]["role"] == "assistant":
            reply = prompt.pop()
            if answer_path is None or (answer is None and self._has_only_empty_answers()):
                answer = as_answer(reply["content"])

        row = {"prompt": prompt, "answer": answer}
        row.update((column, value) for column, value in columns.items() if column not in ("prompt", "answer"))
        if prompt_path != ("prompt",) and not is_missing(columns.get("prompt")):
            row.setdefault(ORIGINAL_PROMPT, columns["prompt"])
        own_answer = columns.get("answer")
        if not is_missing(own_answer) and not (isinstance(own_answer, str) and own_answer == answer):
            row.setdefault(ORIGINAL_ANSWER, own_answer)
        # Copy the completion to `completion`. If its column is `answer`, the reference has overwritten it.
        if not self._require_prompt and ("completion" not in row or self._completion == "answer"):
            completions = (value for key, value in columns.items() if fold(key) == self._completion)
            row.update(("completion", value) for value in completions)
        return row

    def _has_only_empty_answers(self) -> bool:
        return not (self._answers.requested or self._read_ahead_until(lambda: self._answers.has_filled_row))

    def _find_prompt(self, columns: dict[str, Any]) -> tuple[Path | None, Prompt | None]:
        if not self._prompts.requested and (task := task_beside_header(columns)):
            return task[0], as_prompt(task[1])
        path = self._prompts.find(columns, taken=self._answers.requested)
        value = look_up(columns, path) if path else None
        if path is None or is_empty(value):
            if not self._require_prompt:
                return path, None
            if path is None:
                raise UserError(self._prompts.not_found_in(columns))
            raise UserError(f"the prompt ({'.'.join(path)!r}) is empty. Fill it in, or remove the row.")
        prompt = as_prompt(value)
        if isinstance(prompt, str) and not self._prompts.requested:
            prompt = as_prompt(prompt + _rest_of_question(fold(path[0]), columns))
        return path, prompt


def _rest_of_question(prompt_column: str, columns: dict[str, Any]) -> str:
    """BIRD and Alpaca each keep a part of the question in a second column."""
    if prompt_column not in ("question", "instruction"):
        return ""
    folded = {fold(column): value for column, value in columns.items()}
    if prompt_column == "instruction":
        label, rest = "", folded.get("input")
    else:
        label, rest = "Evidence: ", folded.get("evidence") if folded.keys() & {"db_id", "sql"} else None
    return f"\n\n{label}{rest}" if isinstance(rest, str) and rest.strip() else ""


def _read_answer(record: Record, columns: dict[str, Any], path: Path | None) -> str | None:
    if path is None:
        return None
    value = look_up(columns, path)
    if isinstance(value, float) and record.json_text is not None:
        value = look_up(json.loads(record.json_text, parse_float=exact_number), path)
    return as_answer(value)


def as_row(task: Mapping[str, Any]) -> dict[str, Any]:
    """A dict with a `prompt`, and perhaps an `answer`, in the form that a data set's rows have."""
    answer, prompt = task.get("answer"), as_prompt(task["prompt"])
    prompt = with_images(prompt, marks) if (marks := marks_in_columns(task)) else prompt
    return {**task, "prompt": prompt, "answer": as_answer(answer), ORIGINAL_ANSWER: answer}
