import math

import pytest

from gfcr_jax import UserError
from gfcr_jax.reporting import COMPILED, Curve, Goal, comparison, spent_tokens
from gfcr_jax.reporting._costs import modelled_seconds


def curve(*accuracies, seed=0, tokens=100, error=None):
    """Each step spends `tokens` in 2 seconds, and the first compiles for a minute more."""
    rows = [
        {"step": step, "eval/accuracy": accuracy}
        | ({"tokens/generated": tokens, "step_time": 2} if step else {})
        for step, accuracy in enumerate(accuracies)
    ]
    if len(rows) > 1:
        rows[1] |= {"step_time": 62, COMPILED: 1}
    return Curve.of(rows, workdir="w", seed=seed, error=error)


def test_tokens_count_what_was_generated_trained_replayed_and_probed():
    row = {"tokens/generated": 1, "tokens/trained": 20, "tokens/replayed": 300, "tokens/dropped": 7}
    assert spent_tokens(row | {"a/probed_tokens": 4000, "b/probed_tokens": 50_000}) == 54_321


def test_tokens_count_what_was_supervised_and_what_a_teacher_read_in_training():
    free = {"eval/distill/teacher_tokens": 300, "total/distill/teacher_tokens": 4000}
    assert spent_tokens({"tokens/supervised": 1, "distill/teacher_tokens": 20} | free) == 21


@pytest.mark.parametrize(
    ("counter", "seconds"),
    [
        ("decode/steps", 4.54e-3),  # 15.2 GB at 3.35 TB/s
        ("decode/tokens", 30.7e-6),  # 15.2 GFLOP at 494.5 TFLOP/s
        ("microbatches/forward_tokens", 30.7e-6),
        ("selector/probed_tokens", 30.7e-6),
        ("distill/teacher_tokens", 30.7e-6),
        ("microbatches/tokens", 92.2e-6),
        ("decode/kv_tokens", 17.1e-9),  # 28 layers x 4 heads x 128 x 2 x 2 bytes
        ("updates", 63.5e-3),
    ],
)
def test_each_counter_has_its_modelled_price(counter, seconds):
    assert modelled_seconds({counter: 10}) == pytest.approx(10 * seconds, rel=3e-3)


def test_the_cost_is_read_between_evaluations_and_leaves_out_compiling():
    (run,) = comparison({"a": [curve(0.1, 0.3, 0.5, 0.9, 0.2, 1)]}, Goal(0.6)).runs["a"]
    assert (run.tokens, run.seconds, run.failure) == (pytest.approx(225), pytest.approx(4.5), None)


@pytest.mark.parametrize(("measured", "counted"), [(80, 20), (15, 15)])
def test_a_large_first_step_is_not_forgiven_with_its_compiling(measured, counted):
    first = {"step": 1, "tokens/generated": 1000, "step_time": measured, COMPILED: 1}
    second = {"step": 2, "tokens/generated": 100, "step_time": 2, "eval/accuracy": 1}
    (run,) = comparison({"a": [Curve.of([first, second], workdir="w", seed=0)]}, Goal(1)).runs["a"]
    assert run.seconds == pytest.approx(counted + 2)


def test_a_run_that_never_arrives_or_arrives_past_the_cap_counts_as_twice_the_cap():
    late, short, broken = curve(0, 0.1, 0.2, 0.55), curve(0, 0.1, 0.2, tokens=10), curve(error="It broke.")
    result = comparison({"a": [late, short], "b": [broken]}, Goal(0.5, 250))
    assert [(run.tokens, run.seconds) for run in result.runs["a"]] == [(500, 10), (500, 100)]
    assert result.runs["b"][0].tokens == 500 and math.isnan(result.runs["b"][0].seconds)
    for line in ("spent the cap, with an accuracy of 0.200", "ended after 20 tokens", "b, seed 0: It broke."):
        assert line in str(result) and line in result.html


def test_with_no_goal_the_target_is_what_every_baseline_run_reached():
    curves = {
        "base": [curve(0, 0.4, 0.8), curve(0, 0.2, 0.4, 0.3, seed=1)],
        "new": [curve(0, 0.8, 0.8), curve(0, 0.1, 0.1, seed=1)],
    }
    result = comparison(curves, Goal())
    assert (result.target, result.cap) == (0.4, 300)
    assert [[run.tokens for run in runs] for runs in result.runs.values()] == [[100, 200], [50, 600]]
    base, new = (" ".join(line.split()) for line in str(result).splitlines()[5:7])
    assert base.startswith("base 2 of 2 0.550 +- 0.354 150 +- 71 ")
    assert new.startswith("new 1 of 2 0.450 +- 0.495 325 +- 389 (2.17) ")


def test_with_only_a_cap_the_target_is_what_was_reached_within_it():
    climbing = curve(0, 0.1, 0.2, 0.55)  # its last evaluation is at 300 tokens
    for curves in ({"base": [climbing]}, {"base": [curve(0, 0)], "new": [climbing]}):
        result = comparison(curves, Goal(cap=250))
        (run,) = result.runs[list(curves)[-1]]
        assert (result.target, run.tokens, run.failure) == (0.2, 200, None)


def test_names_and_errors_stay_text_and_a_start_at_the_target_costs_nothing():
    evil = "<script>alert(1)</script>"
    result = comparison({evil: [curve(0.9)], "b": [curve(error=evil)]}, Goal(0.5))
    assert "<script" not in result.html and result.html.count("&lt;script&gt;") == 3  # the note has one
    assert result.runs[evil][0].tokens == 0


def test_a_capped_run_evaluates_fifty_times_whatever_the_size_of_its_steps():
    for size in (7, 20):
        assert sum(Goal(cap=1400).wants_evaluation(at, at + size) for at in range(0, 1400, size)) == 50


@pytest.mark.parametrize(
    "goal", [{"target": 80}, {"target": 0}, {"cap": 0}, {"cap": math.nan}, {"cap": "1e6"}]
)
def test_an_impossible_goal_is_refused(goal):
    with pytest.raises(UserError, match="such as"):
        Goal(**goal)


@pytest.mark.parametrize(
    ("base", "new", "target"),
    [
        ([curve(0.2, 0.6), curve(0.2, 0.1), curve(0.2, 0.3, error="It broke.")], curve(0.2, 0), 0.6),
        ([curve(0.2, 0.1)], curve(0.2, 0.5), 0.5),
        ([curve(0, 0)], curve(0, 0), 1),
    ],
)
def test_the_default_target_is_never_where_the_runs_started(base, new, target):
    result = comparison({"base": base, "new": [new]}, Goal())
    assert result.target == target and result.runs["new"][0].tokens > 0
