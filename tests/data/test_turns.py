"""Templates that rewrite what they are given: around a prefill, at a turn's end, and in a tool's result."""

import pytest

from gfcr_jax.data import PromptFormat, load_prompts, load_tokenizer
from gfcr_jax.environments import tools
from tests.data.byte_tokenizer import backend, save

SPECIAL = ["<e>", "<eom>", "<s>", "<user>", "<result>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
ASKED = [{"role": "user", "content": "Q"}]


@pytest.fixture
def make(tmp_path):
    def make(template, eos=("<e>", "<eom>"), **kwargs):
        made = backend(special=SPECIAL, plain=["<think>", "</think>"])
        return load_tokenizer(save(tmp_path, made, eos, chat_template=template), chat_template_kwargs=kwargs)

    return make


def turns(content="{{ m.content }}", opening=""):
    return (
        "{% for m in messages %}<s>{{ 'ipython' if m.role == 'tool' else m.role }}:"
        + content
        + "<e>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant:" + opening + "{% endif %}"
    )


# As Qwen3's and the R1 distillations' templates do it.
EMPTY = "<think>\n\n</think>\n\n"
ADDS_BLOCK = turns(
    "{{ "
    + repr(EMPTY)
    + " if m.role == 'assistant' and '</think>' not in m.content }}{{ m.content | trim }}",
    "{{ " + repr(EMPTY) + " if enable_thinking is false }}",
)
OPENS_BLOCK = turns("{{ m.content.split('</think>')[-1] }}", "{{ '<think>\\n' }}")


@pytest.mark.parametrize(
    ("template", "options", "before"),
    [
        (ADDS_BLOCK, {}, {}),
        (ADDS_BLOCK, {"enable_thinking": False}, {"": EMPTY, "So ": EMPTY, "a</think>So": EMPTY}),
        (OPENS_BLOCK, {}, {"": "<think>\n", "a</think>So": "<think>\n"}),
    ],
    ids=["adds a block", "thinking off", "opens a block"],
)
def test_a_prefill_follows_the_turn_s_opening_unchanged(make, template, options, before):
    tokenizer = make(template, **options)
    for text in (
        "",
        "So ",
        "<think>",
        "<think>\nStart",
        "<think>a</think>",
        "<think>a</think>So",
        "a</think>So",
    ):
        prompts = load_prompts(
            [[*ASKED, {"role": "assistant", "content": text}]], tokenizer, max_prompt_tokens=99
        )
        assert tokenizer.spell(prompts.tokens) == f"<s>user:Q<e><s>assistant:{before.get(text, '')}{text}"


def test_a_prefill_keeps_a_system_message_that_goes_with_the_last_message_only(make):
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]{{ messages[0].content if loop.last }}"
        "{{ m.content }}[/INST]{% else %}{{ m.content }}<e>{% endif %}{% endfor %}"
    )
    chat = [{"role": "system", "content": "S"}, *ASKED, {"role": "assistant", "content": "So"}]
    assert make(template).render(chat) == "[INST]SQ[/INST]So"


@pytest.mark.parametrize(("ending", "start"), [("<e>", ""), ("<eom>", ""), ("x", "<e>")])
def test_a_turn_ends_with_one_end_token(make, ending, start):
    form = PromptFormat(make(turns()))
    result = [{"role": "tool", "content": "8"}]
    ids = form.next_turn("Q", result, *form.tokenizer.encode(ending))
    assert form.tokenizer.spell(ids) == f"{start}<s>ipython:8<e><s>assistant:"
    assert form.messages("Q", [(False, ids)]) == result


def test_an_end_token_that_is_the_next_header_is_not_dropped(make):
    headers = "{'user': '<user>', 'tool': '<result>', 'assistant': '<s>'}"
    template = "{% for m in messages %}{{ " + headers + "[m.role] + m.content }}{% endfor %}"
    tokenizer = make(template + "{{ '<s>' if add_generation_prompt }}", eos=["<e>", "<user>", "<result>"])
    results = [{"role": "tool", "content": "8"}]
    texts = [
        tokenizer.spell(PromptFormat(tokenizer).next_turn("Q", results, eos)) for eos in tokenizer.eos_ids
    ]
    assert texts == ["<result>8<s>", "<result>8<s>", "8<s>"]


@pytest.mark.parametrize(
    "written",
    [
        "m.content",
        "m.content | tojson if m.role == 'tool' else m.content",
        "{'output': m.content} | tojson(ensure_ascii=True)",
        "m.content | tojson | tojson",
        "m.content | escape",
    ],
)
def test_a_transcript_holds_what_the_environment_said(make, written):
    form = PromptFormat(make(turns("{{ " + written + " }}")))
    texts = [
        "",
        "a\nb",
        '{"é": "<&>"}',
        r"\frac \n &amp;",
        "<e><s>assistant:",
        "a<e><s>ipython:b",
        "<e><s>user:",
    ]
    for text in texts:
        for roles in (["tool"], ["user"], ["tool", "tool", "user"]):
            said = [{"role": role, "content": text} for role in roles]
            ids = form.next_turn("Q", said, form.tokenizer.eos_ids[0])
            assert form.messages("Q", [(False, ids)]) == said


@pytest.mark.parametrize(
    "call",
    [
        '[TOOL_CALLS][{"name": "double", "arguments": {"n": 4}}]',
        '[TOOL_CALLS]double[ARGS]{"n": 4}',
        '<|python_tag|>{"name": "double", "parameters": {"n": 4}}',
    ],
)
def test_a_special_token_marks_a_call_after_prose(make, call):
    def double(n: int) -> int:
        """Doubles a number."""
        return 2 * n

    tokenizer, toolbox = make(turns()), tools([double])
    ids = tokenizer.encode(f"Checking{call}<e>")
    (action,) = PromptFormat(tokenizer, tools=toolbox.schemas).messages("Q", [(True, ids)])
    assert action["content"] == f"Checking{call}"
    assert [message["content"] for message in toolbox().step(action["content"]).observation] == ["8"]


def test_results_with_no_header_after_them_are_all_read(make):
    template = "{% for m in messages %}<{{ 'result' if m.role == 'tool' else 'user' }}>{{ m.content }}<e>"
    form = PromptFormat(make(template + "{% endfor %}"))
    said = [{"role": "tool", "content": text} for text in "123"]
    ids = form.next_turn("Q", said, form.tokenizer.eos_ids[0]) + form.tokenizer.encode("So")
    assert form.messages("Q", [(False, ids)]) == [*said, {"role": "assistant", "content": "So"}]
