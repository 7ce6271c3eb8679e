"""Lets a launcher learn that a config will run the model's programs, before any machine is asked for."""

import contextlib
from collections.abc import Iterator

_watchers: list[dict[str, bool]] = []


def note_use(owner: str, allow_unisolated: bool) -> None:
    """Whatever will run programs calls this when it is built."""
    for uses in _watchers:
        uses[owner] = uses.get(owner, False) or not allow_unisolated


@contextlib.contextmanager
def noted_uses() -> Iterator[dict[str, bool]]:
    """Gathers the rewards and tools that the block builds, and whether each insists on isolation."""
    _watchers.append(uses := dict[str, bool]())
    try:
        yield uses
    finally:
        _watchers.pop()
