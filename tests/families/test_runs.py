"""Whole runs of a tiny model of each family."""

import jax
import numpy as np
import pytest

import gfcr_jax as gfcr
from tests.checkpoint.support import assert_same_run, lines
from tests.families.tasks import EVERY_FAMILY, keys, right_letters, rows
from tests.support import small_config

GAP = "sampling/sampling_logp_difference/max"


@pytest.mark.full
@pytest.mark.optimised
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_it_learns_under_april_resumes_exactly_and_exports(family, tmp_path):
    held_out = rows(family, 16, seed=1)
    settings = keys(family, tmp_path / "model", steps=150)
    settings |= {"checkpoint__every": 3, "checkpoint__keep": 1}
    gfcr.train(small_config(**settings | {"steps": 6}), tmp_path / "whole")
    gfcr.train(small_config(**settings | {"steps": 3}), tmp_path / "resumed")
    gfcr.train(small_config(**settings | {"steps": 6}), tmp_path / "resumed")
    assert lines(tmp_path / "resumed" / "metrics.jsonl")[2]["tokens/in_flight"] > 0
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")

    gfcr.train(
        small_config(**settings | {"checkpoint__every": 150, "data__eval": held_out, "eval__every": 150}),
        tmp_path / "resumed",
    )
    metrics = lines(tmp_path / "resumed" / "metrics.jsonl")
    accuracy = metrics[-1]["eval/accuracy"]
    print(family, [metrics[0]["reward"], accuracy])
    assert metrics[0]["reward"] < 0.2 and accuracy >= 0.9
    assert max(row.get(GAP, 0) for row in metrics) < 1e-4

    gfcr.export(tmp_path / "resumed", tmp_path / "export")
    prompts = [row["prompt"] for row in held_out]
    if "image" in held_out[0]:
        parts = [
            [{"type": "image", "image": row["image"]}, {"type": "text", "text": "?"}] for row in held_out
        ]
        prompts = [[{"role": "user", "content": content}] for content in parts]
    texts = gfcr.sample(tmp_path / "export", prompts, max_new_tokens=10, temperature=0)
    assert np.mean(np.equal(right_letters(texts, [row["answer"] for row in held_out]), 1)) == accuracy


def steps(count, **settings):
    with gfcr.build(small_config(**settings)) as algorithm:
        state, metrics = algorithm.init(), []
        for _ in range(count):
            state, line = algorithm.step(state)
            metrics.append(line)
        return jax.device_get(state), metrics


@pytest.mark.full
def test_the_driver_samples_and_records_what_the_step_does(tmp_path):
    settings = keys("images-qwen3_5_moe", tmp_path, lora__rank=2)
    (ours, _), (theirs, metrics) = (
        steps(3, **settings, sampling__scheduler=each) for each in ("in_step", "driver")
    )
    np.testing.assert_array_equal(ours.rollouts.pool.tokens, theirs.rollouts.pool.tokens)
    assert ours.rollouts.pool.columns["routing/hashes"].any()
    np.testing.assert_equal(ours.rollouts.pool.columns, theirs.rollouts.pool.columns)
    assert all(line[GAP] < 1e-4 and line["experts/max_load"] > 1 for line in metrics)


@pytest.mark.full
def test_replay_narrows_the_gap_in_bfloat16(tmp_path):
    settings = keys("qwen3_5_moe", tmp_path, dtype="bfloat16", pipeline="grpo")
    (_, replayed), (state, free) = (
        steps(4, **settings, learner__routing_replay=each) for each in (True, False)
    )
    assert not [name for name in state.rollouts.pool.columns if "routing" in name]
    assert max(line[GAP] for line in replayed) < max(line[GAP] for line in free)


def test_a_recurrent_model_refuses_to_speculate(tmp_path):
    def pipeline(config):
        parts = gfcr.generate.sync(), gfcr.filter.reward(config.reward), gfcr.filter.group_advantage()
        return gfcr.Recipe(gfcr.chain(gfcr.replay.speculate(), *parts), gfcr.objectives.grpo())

    with pytest.raises(gfcr.UserError, match="cannot take back a wrong draft"):
        gfcr.build(small_config(**keys("qwen3_5", tmp_path, pipeline=pipeline)))
