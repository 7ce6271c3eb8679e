"""Finds the training prompts that an evaluation set holds too."""

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

from gfcr_jax.data._digest import content_digest
from gfcr_jax.data._images.marks import MARK
from gfcr_jax.data._prompt_set import PromptSet

Row = dict[str, Any]
# One problem may come with a few solutions. A prompt with more rows than this stands for many tasks.
_MOST_ROWS_OF_A_PROBLEM = 3


class Overlap(NamedTuple):
    training_ids: list[int]
    evaluation_prompts: int


def overlap(training: PromptSet, held_out: Iterable[PromptSet]) -> list[Overlap]:
    """For each held-out set, what it shares with the training prompts.

    The prompt decides, since two files often write one answer in two ways. But a prompt such as "Play the
    game" is shared by many tasks. There the columns that tell those apart must match too.
    """
    sets = [_by_prompt(each) for each in held_out]
    if not sets:
        return []
    trained = _by_prompt(training, only={text for each in sets for text in each})
    found = []
    for held in sets:
        ids, prompts = set[int](), 0
        for text in held.keys() & trained.keys():
            rows = trained[text]
            is_shared = len(rows) > _MOST_ROWS_OF_A_PROBLEM or len(rows) == len(training)
            columns = _telling_columns(rows.values(), held[text].values()) if is_shared else []
            keys = {index: _key(row, columns) for index, row in rows.items()}
            same = {_key(row, columns) for row in held[text].values()} & set(keys.values())
            ids.update(index for index, key in keys.items() if key in same)
            prompts += len(same)
        found.append(Overlap(sorted(ids), prompts))
    return found


def _telling_columns(trained: Iterable[Row], held_out: Iterable[Row]) -> list[str]:
    """Those that differ among the training rows, and that the held-out rows fill too."""
    filled = {column for row in held_out for column, value in row.items() if value is not None}
    trained = list(trained)
    return [column for column in filled if len({_key(row, [column]) for row in trained}) > 1]


def _key(row: Row, columns: list[str]) -> bytes:
    return content_digest("", {column: row.get(column) for column in columns})


def _by_prompt(prompts: PromptSet, only: set[str] | None = None) -> dict[str, dict[int, Row]]:
    """The rows by their prompt's words: the same whatever the spacing, as text or as a user's message."""
    rows = collections.defaultdict[str, dict[int, Row]](dict)
    for index in range(len(prompts)):
        (row,) = prompts.rows([index])
        prompt = row["prompt"]
        if not isinstance(prompt, str):
            spoken = [message for message in prompt if message["role"] != "system"] or prompt
            prompt = " ".join(str(message.get("content") or "") for message in spoken)
        text = " ".join((prompt if prompts.images is None else " ".join(MARK.split(prompt))).split())
        if only is None or text in only:
            rows[text][index] = row
    return rows
