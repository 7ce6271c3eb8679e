"""Turns the logged rollouts into what the page's browser shows."""

import itertools
from typing import Any, NamedTuple

from gfcr_jax.reporting._logs import Logs
from gfcr_jax.reporting._texts import shortened
from gfcr_jax.reporting._thumbnails import Gallery
from gfcr_jax.storage import Row

_MOST_CHARACTERS = 8000


class Stretch(NamedTuple):
    text: str
    kind: str
    """An origin, or `stale` for sampled text that an older policy wrote."""
    note: str


def groups_of(run: Logs) -> list[dict[str, Any]]:
    """The logged groups of rollouts, the latest first."""
    # A step's policy version is the number of earlier steps that updated the weights.
    changes = itertools.accumulate((bool(row.get("updates")) for row in run.metrics), initial=0)
    versions = dict(zip((row["step"] for row in run.metrics), changes, strict=False))
    groups, gallery = [], Gallery()
    for (step, prompt_id), rows in itertools.groupby(run.rollouts, lambda r: (r["step"], r.get("prompt_id"))):
        rollouts = [row | {"spans": _spans(row, versions.get(step, 0))} for row in rows]
        groups.append({"step": step, "prompt_id": prompt_id, "rollouts": rollouts})
    for group in reversed(groups):
        group["prompt"], group["thumbnails"] = gallery.shown(group["rollouts"][0], _MOST_CHARACTERS)
    return groups[::-1]


def _spans(rollout: Row, version: int) -> list[Stretch]:
    spans = rollout.get("spans", [])
    # Long texts are shortened in proportion, so that every span stays visible.
    scale = _MOST_CHARACTERS / max(sum(len(span["text"]) for span in spans), _MOST_CHARACTERS)
    return [
        Stretch(
            shortened(span["text"], max(int(scale * len(span["text"])), 200)),
            "stale" if span["origin"] == "sampled" and span["version"] < version else span["origin"],
            f"{span['tokens']} tokens, {span['origin']}, policy version {span['version']}",
        )
        for span in spans
    ]
