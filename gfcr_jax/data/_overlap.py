"""Finds the training prompts that an evaluation set holds too."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gfcr_jax.data._duplicates import content_digest
from gfcr_jax.data._prompt_set import PromptSet


class Overlap(NamedTuple):
    training_ids: list[int]
    evaluation_prompts: int


def overlap(training: PromptSet, held_out: Iterable[PromptSet]) -> list[Overlap]:
    """For each held-out set, what it shares with the training prompts.

    The prompt decides, since two files often write one answer in two ways. But a prompt such as "Play the
    game" is shared by many tasks, which their other columns tell apart. There the whole row must match.
    """
    contents_by_set = [_contents_by_prompt(each) for each in held_out]
    if not contents_by_set:
        return []
    matches = collections.defaultdict(list)
    for index, (text, row) in enumerate(_texts(training)):
        if any(text in contents for contents in contents_by_set):
            matches[text].append((index, content_digest(text, row)))
    found = []
    for contents in contents_by_set:
        ids, prompts = list[int](), 0
        for text in contents.keys() & matches.keys():
            is_generic = len(contents[text]) > 1 or len(matches[text]) > max(len(training) / 2, 1)
            same = {i: content for i, content in matches[text] if not is_generic or content in contents[text]}
            ids += same
            prompts += len(set(same.values())) if is_generic else 1
        found.append(Overlap(sorted(ids), prompts))
    return found


def _contents_by_prompt(prompts: PromptSet) -> dict[str, set[bytes]]:
    contents = collections.defaultdict(set)
    for text, row in _texts(prompts):
        contents[text].add(content_digest(text, row))
    return dict(contents)


def _texts(prompts: PromptSet) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row, and its prompt's words: the same whatever the spacing, as text or as a user's message."""
    for index in range(len(prompts)):
        (row,) = prompts.rows([index])
        prompt = row["prompt"]
        if not isinstance(prompt, str):
            spoken = [message for message in prompt if message["role"] != "system"] or prompt
            prompt = " ".join(str(message.get("content") or "") for message in spoken)
        yield " ".join(prompt.split()), row
