"""The result of `gfcr.compare`: a table and a page of accuracy against cost."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from gfcr_jax.reporting._arrivals import COSTS, Arrival, Curve, arrival
from gfcr_jax.reporting._costs import Goal
from gfcr_jax.reporting._page import Page, render

_MOST_PLOTTED = 8


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Comparison(Page):
    """A notebook shows it as the page, and `print` gives its table."""

    target: float
    cap: float
    runs: dict[str, list[Arrival]]
    """By setting, one for each seed."""


def comparison(curves: Mapping[str, Sequence[Curve]], goal: Goal) -> Comparison:
    """Sums up each setting's runs. The first setting is the baseline."""
    from gfcr_jax.reporting import _plots  # training imports this package, and should not wait for matplotlib

    baseline = next(iter(curves))
    cap = goal.cap or float(max(curve.tokens for each in curves.values() for curve in each))
    target, origin = (goal.target, "") if goal.target else _default_target(curves, baseline, cap)
    runs = {name: [arrival(curve, target, cap) for curve in each] for name, each in curves.items()}

    header = ["Setting", "Arrived", "Last accuracy", *COSTS.values()]
    table = {name: _cells(each, runs[baseline]) for name, each in runs.items()}
    notes = [
        f"Cost to a held-out accuracy of {target:.3f}{origin}.",
        f"A run that did not get there counts as twice {cap:,.0f} tokens"
        + ("." if goal.cap else ", the most that any run spent."),
        f"Each cell has the mean and standard deviation over seeds, and in brackets the ratio to {baseline}.",
    ]
    failures = [
        f"{name}, seed {run.seed}: {run.failure or run.error}"
        for name, each in runs.items()
        for run in each
        if run.failure or run.error
    ]
    cheapest = sorted(runs, key=lambda name: (name != baseline, np.mean([run.tokens for run in runs[name]])))
    colours = {name: _plots.colour(index) for index, name in enumerate(cheapest[:_MOST_PLOTTED])}
    plots = _plots.accuracy_by_cost({colours[name]: curves[name] for name in colours}, target)
    html = render(
        "comparison", header=header, table=table, notes=notes, failures=failures, colours=colours, plots=plots
    )
    lines = [*notes, "", *_aligned([header, *([name, *cells] for name, cells in table.items())])]
    text = "\n".join([*lines, "", *failures]).rstrip()
    return Comparison(html=html, _text=text, target=target, cap=cap, runs=runs)


def _default_target(curves: Mapping[str, Sequence[Curve]], baseline: str, cap: float) -> tuple[float, str]:
    """An accuracy that no run started at, if there is one, and the words for where it comes from."""
    evaluated = [curve for each in curves.values() for curve in each if curve.accuracy.size]
    start = max((curve.accuracy[0] for curve in evaluated), default=0)
    bests = [curve.best(cap) for curve in curves[baseline] if not curve.error]
    if improved := [best for best in bests if best > start]:
        which = "every run" if len(improved) == len(curves[baseline]) else "every improving run"
        return min(improved), f", the highest that {which} of {baseline} reached"
    if (best := max((curve.best(cap) for curve in evaluated), default=0)) > start:
        return best, f", the highest that any run reached, since {baseline} did not improve"
    return 1.0, ", since no run improved on its start"


def _cells(runs: list[Arrival], baseline: list[Arrival]) -> list[str]:
    cells = [f"{sum(not run.failure for run in runs)} of {len(runs)}", _spread([r.accuracy for r in runs])]
    for cost in COSTS:
        own, base = (np.array([getattr(run, cost) for run in each]) for each in (runs, baseline))
        has_ratio = runs is not baseline and base.mean() > 0 and np.isfinite(own.mean())
        cells.append(_spread(own) + (f" ({own.mean() / base.mean():.2f})" if has_ratio else ""))
    return cells


def _spread(values: Sequence[float] | np.ndarray) -> str:
    mean = np.mean(values)
    if not math.isfinite(mean):
        return "-"
    decimals = 0 if mean >= 100 else 1 if mean >= 10 else 2 if mean > 1 else 3
    deviation = f" +- {np.std(values, ddof=1):,.{decimals}f}" if len(values) > 1 else ""
    return f"{mean:,.{decimals}f}{deviation}"


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
