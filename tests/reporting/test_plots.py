"""Which metrics get a plot, for runs with a reward and without."""

import re
from pathlib import Path

import pytest

import gfcr_jax as gfcr
from gfcr_jax.reporting._ledger import savings, token_ledger
from gfcr_jax.reporting._logs import read_logs
from gfcr_jax.reporting._plots import over_steps
from gfcr_jax.reporting._topics import topics
from tests.reporting.logs import DISTILLED, SUPERVISED, config, part, rollout, rows, write_run

BY_TOPIC = {
    "Held-out": ["eval/accuracy", "eval/hard/accuracy"],
    "Updates": ["loss", "grad_norm", "learning_rate"],
    "Rewards": ["reward", "rewards/exact/mean", "rewards/style/mean", "rewards/logged/tests"],
    "Sources": ["sources/a/reward", "sources/b/reward", "sources/a/groups/closed"],
    "Transforms": ["mine/share"],
    "Objective": ["my_ratio"],
}


@pytest.mark.parametrize("record", [config(part("mine")), None])
def test_each_metric_is_plotted_under_its_topic(record, tmp_path):
    line = {name: 1 for names in BY_TOPIC.values() for name in names}
    unplotted = {"tokens/trained": 5, "time": 9, "rewards/scored_early": 2, "rewards/exact/crashes": 0}
    folder = write_run(tmp_path / "run", [{"step": 1} | line | unplotted], config=record)
    found = topics(read_logs([folder]))
    assert {topic.title: list(topic.plotted) for topic in found} == BY_TOPIC
    assert [name for topic in found for name in topic.zero] == ["rewards/exact/crashes"]


def test_with_many_sources_each_reward_is_plotted_and_the_rest_are_named(tmp_path):
    line = {f"sources/{at}/{key}": 1 for at in range(50) for key in ("accuracy", "reward")}
    (topic,) = topics(read_logs([write_run(tmp_path / "run", [{"step": 1} | line])]))
    assert {f"sources/{at}/reward" for at in range(50)} <= set(topic.plotted)
    assert len(topic.plotted) == 60 and {*topic.plotted, *topic.left_out} == set(line)


def test_one_spike_of_the_gradient_in_a_long_run_stays_visible(tmp_path):
    metrics = rows(4000, lambda step: {"grad_norm": 120 if step == 777 else 1}, usual={})
    (plot,) = over_steps(read_logs([write_run(tmp_path / "run", metrics)]), {"grad_norm": "Norm"})
    assert ">100</text>" in plot.svg


def titles(page):
    """Of the plots, each of which must have a line or a bar."""
    figures = re.findall(r"<figcaption>(.*?)</figcaption>(.*?)</figure>", page)
    assert all("clip-path" in svg for _, svg in figures)
    return [title for title, _ in figures]


def test_a_supervised_run_shows_its_loss_and_its_tokens(tmp_path):
    folder = write_run(tmp_path / "run", rows(20, usual=SUPERVISED))
    page = gfcr.report(folder).html
    assert titles(page) == [
        *("Against steps", "Against tokens supervised", "Against seconds"),
        *("Loss", "Gradient norm, before clipping", "Learning rate", "Entropy of trained tokens"),
    ]
    assert "<small>training loss (thin lines)</small>" in page
    assert token_ledger(*read_logs([folder])) == {"Supervised": 18_000}


def test_a_distilled_run_shows_its_kl_and_calls_no_answer_wrong(tmp_path):
    metrics = rows(20, lambda step: {"groups/single": 0}, lambda step: {"distill/kl": 0.3}, DISTILLED)
    folder = write_run(tmp_path / "run", metrics, [rollout(1, correct=False, reward=0.0)])
    page = gfcr.report(folder).html
    assert {"distill/kl", "eval/distill/kl", "Loss"} <= set(titles(page))
    assert "held-out KL from the teacher (dots)" in page
    assert not any(text in page for text in ("Prompt difficulty", "0 of 1 correct", "rollout wrong"))
    assert savings(*read_logs([folder])) == {"Tokens read by a teacher": 30_000}


def test_a_run_of_format_1_has_its_transforms_plotted():
    folder = Path(__file__).parents[1] / "checkpoint" / "fixtures" / "format_1" / "run"
    assert {"greso/explore_easy", "rewards/even_start/mean"} <= set(titles(gfcr.report(folder).html))
