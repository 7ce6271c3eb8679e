"""A few of each step's trained groups, for people to read."""

import itertools
import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.core import Host, Origin, Pool, Rollout, Status, group_mean, map_rows

_ORIGINS = {value: name.lower() for name, value in vars(Origin).items() if name.isupper()}
_STATUSES = {value: name.lower() for name, value in vars(Status).items() if name.isupper()}
_FIELDS = ("prompt_id", "id", "status", "length", "reward", "valid", "correct", "tokens", "origin", "version")


def take_sample(batch: Pool, groups: int) -> dict[str, jax.Array]:
    """What `describe_sample` needs of the batch's first groups."""
    batch = map_rows(lambda column: column[:groups], batch)
    columns = {name: getattr(batch, name) for name in (*_FIELDS, "parent", "reuses", "source_step")}
    columns["has_reward"] = jnp.isfinite(batch.score) | (batch.reward != 0) | ~batch.scored
    return columns | {"advantage": group_mean(batch.advantage, batch.written), "record": batch.records}


def describe_sample(sample: dict[str, Any], host: Host) -> list[dict[str, Any]]:
    """One JSON object for each rollout. Its `spans` are the stretches of one origin and policy version.

    A group's first rollout has the `thumbnails` of its prompt's images.
    """
    sample, lines = jax.device_get(sample), []
    groups = host.groups(sample["prompt_id"], sample["record"])
    illustrated = set[int]()
    for row, member in np.argwhere(sample["status"] != Status.EMPTY):
        thumbnails = {} if row in illustrated else host.text.thumbnails(groups[row].prompt)
        illustrated.add(row)
        of = {
            name: column[row, member]
            for name, column in sample.items()
            if name not in ("prompt_id", "record")
        }
        tokens, origin, version = (
            of[name][: of["length"]].tolist() for name in ("tokens", "origin", "version")
        )
        stretches = [
            (kind, len(list(run))) for kind, run in itertools.groupby(zip(origin, version, strict=True))
        ]
        texts = _cut(host, tokens, [count for _, count in stretches])
        rollout = Rollout(**vars(groups[row]), id=int(of["id"]), tokens=tokens, origin=origin)
        in_reasoning = getattr(host.completions([rollout])[0], "in_reasoning", False)
        lines.append(
            {
                "prompt_id": int(sample["prompt_id"][row]),
                **_source(host.data, int(sample["prompt_id"][row])),
                "prompt": groups[row].prompt,
                **({"thumbnails": thumbnails} if thumbnails else {}),
                "id": int(of["id"]),
                "completion": "".join(texts),
                **({"in_reasoning": True} if in_reasoning else {}),
                "status": _STATUSES[int(of["status"])],
                "reward": _number(of["reward"]) if of["valid"] and of["has_reward"] else None,
                "correct": bool(of["correct"]),
                "advantage": _number(of["advantage"]),
                "forked_from": int(sample["id"][row, of["parent"]]) if of["parent"] >= 0 else None,
                "replayed_from_step": int(of["source_step"]) if of["reuses"] else None,
                "spans": [
                    {"text": text, "tokens": count, "origin": _ORIGINS[source], "version": policy}
                    for text, ((source, policy), count) in zip(texts, stretches, strict=True)
                ],
            }
        )
    return lines


def _source(prompts: Any, prompt_id: int) -> dict[str, str]:
    # A task that the run proposed has none.
    has_one = len(getattr(prompts, "sources", ())) > 1 and prompt_id < len(prompts)
    return {"source": prompts.source_of(prompt_id)} if has_one else {}


def _cut(host: Host, tokens: list[int], counts: list[int]) -> list[str]:
    """The text in pieces of so many tokens. Decoded alone, a piece may lose a space or half a character."""
    (whole,) = host.texts([tokens])
    prefixes = host.tokenizer.decode([tokens[:end] for end in itertools.accumulate(counts)])
    shared = (len(os.path.commonprefix([whole, each])) for each in prefixes)  # noqa: RUF071
    ends = itertools.accumulate(shared, max, initial=0)
    return [whole[start:end] for start, end in itertools.pairwise(ends)]


def _number(value: np.ndarray) -> float | None:
    return float(value) if math.isfinite(value) else None
