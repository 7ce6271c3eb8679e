"""Reads SQL as text: finds the query in a reply, and the clauses that order a query's rows."""

import re

from gfcr_jax.rewards._fences import fenced_blocks

_QUOTED_OR_COMMENT = re.compile(r"'[^']*'|\"[^\"]*\"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?\*/", re.DOTALL)
_COMMON_TABLE = r"with\s+(?:recursive\s+)?\S{1,100}\s*(?:\([^()]{0,200}\)\s*)?as\b"
_OTHER_VERBS = "values|insert|update|delete|drop|create|alter|attach|pragma|vacuum"
_STATEMENT = rf"(?:select|{_COMMON_TABLE}|{_OTHER_VERBS})\b"
_LIMIT = re.compile(r"limit\s+(?:(\d+)\s*,\s*-?\d+|-?\d+(?:\s+offset\s+(\d+))?)\s*", re.IGNORECASE)


def find_query(text: str) -> str:
    """Returns the query in a reply: the last fenced one, or else the first statement among the prose."""
    blocks = fenced_blocks(text)
    labelled = [block.code for block in blocks if "sql" in block.language]
    unlabelled = [block.code for block in blocks if re.match(rf"\s*{_STATEMENT}", block.code, re.IGNORECASE)]
    if labelled or unlabelled:
        return (labelled or unlabelled)[-1].strip()
    text = text.strip()
    # Upper case first, because prose also has the word "select".
    start = (
        re.match(rf"(?={_STATEMENT}(?! (?:the|a|an) ))", text, re.IGNORECASE)
        or re.search(r"\b(?:SELECT|WITH)\b", text)
        or re.search(rf"(?:^|(?<=: )|(?<=`))(?:select|{_COMMON_TABLE})\b", text, re.IGNORECASE | re.MULTILINE)
    )
    if start is None:
        return text  # Let SQLite say what is wrong with it.
    query = text[start.start() :]
    if text[: start.start()].endswith("`"):
        return query.partition("`")[0]
    query = query.partition("```")[0]
    end = re.search(r";|\n[ \t]*\n(?=(?:This|The|It|Here|That|Note|Explanation)\b)", _masked(query))
    return query[: end.start()] if end else query


def orders_rows(query: str) -> bool:
    """Whether the outermost query has an ORDER BY; one in a subquery or a window does not count."""
    return _outermost(query, r"\border\s+by\b") is not None


def limits_rows(query: str) -> bool:
    """Whether the outermost query has a LIMIT."""
    return _outermost(query, r"\blimit\b") is not None


def tie_breaks(query: str, width: int) -> tuple[str, str, int] | None:
    """Returns an ordered query with no LIMIT and its ties rising, the same with them falling, and its OFFSET.

    Returns None if the LIMIT is more than plain numbers.
    """
    masked = _masked(query).partition(";")[0]
    end, offset = len(masked), 0
    if (start := _outermost(query, r"\blimit\b")) is not None:
        if not (limit := _LIMIT.fullmatch(masked, start)):
            return None
        end, offset = start, int(limit[1] or limit[2] or 0)
    # On a line of their own, in case the query ends in a comment.
    rising, falling = (
        f"{query[:end]}\n" + "".join(f", {column + 1} COLLATE BINARY {direction}" for column in range(width))
        for direction in ("ASC", "DESC")
    )
    return rising, falling, offset


def tokens(query: str) -> list[str]:
    """Returns the query without the spacing, comments, case and kind of quotes that do not change it."""
    found = re.findall(rf"{_QUOTED_OR_COMMENT.pattern}|\w+|[^\s;]", query, re.DOTALL)
    return [
        f"'{token[1:-1]}'" if token[0] in "'\"" else token.strip("`[]").lower()
        for token in found
        if not token.startswith(("--", "/*"))
    ]


def _masked(query: str) -> str:
    """Blanks strings, quoted names and comments, keeping every position."""
    return _QUOTED_OR_COMMENT.sub(lambda match: " " * len(match[0]), query)


def _outermost(query: str, clause: str) -> int | None:
    """Returns where a clause starts outside all brackets."""
    depth = 0
    for token in re.finditer(rf"[()]|{clause}", _masked(query), re.IGNORECASE):
        depth += (token[0] == "(") - (token[0] == ")")
        if depth == 0 and len(token[0]) > 1:
            return token.start()
    return None
