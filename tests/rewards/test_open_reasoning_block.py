"""When the prompt opens `<think>`, a completion that never closes it holds no answer."""

import copy
import pickle

import pytest

from gfcr_jax import data, rewards
from gfcr_jax.core import Origin, Rollout
from gfcr_jax.rewards import Scorer
from tests import stop_support
from tests.support import make_host

TURNS = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\nOPENING{% endif %}"
)
THINKING, DIRECT = TURNS.replace("OPENING", "<think>\n"), TURNS.replace("OPENING", "")
UNMARKED = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
GUESS, ANSWER = r"maybe \boxed{7}", r"hmm</think>\boxed{7}"


def chat(*texts):
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=False)]


def host_for(folder, template, prompt, **settings):
    tokenizer = stop_support.characters(folder, template)
    rows = [{"prompt": prompt, "answer": "7"}]
    return make_host(data.load_prompts(rows, tokenizer, max_prompt_tokens=500, **settings), tokenizer)


def rollout(host, *turns):
    """A turn is the model's text, or an origin with text or with messages."""
    (row,), tokens, origins = host.data.rows([0]), [], []
    for turn in turns:
        origin, content = (Origin.SAMPLED, turn) if isinstance(turn, str) else turn
        if isinstance(content, str):
            ids = host.tokenizer.encode(content)
        else:
            ids = host.data.format.next_turn(row["prompt"], content, tokens[-1])
        tokens, origins = tokens + ids, origins + [origin] * len(ids)
    return Rollout(row=row, prompt=row["prompt"], id=0, tokens=tokens, origin=origins)


def scores(host, *rollouts, reward="math"):
    return Scorer(reward).rollouts(host, rollouts, 0, 1).values[:, 0].tolist()


@pytest.mark.parametrize(
    ("template", "prompt", "is_open"),
    [
        (THINKING, "3 + 4?", True),
        (TURNS.replace("OPENING", "<think>\nOkay,"), "3 + 4?", True),
        (UNMARKED + "<think>", "3 + 4?", True),
        (DIRECT, chat("3 + 4?", "Well <think> let me see"), True),
        (DIRECT, "<|turn|>user\n3 + 4?<end><|turn|>assistant\n<think>\nOkay,", True),
        (None, "User: 3 + 4?\nAssistant: <think>", True),
        (None, "User: 3 + 4?\nAssistant: <think> Okay,", True),
        (TURNS.replace("OPENING", "<think>\n\n</think>\n\n"), "3 + 4?", False),
        (DIRECT, "3 + 4?", False),
        (DIRECT, "3 + 4? Begin with\n<think>", False),
        (DIRECT, chat("3 + 4?", "<think>7</think>It is"), False),
        (DIRECT, [*chat("1 + 1?", "<think>oh"), *chat("3 + 4?")], False),
        (UNMARKED, "3 + 4?\n<think> is a tag that you may use", False),
        (None, "You may use <think> tags. 3 + 4 =", False),
    ],
)
def test_a_guess_counts_unless_the_model_was_left_inside_its_reasoning(tmp_path, template, prompt, is_open):
    host = host_for(tmp_path, template, prompt)
    guess, answer = rollout(host, GUESS), rollout(host, ANSWER)
    assert scores(host, guess, answer) == [float(not is_open), 1]
    votes = list(map(Scorer("math").vote_key, host.completions([guess, answer])))
    assert votes == [None if is_open else "7", "7"]


def test_a_system_prompt_that_speaks_of_the_tag_opens_nothing(tmp_path):
    host = host_for(tmp_path, UNMARKED, "3 + 4?", system_prompt="<think> may be used.")
    assert scores(host, rollout(host, GUESS)) == [1]


def test_a_users_function_sees_the_plain_text_and_may_hand_it_to_a_built_in(tmp_path):
    host, seen = host_for(tmp_path, THINKING, chat("3 + 4?")), []

    def wrapped(completions, answer, **columns):
        seen.extend(completions)
        return rewards.math()(
            completions=pickle.loads(pickle.dumps(copy.deepcopy(completions))), answer=answer
        )

    both = rollout(host, GUESS), rollout(host, ANSWER)
    assert scores(host, *both, reward=wrapped) == [0, 1]
    assert seen == [[{"role": "assistant", "content": text}] for text in (GUESS, ANSWER)]
    assert scores(host, *both, reward=rewards.format_gate("math", otherwise=-1)) == [-1, 1]


def test_forced_tokens_can_close_the_block(tmp_path):
    host = host_for(tmp_path, THINKING, "3 + 4?")
    assert scores(host, rollout(host, (Origin.FORCED, "</think>"), GUESS)) == [1]


@pytest.mark.parametrize("origin", [Origin.ENVIRONMENT, Origin.GUIDANCE])
@pytest.mark.parametrize(("template", "expected"), [(THINKING, 0), (DIRECT, 1)])
def test_each_turn_of_a_chat_is_opened_by_the_template_alone(tmp_path, template, expected, origin):
    host, reply = host_for(tmp_path, template, "3 + 4?"), (origin, chat("Again.\n<think> is a tag"))
    episodes = [rollout(host, first, reply, GUESS) for first in (ANSWER, "<think>hmm")]
    assert scores(host, *episodes) == [expected] * 2


def test_in_plain_text_the_block_stays_open_across_an_observation(tmp_path):
    host, reply = host_for(tmp_path, None, "3 + 4?\n<think>"), (Origin.ENVIRONMENT, " 7 </think> ")
    assert scores(host, rollout(host, "hmm", reply, GUESS), rollout(host, ANSWER, reply, GUESS)) == [0, 1]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("<|User|>3 + 4?<|Assistant|><think>\n", 0),
        (chat("3 + 4?", "<think>Let me see"), 0),
        ("<|im_start|>user\n<think> first<|im_end|>\n<|im_start|>assistant\n", 1),
        ("Reason between <think> and </think>. 3 + 4?", 1),
        (chat("3 + 4? <think>"), 1),
        (None, 1),
    ],
)
def test_without_a_tokenizer_the_rows_prompt_decides(prompt, expected):
    assert rewards.math()([prompt] * 2, [GUESS, ANSWER], answer=["7"] * 2) == [expected, 1]
