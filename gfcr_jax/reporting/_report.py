"""`gfcr.report`: one self-contained page about one or more runs."""

import dataclasses
import os
from typing import Any

from gfcr_jax.errors import UserError
from gfcr_jax.reporting._answers import evaluation_answers
from gfcr_jax.reporting._browser import groups_of
from gfcr_jax.reporting._changes import in_words
from gfcr_jax.reporting._diagnosis import STEPS_BETWEEN_CHECKS, Finding, diagnose
from gfcr_jax.reporting._differences import differences
from gfcr_jax.reporting._ledger import savings, token_ledger
from gfcr_jax.reporting._logs import Logs, read_logs
from gfcr_jax.reporting._page import Page, render
from gfcr_jax.reporting._topics import topics


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Report(Page):
    """A notebook shows it as the page, and `print` gives its diagnosis."""

    findings: dict[str, list[Finding]]
    """By run."""


def report(*workdirs: str | os.PathLike[str]) -> Report:
    """Plots, ledgers, answers and a diagnosis of runs that may still be training. It writes nothing."""
    runs = read_logs(workdirs)
    sections = [_section(run, index) for index, run in enumerate(runs)]
    lines = []
    for run, section in zip(runs, sections, strict=True):
        lines += [f"{run.name}: {section['verdict']}", *section["changes"], *map(str, section["findings"])]
    findings = {section["logs"].name: section["findings"] for section in sections}
    return Report(html=_page(runs, sections), findings=findings, _text="\n".join(lines))


def _section(run: Logs, index: int) -> dict[str, Any]:
    """What the page shows of one run."""
    from gfcr_jax.reporting import _plots  # training imports this package, and should not wait for matplotlib

    findings = diagnose(run.metrics)
    try:
        groups = groups_of(run)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"The rollouts.jsonl of {run.name} has a line that training did not write ({error!r}). "
            "Restore the file, or move it away."
        ) from None
    changes = run.config["changes"] if run.config else []
    return {
        "logs": run,
        "index": index,
        "colour": _plots.colour(index),
        "verdict": _verdict(run, findings),
        "findings": findings,
        "changes": [f"From step {change['from_step']:,}, {in_words(change)}" for change in changes],
        "ledger": token_ledger(run),
        "savings": savings(run),
        "plots": _plots.distributions(run),
        "groups": groups,
    }


def _verdict(run: Logs, findings: list[Finding]) -> str:
    steps = run.latest("step", 0)
    if steps < STEPS_BETWEEN_CHECKS:
        return f"The diagnosis starts at step {STEPS_BETWEEN_CHECKS}, and the run is at step {steps}."
    count = {0: "No findings", 1: "1 finding"}.get(len(findings), f"{len(findings)} findings")
    return f"{count} in {steps:,} steps."


def _page(runs: list[Logs], sections: list[dict[str, Any]]) -> str:
    from gfcr_jax.reporting import _plots

    measure, learning = _plots.learning_curves(runs)
    return render(
        "report",
        runs=sections,
        differences=differences([run.config for run in runs if run.config]),
        measure=measure,
        learning=learning,
        topics=[(topic, _plots.over_steps(runs, topic.plotted)) for topic in topics(runs)],
        answers=evaluation_answers(runs),
    )
