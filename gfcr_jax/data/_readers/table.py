"""Reads CSV and TSV files as spreadsheets and people save them. Every cell stays text."""

import collections
import csv
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TextIO

from gfcr_jax.data import _limits
from gfcr_jax.data._readers.record import Record
from gfcr_jax.errors import UserError, require

_log = logging.getLogger(__name__)

_DELIMITERS = ",\t;|"
_HEADER_SEARCH_ROWS = 50
_LONGEST_KNOWN_NAME = 1000
_TOTALS = {"total", "total:", "totals", "grand total", "subtotal"}
_MARKDOWN_RULE = re.compile(r" *+(:?-{3,}:?)? *")
_NUMBER_WITH_COMMA = re.compile(r"-?[\d.]+,\d+")


class _Header(NamedTuple):
    line: int
    delimiter: str
    width: int  # how many of its cells are not blank
    known: int  # how many are column names that we look for


def read_table(text: TextIO, name: str, is_known_column: Callable[[str], bool]) -> Iterator[Record]:
    """Yields the rows under the header, which is the first line that names a known column."""
    csv.field_size_limit(max(csv.field_size_limit(), _limits.MAX_ROW_CHARACTERS))
    candidates = _first_rows(text, name, is_known_column)
    if not candidates:
        return
    header = _choose_header(candidates, name)
    _, header_cells = next(_rows(text, name, {"delimiter": header.delimiter}, after_line=header.line - 1))
    names = _column_names(header_cells, f"{name}, line {header.line}")
    # Spaces can matter in a prompt, so cells are stripped only if the header's are padded too.
    is_padded = any(cell.strip() and cell != cell.strip(" ") for cell in header_cells)
    dialect: dict[str, Any] = {"delimiter": header.delimiter, "skipinitialspace": is_padded, "strict": True}
    if header.delimiter == "\t":
        try:
            collections.deque(_rows(text, name, dialect, after_line=header.line), maxlen=0)
        except UserError:  # Many programs write TSV with no quoting, so a quotation mark is ordinary text.
            dialect["quoting"] = csv.QUOTE_NONE

    may_have_decimal_commas = header.delimiter == ";"
    has_met_total = False
    for line, cells in _rows(text, name, dialect, after_line=header.line):
        is_quoted_empty_cell = cells == [""] and len(names) == 1
        if _is_blank(cells) and not is_quoted_empty_cell:
            continue
        if cells == ["```"] and header.line > 1:
            continue  # the end of the fence around a table copied from a chat
        if header.delimiter == "|" and all(map(_MARKDOWN_RULE.fullmatch, cells)):
            continue  # the rule under a Markdown table's header
        if len(cells) == len(names) and [_clean_name(cell) for cell in cells] == names:
            continue  # the header again, where two files were joined
        if is_padded:
            cells = [cell.strip(" ") for cell in cells]
        where = f"{name}, line {line}"
        _check_width(cells, names, where, header.delimiter, is_known_column)
        row = {}
        named_cells = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
        for number, (column, cell) in enumerate(named_cells, 1):
            if column or cell.strip():
                row[column or f"column_{number}"] = cell
            if may_have_decimal_commas and _NUMBER_WITH_COMMA.fullmatch(cell) and is_known_column(column):
                may_have_decimal_commas = False
                _log.warning(
                    "%s: %r is kept as written. If that is a decimal comma, use a point.", where, cell
                )
        if not has_met_total and cells[0].strip().casefold() in _TOTALS:
            has_met_total = True
            _log.warning("%s: %r is read as data. If it is a row of totals, remove it.", where, cells[0])
        yield Record(f"line {line}", row)


def _choose_header(candidates: list[_Header], name: str) -> _Header:
    candidates.sort(key=lambda row: (row.line, -row.known, -row.width))
    named = [row for row in candidates if row.known]
    if not named:
        # The caller will list these columns and ask which of them to use.
        return max(candidates[: 3 * len(_DELIMITERS)], key=lambda row: row.width)
    header = named[0]
    if header.width == 1:  # a title can be a word such as "Problem"
        header = next((row for row in named if row.known > 1), header)
    elif header.known == 1:
        # Under a header with unusual names, a data cell such as "text" must not pass for a column's name.
        header = next(row for row in candidates if row.width >= header.width or row is header)
        # A title can have a comma in it, as "Problems, 2024" does.
        below = next((row for row in candidates if row.line > header.line), header)
        header = below if below.known > 1 else header
    if header.line > candidates[0].line:
        _log.info("%s: the header is on line %d; the lines above it are skipped.", name, header.line)
    return header


def _first_rows(text: TextIO, name: str, is_known_column: Callable[[str], bool]) -> list[_Header]:
    """Describes the rows that could be the header, as each delimiter would split them."""
    rows, refusals = [], []
    # A file of one column shows no delimiter, so the one that its suffix implies is tried first.
    for delimiter in "\t,;|" if ".tsv" in name.lower() else _DELIMITERS:
        first = itertools.islice(_rows(text, name, {"delimiter": delimiter}), _HEADER_SEARCH_ROWS)
        try:
            for line, cells in first:
                if _is_blank(cells):
                    continue
                names = [_clean_name(cell[:_LONGEST_KNOWN_NAME]) for cell in cells[: _limits.MAX_COLUMNS + 1]]
                rows.append(_Header(line, delimiter, sum(map(bool, names)), sum(map(is_known_column, names))))
        except UserError as error:  # With the wrong delimiter, one quote can swallow the whole file.
            refusals.append(str(error))  # The error itself would keep the reader's buffer alive.
    if refusals and not any(row.known for row in rows):
        raise UserError(refusals[0])
    return rows


def _column_names(cells: list[str], where: str) -> list[str]:
    require(len(cells) <= _limits.MAX_COLUMNS, f"{where}: {_limits.TOO_MANY_COLUMNS}")
    names = [_clean_name(cell) for cell in cells]
    for column, count in collections.Counter(names).items():
        require(count == 1 or not column, f"{where}: {count} columns are named {column!r:.80}. Rename one.")
    return names


def _clean_name(cell: str) -> str:
    return cell.replace("\ufeff", "").strip().strip('"')


def _is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip().strip("\x1a")


def _check_width(
    cells: list[str], names: list[str], where: str, delimiter: str, is_known_column: Callable[[str], bool]
) -> None:
    width = len(names)
    while not names[width - 1] and width > 1:
        width -= 1
    if not _is_blank(cells[width:]):
        raise UserError(
            f"{where}: {len(cells)} cells, but the header names {width}. "
            f"Put double quotes around any cell that contains {delimiter!r}, or name the extra column."
        )
    # Some programs leave out trailing empty cells; that is harmless unless a column we need is among them.
    if missing := [column for column in names[len(cells) :] if is_known_column(column)]:
        raise UserError(
            f"{where}: the row ends before its {missing[0]!r} cell. Separate cells with {delimiter!r}, put "
            "double quotes around any cell with a line break, and remove lines that are not data."
        )


def _rows(
    text: TextIO, name: str, dialect: dict[str, Any], after_line: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """Yields each row with the number of the line that it starts on."""
    line, characters, delimiters = after_line + 1, 0, 0

    def lines() -> Iterator[str]:
        # Counted on the way in, because one row can have any number of lines.
        nonlocal characters, delimiters
        text.seek(0)
        every_line = iter(lambda: text.readline(_limits.MAX_ROW_CHARACTERS + 1), "")
        for each in itertools.islice(every_line, after_line, None):
            characters += len(each)
            delimiters += each.count(dialect["delimiter"])
            if characters > _limits.MAX_ROW_CHARACTERS:
                hint = "" if characters == len(each) else " Or close a double quote that was left open."
                raise UserError(f"{name}, line {line}: {_limits.ROW_TOO_LONG}{hint}")
            if delimiters > _limits.MAX_ROW_VALUES:
                raise UserError(f"{name}, line {line}: {_limits.TOO_MANY_VALUES}")
            yield each

    reader = csv.reader(lines(), **dialect)
    try:
        for cells in reader:
            yield line, cells
            line, characters, delimiters = after_line + reader.line_num + 1, 0, 0
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}: a quoted cell is not closed properly ({error}). "
            'Put double quotes around the whole cell, and write each one inside it twice ("").'
        ) from None
