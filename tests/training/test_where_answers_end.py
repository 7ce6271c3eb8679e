"""Training and evaluation end a completion at the same place, and read it in the same way."""

import collections
import dataclasses
import json

import jax.numpy as jnp
import pytest

import gfcr_jax as gfcr
from gfcr_jax.core import Needs, Status, Transform
from tests import stop_support
from tests.support import make_context, make_host, make_spec, running_pool, with_tokens

BOXES = [rf"\boxed{{{number}}}" for number in range(1, 12)]
THINKING = "{% for m in messages %}{{ m.content }} {% endfor %}<think>\n"


def recording(config, words):
    """Gives the config prompts, and a reward that notes the completions of each part of the run."""
    seen = collections.defaultdict(list)

    def reward(completions, part, **columns):
        for text, name in zip(completions, part, strict=True):
            seen[name].append(text)
        return [None if name == "unscored" else -2.0 for name in part]

    config.reward = reward
    config.data.train = [{"prompt": word, "part": "train"} for word in words]
    config.data.eval = [{"prompt": f"{word} {word}", "part": "eval"} for word in words]
    config.data.eval += [{"prompt": " ".join(words[:3]), "part": "unscored"}]
    return seen


@pytest.mark.slow
def test_a_run_stops_at_its_strings_in_training_and_in_evaluation(tmp_path):
    words = [f"{letter}.x" for letter in "abcdefgh"]
    config = stop_support.word_config(tmp_path, words)
    seen, config.pipeline, config.steps = recording(config, words), "april", 2
    config.sampling.stop = ["x a.", "x b", "x c.x", "x d.", "x e.", "x f.", "x g", "x h"]  # any second word
    last = gfcr.train(config, tmp_path / "run")[-1]
    for part in ("train", "eval"):
        long = [text for text in seen[part] if " " in text]
        assert long and all(text[2:] in config.sampling.stop for text in long)
    assert last["completions/clipped_ratio"] == 0 and last["eval/mean_length"] <= 2
    assert last["reward"] == last["eval/reward"] == -2


def trimmed(*, in_evaluation):
    """A user's pipeline, which cuts every rollout to one token once the generator is done."""

    def apply(state, pool, context):
        return state, pool.replace(length=jnp.minimum(pool.length, 1)), {}

    trim = Transform(name="trim", phase="generate", in_evaluation=in_evaluation, apply=apply)
    trim = dataclasses.replace(trim, needs=lambda spec: Needs(spare_members=1))
    return lambda config: gfcr.chain(
        gfcr.generate.sync(), trim, gfcr.filter.reward(config.reward), gfcr.filter.group_advantage()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pipeline", "stops"),
    [
        (lambda config: gfcr.recipes.grpo(config).add(gfcr.control.stop_at_answer(every=1)), True),
        (trimmed(in_evaluation=True), True),
        (trimmed(in_evaluation=False), False),
    ],
    ids=["stop_at_answer", "declared", "not declared"],
)
def test_evaluation_runs_the_transforms_that_ask_for_it(tmp_path, pipeline, stops):
    config = stop_support.word_config(tmp_path, BOXES)
    seen = recording(config, BOXES[:8])
    config.pipeline = pipeline
    assert gfcr.evaluate(config, samples=0)["eval"]["unscored"] == 1
    assert (max(text.count("boxed") for text in seen["eval"]) == 1) == stops


def test_every_early_exit_asks_for_it_and_pruning_does_not():
    assert gfcr.control.stop_when(lambda completions: []).in_evaluation
    for knows_the_gold in (lambda completions, answer: [], gfcr.rewards.math()):
        assert not gfcr.control.stop_when(knows_the_gold).in_evaluation
    assert gfcr.control.stop_repetition().in_evaluation
    assert not gfcr.control.prune_branches(1).in_evaluation


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [({}, [False, False, True, False]), ({"pattern": "</think>"}, [False, True, True, True])],
)
def test_a_guess_in_the_reasoning_is_no_reason_to_exit_early(tmp_path, pattern, expected):
    tokenizer, exit_ = (
        stop_support.characters(tmp_path, THINKING),
        gfcr.control.stop_at_answer(**pattern, every=1),
    )
    texts = [r"\boxed{7}", r"\boxed{7}</think>So", r"</think>\boxed{7}", r"</think><think>\boxed{7}"]
    spec = make_spec(exit_, groups=1, tokens=16)
    prompts = gfcr.data.load_prompts([{"prompt": "3 + 4?"}], tokenizer, max_prompt_tokens=16)
    context = dataclasses.replace(make_context(spec), host=make_host(prompts, tokenizer))
    pool = with_tokens(running_pool(spec, [0]), [list(map(tokenizer.encode, texts))])
    _, pool, _ = exit_.apply(exit_.init(spec), pool, context)
    assert (pool.status[0] == Status.STOPPED).tolist() == expected


@pytest.mark.slow
def test_unclosed_reasoning_earns_nothing_and_casts_no_vote(tmp_path):
    config = stop_support.word_config(tmp_path, ["hmm", r"\boxed{7}", "<think>"], THINKING)
    config.data.eval = [{"prompt": "hmm " * count, "answer": "7"} for count in range(1, 5)]
    figures = gfcr.evaluate(config, samples=8)["eval"]
    assert figures["accuracy"] == figures["pass@8"] == 0 and "majority@8" not in figures


@pytest.mark.full
def test_a_tool_turn_ends_at_a_string_and_a_call_in_unclosed_reasoning_is_not_run(tmp_path):
    calls, episodes = [], []

    def ping() -> str:
        """Answers."""
        calls.append(1)
        return "pong</tool_call>"

    def reward(transcripts, **columns):
        episodes.extend(transcripts)
        return [0.0] * len(transcripts)

    call = f"<tool_call>{json.dumps({'name': 'ping', 'arguments': {}}, separators=(',', ':'))}</tool_call>"
    config = stop_support.word_config(tmp_path, ["hmm", f"{call}more", "</think>", "<think>"], THINKING)
    config.environment, config.reward, config.sampling.stop = [ping], reward, ["</tool_call>"]
    config.data.eval = [{"prompt": "hmm " * count} for count in range(1, 5)]
    config.sampling.max_prompt_tokens, config.sampling.max_new_tokens = 44, 20
    config.sampling.temperature = 100.0
    gfcr.evaluate(config, samples=16)
    turns = [message["content"] for each in episodes for message in each if message["role"] == "assistant"]
    assert all(turn.endswith(call) and turn.count(call) == 1 for turn in turns if call in turn)
    firsts = [(each[0]["content"], len(each) > 1) for each in episodes if call in each[0]["content"]]
    assert {answered for text, answered in firsts if "</think>" not in text} == {False}
    assert calls
