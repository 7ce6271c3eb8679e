"""Compares two results when the order of columns is free, and so is the order of rows that tie."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

Cells = tuple[Any, ...]
Table = list[Cells]
# How many rows come next in the result, and the rows from which they may be taken, in any order.
Group = tuple[int, Table]


def tie_groups(rising: Iterable[Cells], falling: Iterable[Cells], offset: int, count: int) -> list[Group]:
    """Returns the groups of tied rows that `count` rows from `offset` on are taken from.

    `rising` and `falling` are the same ordered result, with its ties broken in opposite ways. So a group
    ends exactly where both have given the same rows.
    """
    groups: list[Group] = []
    tied: Table = []
    surplus: dict[Cells, int] = {}
    for end, (one, other) in enumerate(zip(rising, falling, strict=False), 1):
        tied.append(one)
        for row, change in ((one, 1), (other, -1)):
            if balance := surplus.pop(row, 0) + change:
                surplus[row] = balance
        if surplus:
            continue
        taken = min(end, offset + count) - max(end - len(tied), offset)
        if taken > 0:
            groups.append((taken, tied))
        if end >= offset + count:
            break
        tied = []
    return groups


def matches(rows: Table, groups: Sequence[Group]) -> bool:
    """Whether, with their columns in some order, the rows can be taken from the groups in turn."""
    if not rows or sum(taken for taken, _ in groups) != len(rows):
        return False
    columns = list(zip(*rows, strict=True))

    def can_complete(order: list[int]) -> bool:
        if len(order) == len(columns):
            return True
        # Of columns with equal contents, trying one is enough.
        unused = {column: index for index, column in enumerate(columns) if index not in order}
        longer = ([*order, index] for index in unused.values())
        return any(_fits(rows, each, groups) and can_complete(each) for each in longer)

    return can_complete([])


def _fits(rows: Table, order: list[int], groups: Sequence[Group]) -> bool:
    """Whether the columns `order` of the rows agree with the first columns of the groups."""
    start = 0
    for taken, allowed in groups:
        given = collections.Counter(tuple(row[i] for i in order) for row in rows[start : start + taken])
        if not given <= collections.Counter(row[: len(order)] for row in allowed):
            return False
        start += taken
    return True
