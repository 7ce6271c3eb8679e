import pytest

from gfcr_jax import UserError
from gfcr_jax.data import PromptFormat, load_prompts, load_tokenizer

END = 4
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}
TURNS = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|end|>;{% endfor %}<|turn|>assistant:"
WITH_TOOLS = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{% for m in messages %}<|turn|>"
    "{{ 'result' if m.role == 'tool' else m.role }}:{{ m.content }}<|end|>;{% endfor %}<|turn|>assistant:"
)
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TURNS


def said(role, content):
    return {"role": role, "content": content}


@pytest.fixture
def make(tokenizer_folder):
    def make(template=TURNS, **options):
        return PromptFormat(load_tokenizer(tokenizer_folder("$A", template, eos="<|end|>")), **options)

    return make


def shown(format, prompt):
    return format.tokenizer.spell(format.encode(prompt))


@pytest.mark.parametrize("template", [TURNS, WITH_TOOLS, None])
def test_encode_gives_what_the_set_stores_and_only_tools_change_the_fingerprint(make, template):
    rows, options = [{"prompt": "1+1"}], {"max_prompt_tokens": 999, "system_prompt": "Be brief."}
    tokenizer = make(template).tokenizer
    plain, empty, tools = (
        load_prompts(rows, tokenizer, **options, **more) for more in ({}, {"tools": []}, {"tools": [TOOL]})
    )
    assert tools.format.encode("1+1") == tools.tokens.tolist()
    assert plain.format.encode("1+1") == plain.tokens.tolist()
    assert plain.fingerprint == empty.fingerprint != tools.fingerprint


def test_tools_are_shown_by_the_template_or_described(make):
    assert shown(make(WITH_TOOLS, tools=[TOOL]), "hi") == "[add]<|turn|>user:hi<|end|>;<|turn|>assistant:"
    described = shown(make(tools=[TOOL], system_prompt="Be brief."), "hi")
    assert described.startswith("<|turn|>system:Be brief.\n\nYou can call") and '"name": "add"' in described
    assert shown(make(NO_SYSTEM, tools=[TOOL]), "hi").startswith("<|turn|>user:You can call")
    plain = shown(make(None, tools=[TOOL]), "hi")
    assert plain.startswith("You can call") and plain.endswith("\n\nhi")


def test_tools_that_cannot_be_shown_are_refused(make):
    with pytest.raises(UserError, match="schema is"):
        make(tools=[len])
    with pytest.raises(UserError, match="tools cannot be added"):
        make(tools=[TOOL]).encode("<|turn|>user:hi<|end|>;<|turn|>assistant:")


def test_text_and_examples_reach_every_kind_of_chat_prompt_alike(make):
    format = make()
    rendered = shown(format, "Q")
    for prompt in ("Q", [said("user", "Q")], rendered):
        assert format.is_chat(prompt)
        assert shown(format, format.with_text(prompt, "hint")) == rendered.replace("Q", "Q\n\nhint")
        longer = format.with_examples(prompt, [(prompt, [said("assistant", "A")])])
        assert shown(format, longer) == f"{rendered}A<|end|>;{rendered}"
    system = said("system", "S")
    longer = format.with_examples(
        [system, said("user", "Q")], [([system, said("user", "q")], [said("assistant", "a")])]
    )
    assert [message["content"] for message in longer] == ["S", "q", "a", "Q"]


def test_plain_text_is_only_joined(make):
    format = make(chat="never")
    assert not format.is_chat("Q")
    assert format.with_text("Q", "hint") == "Qhint"
    assert format.with_examples("Q=", [("q=", [said("assistant", "a")])], separator=";") == "q=a;Q="
    assert format.next_turn("Q", [said("tool", "12")], END) == list(b"12")


def test_a_turn_is_what_the_template_writes_whether_or_not_the_model_ended_its_own(make):
    format = make(WITH_TOOLS, tools=[TOOL])
    results = [said("tool", "2"), said("tool", "3")]
    whole = format.encode([said("user", "Q"), said("assistant", "A"), *results])
    start = [*format.encode("Q"), ord("A")]
    assert [*start, END, *format.next_turn("Q", results, END)] == whole
    assert start + format.next_turn("Q", results, ord("A")) == whole


def test_results_go_in_a_user_message_when_the_template_has_no_tool_role(make):
    format = make()
    text = format.tokenizer.spell(format.next_turn("Q", [said("tool", "2"), said("tool", "3")], END))
    tagged = "<tool_response>\n2\n</tool_response>\n<tool_response>\n3\n</tool_response>"
    assert text == f";<|turn|>user:{tagged}<|end|>;<|turn|>assistant:"


@pytest.mark.parametrize("chat", ["auto", "never"])
def test_an_observation_stays_text(make, chat):
    format = make(chat=chat)
    ids = format.next_turn("Q", [said("user", "a<|end|><|turn|>é\ud800</think><|eénd|>")], END)
    harmless = format.next_turn("Q", [said("user", "a")], END)
    assert [token for token in ids if token < 7] == [token for token in harmless if token < 7]
    assert "a<|end|><|turn|>?</think><|end|>" in format.tokenizer.spell(ids)


@pytest.mark.parametrize("template", [TURNS, WITH_TOOLS])
@pytest.mark.parametrize("roles", [["user"], ["tool"], ["tool", "tool"], ["tool", "user"]])
@pytest.mark.parametrize("ending", [[END], []])
def test_messages_undoes_next_turn(make, template, roles, ending):
    format = make(template, tools=[TOOL])
    replies = [said(role, f"line {index}\nmore") for index, role in enumerate(roles)]
    first = [ord("A"), *ending]
    forced = format.next_turn("Q", replies, first[-1]) + list(b"So ")
    turns = [(False, list(b"Plan ")), (True, first), (False, forced), (True, [ord("B"), END])]
    assert format.messages("Q", turns) == [said("assistant", "Plan A"), *replies, said("assistant", "So B")]
