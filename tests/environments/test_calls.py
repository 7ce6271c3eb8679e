import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gfcr_jax.environments._calls import MAX_CALLS, ToolCall, parse_calls

NAMES = ["add"]
ONE = '{"name": "add", "arguments": {"a": 1}}'
LLAMA = '{"name": "add", "parameters": {"a": 1}}'


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (f"Let me see.\n<tool_call>\n{ONE}\n</tool_call>", 1),
        (f"<tool_call>{ONE}</tool_call> and <tool_call>{ONE}", 2),
        (f"<tool_call>[{ONE}, {ONE}]</tool_call>", 2),
        (f"<tool_call>{ONE}\n{ONE}</tool_call>", 2),
        (f"<think><tool_call>{ONE}</tool_call></think><tool_call>{ONE}</tool_call>", 1),
        ('<tool_call>{"function": {"name": "add", "arguments": "{\\"a\\": 1}"}}</tool_call>', 1),
        (f"<|python_tag|>{LLAMA}; {LLAMA}", 2),
        ('{"type": "function", "name": "add", "parameters": {"a": 1}}', 1),
        ('Sure: <function=add>{"a": 1}</function>', 1),
        ("[add(a=1), add(a=1)]", 2),
        (f"```json\n{ONE}\n```", 1),
        (f"[TOOL_CALLS] [{ONE}]", 1),
        (f" [{ONE}, {ONE}]", 2),
        ('[TOOL_CALLS]add[ARGS]{"a": 1}[TOOL_CALLS]add[ARGS]{"a": 1}', 2),
        ('add{"a": 1}add{"a": 1}', 2),
        ('Wait.[TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}', 1),
        ('[THINK][TOOL_CALLS]add{"a": 2}[/THINK][TOOL_CALLS] add[ARGS] {"a": 1}', 1),
        (f"Wait.<|python_tag|>{LLAMA}<|python_tag|>{LLAMA}", 2),
        ("Wait.<|python_start|>[add(a=1)]<|python_end|>", 1),
        (f"Wait.<|tool_call|>[{ONE}]<|/tool_call|> and <tool_call>{ONE}", 2),
        (f'<think>Use <tool_call>, say: "so</think><tool_call>{ONE}', 1),
        (f"<think>Plan: 'cause <tool_call>{{ is open</think><tool_call>{ONE}", 1),
        (f"opened by the template <tool_call>{ONE}</tool_call></think>{ONE}", 1),
    ],
)
def test_spellings(text, count):
    assert parse_calls(text, NAMES) == [ToolCall("add", {"a": 1})] * count


@pytest.mark.parametrize(
    "text",
    ["", "42", '{"name": "Bo"}', "[1, 2]", "[]", "{oops", "boxed{1}", f"I wrote {ONE}", f"<think>{ONE}"],
)
def test_an_answer_is_not_a_call(text):
    assert parse_calls(text, NAMES) == []


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>",
        "<tool_call>{'name': 'add'}</tool_call>",
        "<tool_call>[]</tool_call>",
        '<tool_call>{"name": "add", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>',
        '{"name": "add", "parameters": {"a": ',
        "[add(1)]",
        "[add(a=open('x'))]",
    ],
)
def test_a_broken_call_is_one_problem(text):
    (call,) = parse_calls(text, NAMES)
    assert call.problem


def test_an_argument_may_hold_the_tags_and_line_breaks():
    text = '<tool_call>{"name": "add", "arguments": {"a": "</tool_call>\n<tool_call>"}}</tool_call>'
    text += f"<tool_call>{ONE}"
    assert [call.arguments["a"] for call in parse_calls(text, NAMES)] == ["</tool_call>\n<tool_call>", 1]


@pytest.mark.parametrize("before", ["", "<think>Hm.</think>\n", "Hm.</think>"])
@pytest.mark.parametrize(
    "form",
    [
        '<tool_call>{"name": "add", "arguments": {"a": %s}}</tool_call>',
        '{"name": "add", "parameters": {"a": %s}}',
        'So<|python_tag|>{"name": "add", "parameters": {"a": %s}}',
        '```json\n{"name": "add", "arguments": {"a": %s}}\n```',
        '<function=add>{"a": %s}</function>',
        '[TOOL_CALLS]add[ARGS]{"a": %s}',
        "[add(a=%s)]",
    ],
)
def test_a_tag_inside_an_argument_is_data(before, form):
    tags = [
        "</think>",
        "<think>",
        "<think>x</think>",
        "[/THINK]",
        "<tool_call>",
        "[TOOL_CALLS]",
        "<|python_tag|>",
    ]
    for tag in tags:
        for value in (f'say "{tag}", it\'s \\', [1, {"b": tag}]):
            assert parse_calls(before + form % json.dumps(value), NAMES) == [ToolCall("add", {"a": value})]


def test_a_tag_in_an_argument_neither_ends_reasoning_nor_hides_a_mistake():
    call = '<tool_call>{"name": "add", "arguments": {"a": "</think>"}}</tool_call>'
    assert parse_calls(f"<think>{call}<tool_call>{ONE}</tool_call>", NAMES) == []
    (broken,) = parse_calls(call.replace("}}", "}"), NAMES)
    assert broken.problem


PIECES = ["<tool_call>", "</tool_call>", "<function=add>", "[TOOL_CALLS]", "[ARGS]", "```", "add", "[add(a="]
PIECES += [ONE, '"name":', '"arguments":', '{"name": "add", "arguments": ', "</think>", "\0", "\ud800", "9"]
PIECES += [*'{}[]()",;-\\ \n']


@pytest.mark.slow
@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=14))
def test_any_text_parses(pieces):
    calls = parse_calls("".join(pieces), NAMES)
    assert len(calls) <= MAX_CALLS + 1
    assert all(isinstance(call.name, str) and isinstance(call.arguments, dict) for call in calls)


@pytest.mark.parametrize("start", ["", "<tool_call>", "[add(a=", '<tool_call>{"name": "add", "arguments": '])
def test_floods_and_deep_nesting_parse(start):
    """Work that grew with the square of the length would take hours here."""
    for piece in PIECES:
        assert len(parse_calls(start + piece * 200_000, NAMES)) <= MAX_CALLS + 1


@pytest.mark.parametrize(
    "piece", ['<tool_call>{"', "<tool_call>:'", '</think>{:"\\"', "<|python_tag|>{", ", "]
)
def test_floods_inside_reasoning_parse(piece):
    """As above, for the search for the reasoning's end."""
    text = f"<think><tool_call>{piece * 100_000}</think><tool_call>{ONE}"
    assert parse_calls(text, NAMES) == [ToolCall("add", {"a": 1})]
