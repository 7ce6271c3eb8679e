"""The report's plots, each an SVG image. They hold no run names; the page has the legend."""

import base64
import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gfcr_jax.reporting._arrivals import COSTS, Curve
from gfcr_jax.reporting._logs import Logs

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c8c8c")
_MOST_POINTS = 80
_LENGTH_BINS = "completions/length_up_to/"


class Plot(NamedTuple):
    title: str
    uri: str


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def learning_curves(runs: Sequence[Logs]) -> list[Plot]:
    """Held-out accuracy and training reward, plotted against each kind of cost."""
    costs = {
        "Steps": lambda run: run.column("step"),
        "Tokens generated": lambda run: run.column("tokens/generated", 0).cumsum(),
        "Seconds": lambda run: run.column("step_time", 0).cumsum(),
    }
    plots: list[Plot] = []
    for label, cost in costs.items():
        with _plotting(plots, f"Against {label.lower()}", label) as axes:
            for index, run in enumerate(runs):
                _line(axes, cost(run), run.column("reward"), color=colour(index), alpha=0.4, linewidth=1)
                ever_correct = run.total("accuracy") or run.total("eval/accuracy")
                held_out = "eval/accuracy" if ever_correct else "eval/reward"
                _line(axes, cost(run), run.column(held_out), color=colour(index), marker="o", ms=3)
    return plots


def accuracy_by_cost(by_colour: Mapping[str, Sequence[Curve]], target: float) -> list[Plot]:
    """Each setting's mean accuracy and its range over seeds, plotted against each kind of cost."""
    plots: list[Plot] = []
    for column, label in enumerate(COSTS.values()):
        with _plotting(plots, f"Against {label.lower()}", label) as axes:
            axes.axhline(target, color="#8c8c8c", linestyle=":", linewidth=1)
            for shade, curves in by_colour.items():
                if not (known := [curve for curve in curves if curve.accuracy.size]):
                    continue
                x = np.linspace(0, max(curve.spent[-1, column] for curve in known), _MOST_POINTS)
                y = np.array([np.interp(x, curve.spent[:, column], curve.accuracy) for curve in known])
                axes.fill_between(x, y.min(axis=0), y.max(axis=0), color=shade, alpha=0.15, linewidth=0)
                axes.plot(x, y.mean(axis=0), color=shade)
    return plots


def dynamics(runs: Sequence[Logs]) -> list[Plot]:
    names = {
        "Mean length, tokens": "completions/mean_length",
        "Slot occupancy": "decode/occupancy",
        "Entropy of trained tokens": "entropy",
        "Share of the batch from an older policy": "tokens/stale_fraction",
        "Age of stale and replayed tokens, steps": "stale/mean_age",
        "Share of rollouts truncated": "completions/clipped_ratio",
    }
    plots: list[Plot] = []
    for title, name in names.items():
        if any(run.total(name) for run in runs):
            with _plotting(plots, title, "Steps") as axes:
                for index, run in enumerate(runs):
                    _line(axes, run.column("step"), run.column(name), color=colour(index))
                axes.set_ylim(bottom=0)
    return plots


def distributions(run: Logs) -> list[Plot]:
    plots: list[Plot] = []
    steps = run.column("step")
    bins = sorted(int(name.removeprefix(_LENGTH_BINS)) for name in run.names_under(_LENGTH_BINS))
    if bins:
        counts = np.array([run.column(f"{_LENGTH_BINS}{end}", 0)[steps > 0] for end in bins])
        tenth, places = max(counts.shape[1] // 10, 1), np.arange(len(bins))
        with _plotting(plots, "Length distribution", "Tokens, up to") as axes:
            for label, part, shift, shade in (
                ("first tenth of the run", counts[:, :tenth], -0.2, "#b8c4ce"),
                ("last tenth", counts[:, -tenth:], 0.2, "#3c5468"),
            ):
                axes.bar(places + shift, part.sum(axis=1) / max(part.sum(), 1), 0.4, label=label, color=shade)
            axes.set_xticks(places, [f"{end // 1024}k" if end >= 1024 else str(end) for end in bins])
            axes.legend(frameon=False)
    correct, wrong, closed = (run.column(f"groups/{name}") for name in ("all_correct", "all_wrong", "closed"))
    closed = closed - np.nansum([run.column("groups/single"), run.column("groups/replayed")], axis=0)
    if (known := np.isfinite(correct) & (closed > 0)).any():
        at, *shares = (_binned(each[known]) for each in (steps, correct, closed - correct - wrong, wrong))
        with _plotting(plots, "Prompt difficulty: share of groups", "Steps") as axes:
            labels, shades = ("all correct", "mixed", "all wrong"), ("#a6dba0", "#2f7fb8", "#f4a582")
            axes.stackplot(at, np.array(shares) / sum(shares), labels=labels, colors=shades)
            axes.legend(loc="lower right")
            axes.margins(0)
    return plots


@contextlib.contextmanager
def _plotting(plots: list[Plot], title: str, x_label: str) -> Iterator[Axes]:
    """Yields empty axes, then adds the figure to `plots`. It avoids pyplot, whose state notebooks use."""
    figure = Figure(figsize=(4.2, 2.6), layout="constrained")
    axes = figure.subplots()
    axes.set_xlabel(x_label)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    yield axes
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    plots.append(Plot(title, f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"))


def _line(axes: Axes, x: np.ndarray, y: np.ndarray, **style: object) -> None:
    known = np.isfinite(y)
    style = {"marker": "."} | style if known.sum() == 1 else style  # a line of one point is invisible
    axes.plot(_binned(x[known]), _binned(y[known]), **style)  # type: ignore[arg-type]


def _binned(values: np.ndarray) -> np.ndarray:
    """Means of neighbours, so that a long run gives a legible curve and a small page."""
    if len(values) <= _MOST_POINTS:
        return values
    return np.array([part.mean() for part in np.array_split(values, _MOST_POINTS)])
