"""Real runs of the quickstart that are made to have each fault. Some have two, since compiling is slow."""

import zlib

import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import quickstart
from gfcr_jax.cli import loaded_config
from gfcr_jax.reporting._faults import CHECKS


def no_room_to_answer(config):
    config.sampling.max_new_tokens = 1


def everything_passes(config):
    config.reward = lambda completions, **columns: [1.0] * len(completions)


def each_prompt_always_passes_or_fails(config):
    config.reward = lambda prompts, **columns: [zlib.crc32(prompt.encode()) % 2 for prompt in prompts]


def one_answer_is_paid_for(config):
    def seven(completions, **columns):
        return [float(text == "#7") for text in completions]

    config.steps, config.data.eval = 60, quickstart.problems("eval", 128)
    config.reward = gfcr.filter.reward([quickstart.reward, seven], weights=[0.1, 1])


def length_is_paid_for(config):
    def length(completions, **columns):
        return [len(text) / 20 for text in completions]

    config.steps = 40
    config.reward = gfcr.filter.reward([quickstart.reward, length], weights=[0.1, 1])


def verdicts_flip_and_the_temperature_changes_after_decoding(config):
    rng = np.random.default_rng(0)

    def flaky(completions, answer, **columns):
        return [abs(right - (rng.random() < 0.1)) for right in quickstart.reward(completions, answer)]

    def reheat(state, pool, context):
        return state, pool.replace(temperature=pool.temperature * 3), {}

    config.reward = flaky
    config.pipeline = gfcr.recipes.grpo(config).add(
        gfcr.Transform(name="reheat", phase="score", apply=reheat)
    )


def the_policy_outruns_its_store(config):
    config.pipeline, config.data.train = "repo", quickstart.problems("train", 64)
    config.steps, config.optimizer.learning_rate = 40, 5e-3


FAULTS = {
    no_room_to_answer: {"truncation", "zero_reward"},
    everything_passes: {"saturation"},
    each_prompt_always_passes_or_fails: {"wasted_compute"},
    one_answer_is_paid_for: {"suspected_reward_hacking", "entropy_collapse"},
    length_is_paid_for: {"length_inflation"},
    verdicts_flip_and_the_temperature_changes_after_decoding: {"noisy_verifier", "sampler_drift"},
    the_policy_outruns_its_store: {"stale_replay"},
}


def test_every_check_has_a_run():
    assert set().union(*FAULTS.values()) == set(CHECKS)


@pytest.mark.full
@pytest.mark.parametrize("spoil", FAULTS)
def test_the_fault_is_found_in_training_and_in_the_report(spoil, tmp_path, caplog):
    with loaded_config("quickstart", ["--config.steps=10", "--config.max_idle_steps=0"]) as config:
        config.data.eval, config.eval.every = None, 20
        spoil(config)
        gfcr.train(config, tmp_path)
    found = {finding.name: finding for finding in gfcr.report(tmp_path).findings[tmp_path.name]}
    assert FAULTS[spoil] <= set(found)
    for name in FAULTS[spoil]:
        assert caplog.text.count(f"{name.replace('_', ' ').capitalize()} ({found[name].stage})") == 1
        before = str(config)
        exec(found[name].config, {"config": config, "gfcr": gfcr})
        assert str(config) != before
