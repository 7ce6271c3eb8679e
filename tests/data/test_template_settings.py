import datetime
import json

import pytest

from gfcr_jax import UserError
from gfcr_jax.data import PromptFormat, load_prompts, load_tokenizer

HI = [{"role": "user", "content": "hi"}]
THINKS = (
    "{% for m in messages %}<|turn|>{{ m.role[0] }}:{% generation %}{{ m.content }}{% endgeneration %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>a:"
    "{% if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
MOMENT = datetime.datetime(2024, 2, 9, 23, 5, 7, tzinfo=datetime.UTC)


@pytest.mark.parametrize(("thinks", "block"), [(True, ""), (False, "<think></think>")])
def test_arguments_reach_the_prompt_and_later_turns(tokenizer_folder, thinks, block):
    folder = tokenizer_folder("$A", THINKS, eos="<|end|>")
    tokenizer = load_tokenizer(folder, chat_template_kwargs={"enable_thinking": thinks})
    expected = f"<|turn|>u:hi<|end|><|turn|>a:{block}"
    assert tokenizer.spell(load_prompts(["hi"], tokenizer, max_prompt_tokens=32).tokens) == expected
    form = PromptFormat(tokenizer)
    later = form.next_turn("hi", HI, tokenizer.eos_ids[0])
    assert tokenizer.spell(later) == expected
    assert form.messages("hi", [(False, later)]) == HI


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"enable_thinkng": False}, "never reads.*Did you mean 'enable_thinking'"),
        ({"content": "x"}, "never reads.*reads enable_thinking"),
        ({"enable_thinking": "false"}, "Write False, without quotes"),
        ({"enable_thinking": object()}, "not plain data"),
        ({"add_generation_prompt": False}, "sets itself"),
        ({"messages": []}, "sets itself"),
        ({"tools": []}, "config.environment"),
        ("enable_thinking=False", "Give a dict"),
    ],
)
def test_arguments_that_cannot_work_are_refused_at_load(tokenizer_folder, kwargs, message):
    with pytest.raises(UserError, match=message):
        load_tokenizer(tokenizer_folder(chat_template=THINKS), chat_template_kwargs=kwargs)


def test_arguments_need_a_template(tokenizer_folder):
    folder = tokenizer_folder(chat_template=None)
    assert not load_tokenizer(folder, chat_template_kwargs={}).has_chat_template
    with pytest.raises(UserError, match="no chat template"):
        load_tokenizer(folder, chat_template_kwargs={"enable_thinking": False})


@pytest.mark.parametrize("form", ["%d %b %Y", "%Y-%m-%d", "%A, %B %-d at %H:%M:%S %Z", "100%%d %%%j", ""])
def test_a_template_sees_the_given_moment(tokenizer_folder, form):
    template = "{% if strftime_now is defined %}{{ strftime_now(" + json.dumps(form) + ") + '.' }}{% endif %}"
    folder = tokenizer_folder(chat_template=template)
    tokenizer, other = load_tokenizer(folder, now=MOMENT), load_tokenizer(folder)
    assert tokenizer.render(HI) == MOMENT.strftime(form) + "."
    assert tokenizer.template_source == other.template_source == template


@pytest.mark.parametrize("start", ["\n", "  ", "\n  "])
def test_a_fixed_clock_changes_nothing_else(tokenizer_folder, start):
    template = start + "{% set day = strftime_now('%d') | int %}\n{{ day > 0 }} {{ messages[0].content }}"
    tokenizer = load_tokenizer(tokenizer_folder(chat_template=template), now=MOMENT)
    assert tokenizer.render(HI) == tokenizer._backend.apply_chat_template(HI, tokenize=False)


def test_the_clock_stands_still_from_loading(tokenizer_folder):
    before = datetime.datetime.now()
    tokenizer = load_tokenizer(tokenizer_folder(chat_template="{{ strftime_now('%Y-%m-%dT%H:%M:%S.%f') }}"))
    after = datetime.datetime.now()
    assert before <= datetime.datetime.fromisoformat(tokenizer.render(HI)) <= after
    assert tokenizer.render(HI) == tokenizer.render(HI)
