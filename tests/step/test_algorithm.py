"""The step as users call it: built from a config, and from parts."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gfcr_jax as gfcr
from gfcr_jax import quickstart
from tests.support import small_config

NOT_FROM_THE_STEP = ("total/", "eval/", "time", "step_time")


def from_parts(reward=quickstart.reward, **changes):
    tokenizer = gfcr.data.load_tokenizer(quickstart.MODEL)
    parts = {
        "model": gfcr.models.load(quickstart.MODEL),
        "prompts": gfcr.data.load_prompts(quickstart.problems("train", 24), tokenizer, max_prompt_tokens=48),
        "chain": gfcr.chain(gfcr.generate.sync(), gfcr.filter.reward(reward), gfcr.filter.group_advantage()),
        "objective": gfcr.objectives.grpo(),
        "optimizer": optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3)),
    }
    return gfcr.Algorithm(**parts | {"groups": 4, "max_new_tokens": 24} | changes)


def steps(algorithm, state, count):
    lines = []
    for _ in range(count):
        state, metrics = algorithm.step(state)
        lines.append(metrics)
    return state, lines


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    """The metrics and the rollouts of `gfcr.train`."""
    folder = tmp_path_factory.mktemp("run")
    lines = gfcr.train(small_config(), folder)
    rollouts = list(map(json.loads, (folder / "rollouts.jsonl").read_text().splitlines()))
    return [
        {k: v for k, v in line.items() if not k.startswith(NOT_FROM_THE_STEP)} for line in lines
    ], rollouts


@pytest.mark.slow
def test_a_built_algorithm_gives_what_train_logs(logged):
    algorithm, lines, rollouts = gfcr.build(small_config()), [], []
    state = algorithm.init()
    for _ in range(3):
        state, metrics = algorithm.step(state, on_rollouts=rollouts.extend)
        lines.append(metrics)
    assert (lines, rollouts) == logged


@pytest.fixture(scope="module")
def rig():
    """An algorithm from parts, and a list of errors for its reward to raise."""
    errors = []

    def reward(completions, answer):
        if errors:
            raise errors.pop()
        return quickstart.reward(completions, answer)

    return from_parts(reward), errors


@pytest.mark.slow
def test_parts_give_the_same_numbers_as_the_config_that_names_them(rig, logged):
    for found, expected in zip(steps(rig[0], rig[0].init(), 3)[1], logged[0], strict=True):
        assert found == pytest.approx({k: v for k, v in expected.items() if k != "learning_rate"}, abs=1e-5)


@pytest.mark.slow
def test_a_copied_state_continues_bit_for_bit_with_one_compilation(rig):
    algorithm = rig[0]
    state, _ = steps(algorithm, algorithm.init(), 1)
    kept = jax.device_get(state)
    ended, expected = steps(algorithm, state, 2)
    again, found = steps(algorithm, kept, 2)
    assert found == expected != steps(algorithm, algorithm.init(seed=1), 3)[1][1:]
    jax.tree.map(np.testing.assert_array_equal, ended, again)
    assert algorithm.program.step._cache_size() == 1


@pytest.mark.slow
def test_a_failing_reward_hands_back_a_state_with_the_same_weights(rig):
    algorithm, errors = rig
    state = algorithm.init()
    before = jax.device_get(state.params)
    errors.append(KeyError("gold"))
    with pytest.raises(gfcr.StepFailed, match="raised KeyError: 'gold'") as failed:
        algorithm.step(state)
    jax.tree.map(np.testing.assert_array_equal, failed.value.state.params, before)
    _, metrics = algorithm.step(failed.value.state)
    assert (metrics["step"], metrics["groups/trained"], metrics["updates"]) == (1, 4, 1)


@pytest.mark.slow
def test_a_used_or_a_traced_state_is_refused_with_the_way_forward(rig):
    algorithm = rig[0]
    state = algorithm.init()
    new, _ = algorithm.step(state)
    with pytest.raises(gfcr.UserError, match=r"jax\.device_get\(state\)"):
        algorithm.step(state)
    with pytest.raises(gfcr.UserError, match=r"algorithm\.program\.step"):
        jax.jit(algorithm.step)(new)
    with pytest.raises(gfcr.UserError, match="takes a state from init or step"):
        algorithm.step((new, {}))
    with pytest.raises(gfcr.UserError, match="takes a state from init or step"):
        algorithm.step(None)


@pytest.mark.slow
def test_the_state_of_an_algorithm_with_other_sizes_is_refused(rig):
    other = from_parts(groups=2)
    with pytest.raises(gfcr.UserError, match=r"state\.rollouts\.pool\.\w+ has shape \(7,.*has \(3,"):
        other.step(rig[0].init())
    with pytest.raises(gfcr.UserError, match=r"has shape \(3,.*has \(7,"):
        rig[0].step(other.init())


@pytest.mark.slow
def test_a_failing_callback_hands_back_the_state_after_the_step(rig):
    algorithm = rig[0]
    expected = steps(algorithm, algorithm.init(), 2)[1][1]
    with pytest.raises(gfcr.StepFailed, match="ZeroDivisionError") as failed:
        algorithm.step(algorithm.init(), on_rollouts=lambda rollouts: 1 / 0)
    assert algorithm.step(pickle.loads(pickle.dumps(failed.value)).state)[1] == expected


@pytest.mark.slow
def test_only_a_models_adapters_learn_and_neither_weights_nor_prompts_are_constants():
    base, tokens = gfcr.models.load(quickstart.MODEL), jnp.array([[3, 4, 5]])
    given = gfcr.models.add_lora(base, rank=2, alpha=4)
    algorithm, before = from_parts(model=given, kl_weight=0.1), base(tokens)
    state, lines = steps(algorithm, algorithm.init(), 2)
    assert lines[0]["kl"] == pytest.approx(0, abs=1e-6) and lines[1]["kl"] > 0
    trained = algorithm.model(state)
    state, _ = algorithm.step(state)
    np.testing.assert_array_equal(given(tokens), before)
    np.testing.assert_array_equal(gfcr.models.without_lora(trained)(tokens), before)
    assert abs(trained(tokens) - before).max() > 1e-4

    traced = algorithm.program.step.trace(state, algorithm.policy, algorithm.prompts)
    assert max((np.size(each) for each in traced.jaxpr.consts), default=0) < algorithm.prompts.tokens.size


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "a/name"}, r"gfcr\.models\.load"),
        ({"prompts": ["1 + 1?"]}, "load_prompts"),
        ({"objective": gfcr.objectives.grpo}, r"gfcr\.objectives\.grpo\(\)"),
        ({"optimizer": optax.adam}, r"optax\.adam\(1e-6\)"),
        ({"chain": gfcr.chain(gfcr.generate.sync(), gfcr.filter.reward("math"))}, "no advantage phase"),
        ({"chain": gfcr.chain(gfcr.generate.sync(), gfcr.filter.group_advantage())}, r"filter\.reward"),
        ({"max_tokens": 8}, "Did you mean max_new_tokens"),
        ({"groups": 2.5}, "whole number"),
        ({"groups": 25}, "only 24 prompts"),
        ({"group_size": 1}, "alone in its group"),
        ({"max_new_tokens": 120}, "context of 128"),
        ({"max_prompt_tokens": 2}, "but a prompt has"),
        ({"temperature": 0}, "above 0"),
    ],
)
def test_a_wrong_part_is_refused_at_once(changes, message):
    with pytest.raises(gfcr.UserError, match=message):
        from_parts(**changes)


def test_tools_that_the_prompts_do_not_show_are_refused():
    recipe = gfcr.recipes.grpo(small_config()).add(gfcr.generate.interact([gfcr.environments.calculator]))
    with pytest.raises(gfcr.UserError, match=r"tools=chain\.tools"):
        from_parts(chain=recipe.chain)


def test_the_settings_have_the_configs_defaults():
    config, fields = gfcr.default_config(), gfcr.step.Settings.__dataclass_fields__.values()
    assert [each.name for each in fields if each.default != config[each.metadata["key"]]] == [
        "max_prompt_tokens"
    ]
