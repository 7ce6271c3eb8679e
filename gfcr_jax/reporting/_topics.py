"""Sorts the metrics that runs logged into the page's topics. Each metric is in at most one."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gfcr_jax.reporting._logs import Logs

_MOST_PLOTS_A_TOPIC = 60
_UPDATES = {
    "loss": "Loss",
    "grad_norm": "Gradient norm, before clipping",
    "learning_rate": "Learning rate",
    "entropy": "Entropy of trained tokens",
    "kl": "KL from the reference",
    "clip_ratio/region_mean": "Share of tokens clipped",
    "updates/non_finite": "Updates skipped as not finite",
}
_SAMPLING = {
    "completions/mean_length": "Mean length, tokens",
    "decode/occupancy": "Slot occupancy",
    "tokens/stale_fraction": "Share of the batch from an older policy",
    "stale/mean_age": "Age of stale and replayed tokens, steps",
    "completions/clipped_ratio": "Share of rollouts truncated",
}
_TITLES = _UPDATES | _SAMPLING | {"reward": "Shaped reward", "accuracy": "Share correct"}
# What every run logs for its accounts. Whatever else is left over came from the objective.
_BOOKKEEPING = {
    *("step", "step_time", "time", "total", "rounds", "updates", "microbatches", "frac_reward_zero_std"),
    *("prompts", "groups", "rollouts", "tokens", "completions", "decode", "sampling", "stale"),
}
_OF_A_SOURCE = ("reward", "accuracy", "mean_length")


class Topic(NamedTuple):
    title: str
    plotted: dict[str, str]
    """The title of each metric's plot."""
    zero: list[str]
    """Metrics that are zero at every step of every run, and so get no plot."""
    left_out: list[str]
    """Metrics beyond the most that a topic plots."""


def topics(runs: Sequence[Logs]) -> list[Topic]:
    logged = sorted({name for run in runs for name in run.names})
    remaining = set(logged)

    def topic(title: str, names: Iterable[str]) -> Topic:
        own = [name for name in dict.fromkeys(names) if name in remaining]
        remaining.difference_update(own)
        moving = [name for name in own if any(np.any(run.column(name, 0)) for run in runs)]
        plotted = {name: _TITLES.get(name, name) for name in moving[:_MOST_PLOTS_A_TOPIC]}
        zero = [name for name in own if name not in moving]
        return Topic(title, plotted, zero, moving[_MOST_PLOTS_A_TOPIC:])

    def under(prefix: str) -> list[str]:
        return [name for name in logged if name.startswith(prefix)]

    rewards = sorted(under("rewards/"), key=lambda name: not name.endswith("/mean"))
    found = [
        topic("Held-out", sorted(under("eval/"), key=lambda name: name.count("/"))),
        topic("Updates", _UPDATES),
        topic("Rewards", ["reward", "accuracy", *(name for name in rewards if "/scored_early" not in name)]),
        topic("Sources", sorted(under("sources/"), key=_rank_in_a_source)),
        topic("Sampling", _SAMPLING)._replace(zero=[]),
    ]
    remaining.difference_update(rewards)
    found += [
        topic("Transforms", (name for run in runs for name in _of_transforms(run))),
        topic("Objective", (name for name in logged if name.partition("/")[0] not in _BOOKKEEPING)),
    ]
    return [each for each in found if each.plotted or each.zero]


def _rank_in_a_source(name: str) -> int:
    """Every source's reward comes first, so that it is plotted though there are many sources."""
    last = name.rpartition("/")[2]
    return _OF_A_SOURCE.index(last) if last in _OF_A_SOURCE else len(_OF_A_SOURCE)


def _of_transforms(run: Logs) -> list[str]:
    """In the chain's order. A run with no `config.json` has only the form of the names to go by."""
    names = sorted(run.names)
    if run.config is None:
        return [name for name in names if "/" in name and name.partition("/")[0] not in _BOOKKEEPING]
    parts = [part.get("name") for part in run.config["chain"] if isinstance(part, dict)]
    return [name for part in parts for name in names if name.startswith(f"{part}/")]
