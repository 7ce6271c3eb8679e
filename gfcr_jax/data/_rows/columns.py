"""Decides which columns hold the prompt and the answer."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gfcr_jax.data._values import as_answer, is_empty, parse_nested
from gfcr_jax.errors import UserError

Path = tuple[str, ...]  # a column, and any fields nested in it

CONVERSATION_NAMES = ("messages", "conversation", "conversations")
# Earlier tiers win. Within a tier no name is the better one, so two of them in a row must agree.
PROMPT_TIERS = (
    ("prompt",),
    ("question", "problem", "instruction", "problem_statement"),
    CONVERSATION_NAMES,
    ("prompts", "questions", "problems"),
    ("query", "input"),
    ("text",),
)
_ANSWER_TIERS = (
    ("reward_model.ground_truth",),
    ("answer",),
    ("ground_truth", "final_answer", "gold", "gold_answer", "expected_answer", "correct_answer"),
    ("target", "answers", "reference_answer"),
    ("solution",),
    ("query",),  # Spider, whose `sql` is a parse tree
    ("sql",),
    ("label", "reference", "expected", "expected_output"),
    ("output", "result"),
)
_MAX_LAYOUTS = 1024


@functools.lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """One spelling for `Ground Truth`, `groundTruth` and `ground_truth`."""
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", name.strip())
    return re.sub(r"[\s_-]+", "_", words).casefold()


def look_up(row: Mapping[str, Any], path: Path) -> Any:
    """Returns the value of a column, or of a field nested in one; None when it is absent."""
    value: Any = row
    for key in path:
        if isinstance(value, str):
            value = parse_nested(value)
        if not isinstance(value, Mapping):
            return None
        value = value.get(key)
    return value


class ColumnFinder:
    """Finds one role's column in each row. Rows may differ, as when two files were joined.

    Where the best column is empty, the next filled one is used, unless it is a side column. A side column is
    one that some row fills together with a better one, such as `solution` beside `answer`.

    Args:
        role: "prompt" or "answer".
        requested: The column that the user named, if any.
        read_ahead_until: Calls `survey` on the rows to come until a condition holds. Says if it ever does.
        excluded: A usual name that has another meaning in this source.

    Attributes:
        has_column: Whether `find` has met a column for the role, even an empty one.
        has_filled_row: Whether any row so far has had a value for the role.
    """

    def __init__(
        self, role: str, requested: str | None, read_ahead_until: Callable[..., bool], excluded: str = ""
    ):
        self.requested = requested
        self.has_column = self.has_filled_row = False
        self._role = role
        self._how_to_choose = f"Name the {role} column with data.{role}_column or --{role}-column."
        usual = PROMPT_TIERS if role == "prompt" else _ANSWER_TIERS
        self._tiers = [[requested]] if requested else [[n for n in tier if n != excluded] for tier in usual]
        self._names = {fold(part) for tier in self._tiers for n in tier for part in (n, n.split(".")[0])}
        self._read_ahead_until = read_ahead_until
        self._candidates_by_layout: dict[tuple[str, ...], list[list[tuple[str, str]]]] = {}
        self._side_columns: set[Path] = set()
        self._used_columns: set[Path] = set()

    def knows(self, column: str) -> bool:
        return fold(column) in self._names

    def find(self, row: Mapping[str, Any], taken: str | None = None) -> Path | None:
        """Returns the column's path in this row, even if it is empty. The `taken` one has another role."""
        ranked = self._ranked(row, taken)
        empty: Path | None = None
        for paths, filled in zip(ranked, self._note(row, ranked), strict=True):
            if empty is None:
                only_beside = self._side_columns - self._used_columns
                paths = [path for path in paths if path not in only_beside]
                filled = [path for path in filled if path in paths]
            else:
                filled = [path for path in filled if not self._is_side_column(path)]
            self.has_column = self.has_column or bool(paths)
            if filled:
                self._check_agreement(row, filled)
                self._used_columns.update(filled)
                return filled[0]
            empty = empty or next(iter(paths), None)
        return empty

    def survey(self, row: Mapping[str, Any], taken: str | None = None) -> str | None:
        """Learns from a row that is yet to be read, and returns its best filled column."""
        return next((filled[0][0] for filled in self._note(row, self._ranked(row, taken)) if filled), None)

    def not_found_in(self, columns: Iterable[str]) -> str:
        """The message for a source or a row that has only these columns."""
        problem = f"there is no column {self.requested!r}" if self.requested else "no prompt column was found"
        listed = ", ".join(repr(column[:40]) for column in list(columns)[:30])
        return f"{problem}; the columns are {listed}. {self._how_to_choose}"

    def _note(self, row: Mapping[str, Any], ranked: list[list[Path]]) -> list[list[Path]]:
        """Records the row's side columns, and returns the paths of each tier that are filled."""
        filled = [[path for path in paths if not is_empty(look_up(row, path))] for paths in ranked]
        for paths in list(filter(None, filled))[1:]:
            self._side_columns.update(paths)
        self.has_filled_row = self.has_filled_row or any(filled)
        return filled

    def _is_side_column(self, path: Path) -> bool:
        return self._read_ahead_until(lambda: path in self._side_columns)

    def _check_agreement(self, row: Mapping[str, Any], paths: list[Path]) -> None:
        if len(paths) > 1 and len({as_answer(look_up(row, path)) for path in paths}) > 1:
            columns = " and ".join(repr(".".join(path)) for path in paths)
            raise UserError(f"{columns} differ, and each could be the {self._role}. {self._how_to_choose}")

    def _ranked(self, row: Mapping[str, Any], taken: str | None) -> list[list[Path]]:
        """The row's columns for this role, tier by tier."""
        layout = tuple(row)
        candidates = self._candidates_by_layout.get(layout)
        if candidates is None:
            known = [column for column in row if self.knows(column)]
            every_tier = ([each for name in tier for each in _starts_of(name, known)] for tier in self._tiers)
            candidates = list(filter(None, every_tier))
            if len(self._candidates_by_layout) < _MAX_LAYOUTS:
                self._candidates_by_layout[layout] = candidates
        # A nested field can be absent from one row and in the next, though their columns are the same.
        return [
            [
                (column, *rest)
                for column, inner in tier
                if self.requested or column != taken
                for rest in (_paths_named(row[column], inner) if inner else [()])
            ]
            for tier in candidates
        ]


def _starts_of(name: str, keys: list[str]) -> list[tuple[str, str]]:
    """The keys that a name could mean, each with the rest of the name if that is a field nested in it."""
    if name in keys:
        return [(name, "")]
    outer, _, inner = name.partition(".")
    whole = [(key, "") for key in keys if fold(key) == fold(name)]
    return whole or [(key, inner) for key in keys if inner and fold(key) == fold(outer)]


def _paths_named(row: Any, name: str) -> list[Path]:
    if isinstance(row, str):
        row = parse_nested(row)
    if not isinstance(row, Mapping):
        return []
    return [
        (key, *rest)
        for key, inner in _starts_of(name, [key for key in row if isinstance(key, str)])
        for rest in (_paths_named(row[key], inner) if inner else [()])
    ]
