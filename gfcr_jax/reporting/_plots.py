"""The report's plots, as SVG. They go into the page unescaped, so they must hold no text of a run's."""

import contextlib
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gfcr_jax.reporting._arrivals import COSTS, Curve
from gfcr_jax.reporting._logs import Logs

_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#000000", "#8c8c8c", "#6a3d9a", "#9bbb1e"),
)
_MOST_POINTS = 80
_FEW_RUNS = 3  # more get thinner and smoother lines
_WIDE, _NARROW = (4.6, 2.8), (3.6, 2.3)  # inches
_STYLE: dict[Any, Any] = {"svg.fonttype": "none", "font.size": 10, "text.usetex": False}
_LENGTH_BINS = "completions/length_up_to/"

_Merge = Callable[[np.ndarray], Any]


class Plot(NamedTuple):
    title: str
    svg: str


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def learning_curves(runs: Sequence[Logs]) -> tuple[str, list[Plot]]:
    """Words for the best measure of learning that the runs have, and its plots against each kind of cost."""
    words, held_out, trained = _measure(runs)
    tokens = {kind: f"tokens/{kind}" for kind in ("generated", "supervised")}
    kinds = " or ".join(kind for kind, name in tokens.items() if any(run.total(name) for run in runs))
    costs: dict[str, Callable[[Logs], np.ndarray]] = {
        "Steps": lambda run: run.column("step"),
        f"Tokens {kinds}": lambda run: np.sum([run.column(n, 0) for n in tokens.values()], axis=0).cumsum(),
        "Seconds": lambda run: run.column("step_time", 0).cumsum(),
    }
    plots: list[Plot] = []
    for label, cost in costs.items():
        if not (words and any(cost(run).any() for run in runs)):
            continue
        with _plotting(plots, f"Against {label.lower()}", label, _WIDE) as axes:
            for index, (run, name) in enumerate(zip(runs, held_out, strict=True)):
                is_evaluated = name in run.names
                if len(runs) <= _FEW_RUNS or not is_evaluated:
                    alpha = 0.4 if is_evaluated else 1
                    _line(axes, index, len(runs), cost(run), run.column(trained), alpha=alpha, linewidth=1)
                _line(axes, index, len(runs), cost(run), run.column(name), marker="o")
    return words, plots


def _measure(runs: Sequence[Logs]) -> tuple[str, list[str], str]:
    """Words for what is plotted, each run's held-out metric, and the metric of training."""

    def logged(name: str) -> bool:
        return any(name in run.names for run in runs)

    if logged("reward") or any(run.total("eval/accuracy") or run.total("eval/reward") for run in runs):
        ever_correct = [run.total("accuracy") or run.total("eval/accuracy") for run in runs]
        held_out = ["eval/accuracy" if each else "eval/reward" for each in ever_correct]
        dots = "accuracy" if all(ever_correct) else "accuracy, or reward if no answer was ever correct"
        trained = lines = "reward"
    else:
        trained, lines = ("distill/kl", "KL from the teacher") if logged("distill/kl") else ("loss", "loss")
        held_out, dots = [f"eval/{trained}"] * len(runs), lines
    is_evaluated = [name in run.names for run, name in zip(runs, held_out, strict=True)]
    has_lines = logged(trained) and (len(runs) <= _FEW_RUNS or not all(is_evaluated))
    words = {f"held-out {dots} (dots)": any(is_evaluated), f"training {lines} (thin lines)": has_lines}
    return " and ".join(each for each, is_shown in words.items() if is_shown), held_out, trained


def accuracy_by_cost(by_colour: Mapping[str, Sequence[Curve]], target: float) -> list[Plot]:
    """Each setting's mean accuracy and its range over seeds, plotted against each kind of cost."""
    plots: list[Plot] = []
    for column, label in enumerate(COSTS.values()):
        with _plotting(plots, f"Against {label.lower()}", label, _WIDE) as axes:
            axes.axhline(target, color="#8c8c8c", linestyle=":", linewidth=1)
            for shade, curves in by_colour.items():
                if not (known := [curve for curve in curves if curve.accuracy.size]):
                    continue
                x = np.linspace(0, max(curve.spent[-1, column] for curve in known), _MOST_POINTS)
                y = np.array([np.interp(x, curve.spent[:, column], curve.accuracy) for curve in known])
                axes.fill_between(x, y.min(axis=0), y.max(axis=0), color=shade, alpha=0.15, linewidth=0)
                axes.plot(x, y.mean(axis=0), color=shade)
    return plots


def over_steps(runs: Sequence[Logs], titles: Mapping[str, str]) -> list[Plot]:
    """One plot for each metric, with a line for each run that logged it."""
    plots: list[Plot] = []
    last_step = max(run.latest("step", 0) for run in runs)
    for name, title in titles.items():
        columns = [run.column(name) for run in runs]
        values = np.concatenate(columns)
        positive = values[values > 0]
        with _plotting(plots, title, "Steps", _NARROW) as axes:
            # A mean would hide a spike of the gradient, which is what that plot is for.
            merge = np.max if name == "grad_norm" else np.mean
            marker = "o" if name.startswith("eval/") else None
            for index, (run, column) in enumerate(zip(runs, columns, strict=True)):
                _line(axes, index, len(runs), run.column("step"), column, merge, marker=marker)
            axes.update_datalim([(0, 0), (last_step, 0)], updatey=False)
            if name == "grad_norm" and positive.size and positive.max() > 30 * np.median(positive):
                axes.set_yscale("log", nonpositive="mask")
                axes.yaxis.set_major_formatter(_tick)
                axes.yaxis.set_minor_locator(ticker.NullLocator())
            elif np.nanmin(values) >= 0:
                axes.update_datalim([(0, 0)])
                axes.set_ylim(bottom=0)
    return plots


def distributions(run: Logs) -> list[Plot]:
    plots: list[Plot] = []
    steps = run.column("step")
    bins = sorted(int(name.removeprefix(_LENGTH_BINS)) for name in run.names_under(_LENGTH_BINS))
    if any(run.total(f"{_LENGTH_BINS}{end}") for end in bins):
        counts = np.array([run.column(f"{_LENGTH_BINS}{end}", 0)[steps > 0] for end in bins])
        tenth, places = max(counts.shape[1] // 10, 1), np.arange(len(bins))
        with _plotting(plots, "Length distribution", "Tokens, up to", _WIDE) as axes:
            for label, part, shift, shade in (
                ("first tenth of the run", counts[:, :tenth], -0.2, "#b8c4ce"),
                ("last tenth", counts[:, -tenth:], 0.2, "#3c5468"),
            ):
                axes.bar(places + shift, part.sum(axis=1) / max(part.sum(), 1), 0.4, label=label, color=shade)
            axes.set_xticks(places, [f"{end // 1024}k" if end >= 1024 else str(end) for end in bins])
            axes.margins(y=0.2)  # room for the legend
            axes.legend(frameon=False, loc="upper center", ncols=2, borderaxespad=0, columnspacing=1)
    correct, wrong, closed = (run.column(f"groups/{name}") for name in ("all_correct", "all_wrong", "closed"))
    closed = closed - np.nansum([run.column("groups/single"), run.column("groups/replayed")], axis=0)
    if "accuracy" in run.names and (known := np.isfinite(correct) & (closed > 0)).any():
        mixed = closed - correct - wrong
        at, *shares = (_binned(each[known], _MOST_POINTS) for each in (steps, correct, mixed, wrong))
        with _plotting(plots, "Prompt difficulty: share of groups", "Steps", _WIDE) as axes:
            labels, shades = ("all correct", "mixed", "all wrong"), ("#a6dba0", "#2f7fb8", "#f4a582")
            axes.stackplot(at, np.array(shares) / sum(shares), labels=labels, colors=shades)
            axes.legend(loc="lower right")
            axes.margins(0)
    return plots


@contextlib.contextmanager
def _plotting(plots: list[Plot], title: str, x_label: str, size: tuple[float, float]) -> Iterator[Axes]:
    """Yields empty axes, then adds the figure to `plots`. It avoids pyplot, whose state notebooks use."""
    with matplotlib.rc_context(_STYLE):
        # Fixed margins line the plots up, and take a fraction of the time of a computed layout.
        (width, height), figure = size, Figure(figsize=size)
        figure.subplots_adjust(left=0.62 / width, bottom=0.46 / height, right=0.96, top=0.96)
        axes = figure.subplots()
        axes.set_xlabel(x_label)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(_tick)
        axes.spines[["top", "right"]].set_visible(False)
        yield axes
        image = io.StringIO()
        figure.savefig(image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = image.getvalue()
    # An id must be unique in the page. A run's becomes an attribute by which the page can pick it out.
    svg = re.sub(r'<g id="run-(\d+)"', r'<g data-line="\1"', svg[svg.index("<svg") :])
    plots.append(Plot(title, re.sub(r"\s+", " ", re.sub(r'<g id="[^"]*"', "<g", svg))))


def _tick(value: float, position: float) -> str:
    if abs(value) >= 1e4:
        return ticker.EngFormatter(sep="")(value)
    if 0 < abs(value) < 1e-3:
        mantissa, exponent = f"{value:.2e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value:.4g}"


def _line(
    axes: Axes, index: int, runs: int, x: np.ndarray, y: np.ndarray, merge: _Merge = np.mean, **style: Any
) -> None:
    """Draws the line of the run `index`, if it has one."""
    if not (known := np.isfinite(y)).any():
        return
    points, width = (_MOST_POINTS, 1.5) if runs <= _FEW_RUNS else (_MOST_POINTS // 2, 1.1)
    style.setdefault("linewidth", width)
    if known.sum() == 1:  # a line of one point is invisible
        style["marker"] = "o"
    x, y = _binned(x[known], points), _binned(y[known], points, merge)
    axes.plot(x, y, color=colour(index), gid=f"run-{index}", markersize=2 * width, **style)


def _binned(values: np.ndarray, points: int, merge: _Merge = np.mean) -> np.ndarray:
    """Merges neighbours, so that a long run gives a legible curve and a small page."""
    if len(values) <= points:
        return values
    return np.array([merge(part) for part in np.array_split(values, points)])
