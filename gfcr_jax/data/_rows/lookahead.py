"""Lets a reader see the rows to come, for a question that the present row cannot settle."""

import collections
from collections.abc import Callable, Iterator

from gfcr_jax.data._readers.record import Record


class Lookahead:
    """Iterates over the records that `read` yields."""

    def __init__(self, read: Callable[[], Iterator[Record]], can_read_again: bool):
        self._read = read
        self._can_read_again = can_read_again
        self._records = read()
        self._waiting: collections.deque[Record] = collections.deque()

    def __iter__(self) -> "Lookahead":
        return self

    def __next__(self) -> Record:
        return self._waiting.popleft() if self._waiting else next(self._records)

    def peek(self) -> Iterator[Record]:
        """Yields every record that is still to come, and perhaps earlier ones, without using any up."""
        if self._can_read_again:  # which takes no memory
            yield from self._read()
            return
        yield from self._waiting
        for record in self._records:
            self._waiting.append(record)
            yield record
