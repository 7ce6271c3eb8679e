"""What `generate.supervise` trains on, for rows as people have them."""

import json

import pytest

import gfcr_jax as gfcr
from gfcr_jax.data import RolloutText, load_prompts, load_tokenizer

TURNS = "{% for m in messages %}<|turn|>{{ m.role[0] }}:BODY<|end|>{{ '\\n' }}{% endfor %}"
OPENS = "{% if add_generation_prompt %}<|turn|>a:TAG{% endif %}"
PLAIN = TURNS.replace("BODY", "{{ m.content }}") + OPENS.replace("TAG", "")
AFTER_REASONING = "{{ m.content.split('</think>')[-1] }}"
# As DeepSeek-R1's and Qwen3's do.
DROPS_REASONING = TURNS.replace("BODY", AFTER_REASONING) + OPENS.replace("TAG", "<think>")
KEEPS_THE_LAST = TURNS.replace(
    "BODY", f"{{% if loop.last %}}{{{{ m.content }}}}{{% else %}}{AFTER_REASONING}{{% endif %}}"
) + OPENS.replace("TAG", "")


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


@pytest.fixture
def trained(tokenizer_folder):
    """A row's whole text, with the trained stretches in square brackets."""

    def trained(row, written=PLAIN, column=None, **options):
        eos = "<|end|>" if written else "</s>"
        tokenizer = load_tokenizer(tokenizer_folder(chat_template=written, eos=eos))
        prompts = load_prompts([row], tokenizer, max_prompt_tokens=200, **options)
        solution = RolloutText(prompts.format, tokenizer).solution(prompts.rows([0])[0], column)
        if solution is None:
            return None
        turns = ((by_model, tokenizer.spell(ids)) for by_model, ids in prompts.format.turns(*solution))
        shown = tokenizer.spell(prompts.format.encode(solution.prompt))
        text = shown + "".join(f"[{text}]" if by_model else text for by_model, text in turns)
        return text.replace("<|turn|>", "|").replace("<|end|>", "$")

    return trained


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "completion": "r"},
        {"Prompt": "q", "Completion": "r"},
        {"prompt": chat("q"), "completion": chat("q", "r")[1:]},
        {"prompt": "q", "completion": json.dumps(chat("q", "r")[1:])},
        {"messages": chat("q", "r")},
        {"prompt": "q", "messages": chat("q", "r")},
        {"question": "another", "messages": chat("q", "r")},
        {"prompt": "q", "completion": "r", "tools": float("nan")},
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}]},
    ],
)
def test_each_layout_of_one_turn(row, trained):
    assert trained(row) == "|u:q$\n|a:[r$\n]"


def test_every_reply_of_a_conversation_is_trained_and_nothing_else(trained):
    expected = "|s:be$\n|u:q$\n|a:[r$\n]|u:s$\n|a:[t$\n]"
    assert trained({"messages": chat("q", "r", "s", "t")}, system_prompt="be") == expected
    assert (
        trained({"messages": [{"role": "system", "content": "be"}, *chat("q", "r", "s", "t", "u")]})
        == expected
    )
    assert trained({"prompt": chat("q", "r", "s"), "completion": "t"}) == "|u:q$\n|a:r$\n|u:s$\n|a:[t$\n]"


def test_plain_text_gets_one_eos(trained):
    for value, text in (("r", "r"), ("r</s>", "r"), (42, "42")):
        assert trained({"prompt": "q", "worked": value}, None, "worked") == f"<s>q[{text}</s>]"
    assert trained({"prompt": "q", "info": {"worked": "r"}}, None, "info.worked") == "<s>q[r</s>]"


def test_a_template_that_always_opens_the_next_turn_is_cut_at_its_eos(trained):
    always_opens = TURNS.replace("BODY", "{{ m.content }}") + "<|turn|>a:"
    assert trained({"prompt": "q", "completion": "r"}, always_opens) == "|u:q$\n|a:[r$]"


def test_a_begun_reply_goes_on(trained):
    assert trained({"prompt": chat("q", "So "), "completion": "r"}) == "|u:q$\n|a:So [r$\n]"


def test_reasoning_is_trained_where_the_template_would_cut_it(trained):
    first, second = "<think>x</think>r", "<think>y</think>t"
    assert (
        trained({"prompt": "q", "completion": first}, DROPS_REASONING) == "|u:q$\n|a:<think>[x</think>r$\n]"
    )
    assert trained({"messages": chat("q", first, "s", second)}, KEEPS_THE_LAST) == (
        f"|u:q$\n|a:[{first}$\n]|u:s$\n|a:[{second}$\n]"
    )


def test_the_answer_column_is_the_files_own_and_not_the_gold_answer(trained):
    row = {"question": "q", "answer": "so #### 7", "final": "7"}
    assert trained(row, None, "answer", answer_column="final") == "<s>q[so #### 7</s>]"


def test_a_prompt_that_a_template_wrote_is_kept(trained):
    def few_shot(row):
        return [*chat("x", "y"), *row["prompt"]]

    assert trained({"messages": chat("q", "r")}, template=few_shot) == "|u:x$\n|a:y$\n|u:q$\n|a:[r$\n]"


def test_a_call_that_the_template_ignores_is_written_out_and_a_weightless_reply_is_not_trained(trained):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}
    expected = '|u:q$\n|a:[<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>$\n]'
    assert trained({"prompt": "q", "completion": [call]}) == expected
    messages = chat("q", "r", "s", "t")
    messages[1]["weight"] = 0
    assert trained({"messages": messages}) == "|u:q$\n|a:r$\n|u:s$\n|a:[t$\n]"


def test_a_direct_answer_keeps_its_first_token_and_reasoning_is_never_lost_or_doubled(trained):
    wraps = TURNS.replace("BODY", "{{ '<think></think>' * (m.role != 'user') }}" + AFTER_REASONING)
    direct = {"prompt": "q", "completion": "</think>r"}
    assert trained(direct, wraps + OPENS.replace("TAG", "")) == "|u:q$\n|a:[</think>r$\n]"
    reasoned = {
        "prompt": "q",
        "completion": [{"role": "assistant", "content": "r", "reasoning_content": "why"}],
    }
    assert trained(reasoned, DROPS_REASONING) == "|u:q$\n|a:<think>[why\n</think>\n\nr$\n]"
    with pytest.raises(gfcr.UserError, match="no place for a message's reasoning"):
        trained(reasoned)
    with pytest.raises(gfcr.UserError, match="turns thinking off"):
        trained(reasoned, wraps + OPENS.replace("TAG", "<think></think>"))


def test_rows_with_nothing_to_imitate_and_rows_that_are_unclear(trained):
    assert trained({"prompt": "q", "completion": " "}) is None
    assert trained({"messages": chat("q")}) is None
    with pytest.raises(gfcr.UserError, match="'completion' holds a list of 2 solutions"):
        trained({"prompt": "q", "completion": ["r", "s"]})
    with pytest.raises(gfcr.UserError, match="the role 'function_call'"):
        trained({"messages": [*chat("q"), {"role": "function_call", "content": "f"}, *chat("s", "t")]})
    with pytest.raises(gfcr.UserError, match="two assistant messages"):
        trained({"prompt": "q", "completion": chat("q", "r")[1:] * 2})
