"""Profiles: each prompt's difficulty as a JSONL file, from which a run can start warm."""

import hashlib
import json
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from etils import epath

from gfcr_jax.core import History
from gfcr_jax.data import PromptSet
from gfcr_jax.errors import UserError, require

PROFILE = "profile.jsonl"
"""Its name in a run's folder."""
_FIELDS = {"samples": np.int32, "correct": np.int32, "correct_length": np.float32}


def profile_text(history: History, prompts: PromptSet, *, with_prompts: bool = False) -> str:
    """One line for each prompt that has a result."""
    profile = RunningProfile(prompts, with_prompts=with_prompts)
    profile.update(history)
    return profile.text()


class RunningProfile:
    """A profile that caches its lines. An update reads only the prompts whose result has changed."""

    def __init__(self, prompts: PromptSet, *, with_prompts: bool = False):
        self._prompts, self._with_prompts = prompts, with_prompts
        self._known = np.zeros((len(prompts), len(_FIELDS)))
        self._lines = [""] * len(prompts)

    def update(self, history: History) -> None:
        # Tasks that a transform proposed come after the data's prompts, and mean nothing to another run.
        columns = {name: jax.device_get(getattr(history, name))[: len(self._lines)] for name in _FIELDS}
        latest = np.stack(list(columns.values()), axis=1)
        for index in np.flatnonzero((latest != self._known).any(axis=1) & (columns["samples"] > 0)).tolist():
            (row,) = self._prompts.rows([index])
            line = {"digest": _digest(row)} | {name: column[index].item() for name, column in columns.items()}
            line |= {"prompt": row["prompt"]} if self._with_prompts else {}
            self._lines[index] = json.dumps(line, default=str) + "\n"
        self._known = latest

    def text(self) -> str:
        return "".join(self._lines)


def read_profile(source: Any, prompts: PromptSet) -> History:
    """The history of `prompts` in a profile or in a run's folder. Prompts match by content, in any order."""
    path = epath.Path(source).expanduser()
    path = path / PROFILE if path.is_dir() else path
    advice = "Give the output of `gfcr profile`, or the workdir of a run that has saved."
    try:
        known = dict(_parse(path.read_bytes().decode("utf-8-sig").split("\n")))
    except (OSError, ValueError) as error:
        raise UserError(f"config.warm_start: cannot read {path}: {error}. {advice}") from None
    found = np.array([known.get(_digest(*prompts.rows([i])), (0, 0, 0)) for i in range(len(prompts))])
    require(
        found.any(),
        f"config.warm_start: none of the {len(known):,} prompts in {path} is in data.train. Profile that.",
    )
    columns: list[Any] = [found[:, i].astype(dtype) for i, dtype in enumerate(_FIELDS.values())]
    return History(*columns)


def _parse(lines: Iterable[str]) -> Iterable[tuple[str, tuple[float, ...]]]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
            digest, (samples, correct, length) = str(entry["digest"]), (entry[name] for name in _FIELDS)
            sound = (
                type(samples) is type(correct) is int
                and 0 <= correct <= samples < 2**31
                and 0 <= length < math.inf
            )
        except (ValueError, KeyError, TypeError, RecursionError):
            sound = False
        if not sound:
            raise ValueError(f"line {number} is not a digest with valid counts ({', '.join(_FIELDS)})")
        yield digest, (samples, correct, length)


def _digest(row: dict[str, Any]) -> str:
    content = json.dumps([row["prompt"], row["answer"]], sort_keys=True, default=str)
    return hashlib.blake2b(content.encode(), digest_size=12).hexdigest()
