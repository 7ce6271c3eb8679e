"""Chooses evaluation prompts from `evaluations.jsonl`, and gathers each one's answers across steps and runs.

The file may hold gigabytes. One pass notes where each line is, and then only the chosen lines are read again.
"""

import array
import collections
import dataclasses
import hashlib
import itertools
import json
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gfcr_jax.errors import UserError
from gfcr_jax.reporting._logs import Logs
from gfcr_jax.reporting._texts import excerpt, shortened
from gfcr_jax.reporting._thumbnails import Gallery, Thumbnail
from gfcr_jax.storage import Row, logged_rows

_FILE = "evaluations.jsonl"
_MOST_STEPS = 6
_MOST_PROMPTS = 40
_MOST_CHARACTERS_IN_ALL = 1_500_000
_LONGEST_TEXT = 6000
_SHORTEST_LIMIT = 1500
_LONGEST_LABEL = 90

_Key = tuple[bytes, int]
"""A digest of a prompt's content, and how many earlier prompts of the evaluation had the same."""


class ShownAnswer(NamedTuple):
    step: int
    text: str
    verdict: str
    """`correct`, `wrong` or `unscored`."""
    reward: float | None
    length: int | None


class Prompt(NamedTuple):
    set: str
    text: str
    thumbnails: list[Thumbnail]
    gold: str | None
    answers: list[list[ShownAnswer]]
    """For each run, by step."""


class Answers(NamedTuple):
    prompts: list[Prompt]
    prompts_in_all: int
    steps: int
    """The most that are shown of any run."""
    steps_in_all: int

    def label(self, prompt: Prompt) -> str:
        """For the menu. It skips what the prompts of a set begin with, such as a system prompt."""
        texts = [each.text for each in self.prompts if each.set == prompt.set]
        return f"{prompt.set}: {excerpt(prompt.text, texts, _LONGEST_LABEL)}"


class _Line(NamedTuple):
    step: int
    start: int
    end: int
    correct: int
    checksum: int
    """Of the completion."""


@dataclasses.dataclass(frozen=True)
class _Index:
    """Where a run's answers are, at the steps that are shown."""

    lines: dict[_Key, list[_Line]]
    sets: dict[_Key, str]
    illustrated: dict[_Key, list[_Line]]
    """A line with the prompt's thumbnails, which not every evaluation writes."""
    steps_in_all: int


def evaluation_answers(runs: Sequence[Logs]) -> Answers:
    """As many prompts as fit the page, with their answers at evenly spaced evaluations of each run."""
    indexes = [_index(run) for run in runs]
    ranked = _ranked(indexes)
    limit = max(_LONGEST_TEXT // len(runs), _SHORTEST_LIMIT)
    prompts, size, gallery = [], 0, Gallery()
    for key in ranked[:_MOST_PROMPTS]:
        rows = [_read(run, index.lines.get(key, [])) for run, index in zip(runs, indexes, strict=True)]
        if not (first := next(itertools.chain(*rows), None)):
            continue
        illustrated = (
            _read(run, index.illustrated.get(key, [])) for run, index in zip(runs, indexes, strict=True)
        )
        prompt = Prompt(
            str(first.get("set", "")),
            *gallery.shown(next(itertools.chain.from_iterable(illustrated), first), _LONGEST_TEXT),
            None if first.get("answer") is None else shortened(str(first["answer"]), _SHORTEST_LIMIT),
            [[_answer(row, limit) for row in each] for each in rows],
        )
        prompts.append(prompt)
        size += sum(len(answer.text) for each in prompt.answers for answer in each)
        if size >= _MOST_CHARACTERS_IN_ALL:
            break
    steps = max(index.steps_in_all for index in indexes)
    return Answers(prompts, len(ranked), min(steps, _MOST_STEPS), steps)


def _index(run: Logs) -> _Index:
    packed: dict[_Key, array.array[int]] = collections.defaultdict(lambda: array.array("q"))
    sets: dict[_Key, str] = {}
    illustrated: dict[_Key, list[_Line]] = {}
    steps: list[int] = []
    copies: dict[bytes, dict[str, int]] = {}
    start = 0
    try:
        for row, end in logged_rows(run.folder / _FILE):
            if steps[-1:] != [row["step"]]:
                steps.append(row["step"])
                copies = {}
            content = json.dumps(row["prompt"], sort_keys=True).encode()
            digest = hashlib.blake2b(content, digest_size=8).digest()
            same = copies.setdefault(digest, {})
            key = digest, same.setdefault(f"{row.get('set')}/{row.get('prompt_id')}", len(same))
            checksum = zlib.crc32(row["completion"].encode(errors="replace"))
            packed[key].extend(line := _Line(row["step"], start, end, bool(row.get("correct")), checksum))
            if row.get("thumbnails"):
                illustrated[key] = [line]
            sets.setdefault(key, str(row.get("set")))
            start = end
    except (KeyError, AttributeError, OverflowError) as error:
        raise UserError(
            f"The {_FILE} of {run.name} has a line that training did not write ({error!r}). "
            "Restore the file, or move it away."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot read {run.folder / _FILE}: {error.strerror or error}.") from None
    steps = sorted(set(steps))
    shown = {steps[round(at)] for at in np.linspace(0, len(steps) - 1, min(len(steps), _MOST_STEPS))}
    lines = {}
    for key, numbers in packed.items():
        every = map(_Line._make, np.reshape(numbers, (-1, len(_Line._fields))).tolist())
        if by_step := {line.step: line for line in every if line.step in shown}:
            lines[key] = sorted(by_step.values())
    return _Index(lines, sets, illustrated, len(steps))


def _ranked(indexes: Sequence[_Index]) -> list[_Key]:
    """Prompts whose verdict changes in the most runs come first, then those whose text does.

    The sets take turns, so that each is shown, even one that only some of the runs have.
    """

    def interest(key: _Key) -> tuple[int, int]:
        histories = [index.lines.get(key, []) for index in indexes]
        verdicts = sum(len({line.correct for line in lines}) > 1 for lines in histories)
        return verdicts, sum(len({line.checksum for line in lines}) > 1 for lines in histories)

    by_set = collections.defaultdict(list)
    for key in dict.fromkeys(key for index in indexes for key in index.lines):
        by_set[tuple(index.sets.get(key) for index in indexes)].append(key)
    most_shared_first = sorted(by_set, key=lambda sets: sets.count(None))
    queues = [sorted(by_set[sets], key=interest, reverse=True) for sets in most_shared_first]
    return [key for turn in itertools.zip_longest(*queues) for key in turn if key]


def _read(run: Logs, lines: list[_Line]) -> list[Row]:
    if not lines:
        return []
    rows = []
    try:
        with (run.folder / _FILE).open("rb") as file:
            for line in lines:
                file.seek(line.start)
                # Damaged lines, which the index skipped, may lie before it.
                rows.append(json.loads(file.read(line.end - line.start)[:-1].rpartition(b"\n")[2]))
    except (OSError, ValueError):  # the run resumed meanwhile, and cut its log back to a checkpoint
        pass
    return rows


def _answer(row: Row, limit: int) -> ShownAnswer:
    reward = row.get("reward")
    verdict = "correct" if row.get("correct") else "unscored" if reward is None else "wrong"
    return ShownAnswer(row["step"], shortened(row["completion"], limit), verdict, reward, row.get("length"))
