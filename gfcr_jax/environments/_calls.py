"""Finds the tool calls in a model's turn, in the spellings that model families use."""

import ast
import json
import re
import warnings
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any, NamedTuple

from gfcr_jax.data import CALL_OPENINGS
from gfcr_jax.reasoning import with_opening

MAX_CALLS = 16
"""In one turn. It also bounds the time to parse one."""
FILE_NAME = "<gfcr model text>"
"""For `ast.parse`, which would otherwise warn the user about the model's escape sequences."""
warnings.filterwarnings("ignore", module=FILE_NAME)

_MAX_PYTHON_CHARACTERS = 20_000
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError)
_FORM = 'write a call as {"name": ..., "arguments": {...}}'
_OPENING = re.compile(r"<tool_call>\s*(?!\s|<function=)|<function=([\w.-]{1,64})>\s*|\[TOOL_CALLS\]\s*")
_CLOSING = re.compile(r"</tool_call>|</function>|(?=<tool_call>|\[TOOL_CALLS\])|\Z")
_NAMED = re.compile(r"([A-Za-z_][\w.-]{0,63})(?:\s?\[CALL_ID\]\s?\w{1,64})?(?:\s?\[ARGS\]\s?)?(?=\{)")
# These tokens are followed by an untagged call, or by code for one of the model's own built-in tools.
_ANNOUNCEMENT = re.compile("|".join(re.escape(each) for each in CALL_OPENINGS if each.startswith("<|")))
_ANNOUNCED_END = re.compile(r"<\|/?(?:python|tool_call)\w*\|>|<tool_call>|<function=|\[TOOL_CALLS\]")
_GAP = re.compile(r"[\s;,]*")
_FENCE = re.compile(r"```(?:json|tool_call|tool_code)?\s*")
_CALL_START = re.compile(r'\[?\s*\{\s*(?:"type":\s*"function",\s*)?"name":\s*"([\w.-]{1,64})"')
_PYTHON_START = re.compile(r"\[\s*(\w{1,64})\(")
_THINK_TAG = re.compile(r"</?(?:seed:)?think>|\[/?THINK\]")
_STRING = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')(?=\s*+[,:}\])])"""
# Runs over a call's JSON or Python, and stops at any tag that is not inside a string. It does not parse,
# so that a malformed call keeps its strings too.
_BODY = re.compile(rf"""(?:[{{\[(:,=]\s*+{_STRING}|[^<"'\[]|\[(?!/?THINK\]|TOOL_CALLS\]))*+""", re.DOTALL)
_UNTAGGED_START = re.compile(r"\s*+(?:```\w*+\s*+)?(?:[\w.-]{1,64}+)?[{\[]")
_LANDMARK = re.compile(
    "|".join([f"(?P<tag>{_THINK_TAG.pattern})", r"<function=[\w.-]{1,64}>", *map(re.escape, CALL_OPENINGS)])
)


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


# Not strict, since models put real line breaks in a string of code.
_JSON = json.JSONDecoder(strict=False, parse_constant=_refuse)


class ToolCall(NamedTuple):
    """A call, or with a `problem`, an attempt at one."""

    name: str = ""
    arguments: dict[str, Any] = {}  # noqa: RUF012 (never changed)
    problem: str = ""


def parse_calls(text: str, names: Collection[str]) -> list[ToolCall]:
    """Returns the calls outside the turn's reasoning. Never raises.

    Tagged calls may stand anywhere. Untagged ones must open the turn, or any JSON in an answer would be one.
    The tags are `<tool_call>`, `<function=name>` and Mistral's `[TOOL_CALLS]`. Llama 3's bare JSON and
    `[name(x=1)]` are untagged, and may also follow `<|python_tag|>` or `<|tool_call|>`.
    """
    text = _outside_reasoning(with_opening(text))
    # A tag in the arguments of an untagged call is data.
    after_untagged = _end_of_untagged(text, 0)
    opening, announcement = (each.search(text, after_untagged) for each in (_OPENING, _ANNOUNCEMENT))
    if announcement and not (opening and opening.start() < announcement.start()):
        calls = _announced(text, announcement.start(), names)
    else:
        calls = _tagged(text, opening.start()) if opening else _untagged(text, names)
    found = list(islice(calls, MAX_CALLS + 1))
    if len(found) > MAX_CALLS:
        found[-1] = ToolCall(problem=f"only the first {MAX_CALLS} calls of a turn are run")
    return found


def _outside_reasoning(text: str) -> str:
    """Returns what follows the last reasoning block, up to one that is never closed.

    A tag inside a call's string is the call's data, and neither opens nor closes a block.
    """
    if not _THINK_TAG.search(text):
        return text
    start, end = 0, None
    position = _end_of_untagged(text, 0)
    while landmark := _LANDMARK.search(text, position):
        if not landmark["tag"]:
            position = _skip(_BODY, text, landmark.end())
        elif "/" in landmark["tag"]:
            start, end = landmark.end(), None
            position = _end_of_untagged(text, start)
        else:
            end = landmark.start() if end is None else end
            position = landmark.end()
    return text[start:end]


def _end_of_untagged(text: str, position: int) -> int:
    """Passes over what could be a call with no tag before it."""
    return _skip(_BODY, text, position) if _UNTAGGED_START.match(text, position) else position


def _tagged(text: str, position: int) -> Iterator[ToolCall]:
    """`<tool_call>` (Qwen, Hermes, SmolLM), `<function=name>` (Llama 3.1) and `[TOOL_CALLS]` (Mistral)."""
    while opening := _OPENING.search(text, position):
        position = opening.end()
        # The JSON decides where a call ends, since an argument may well hold the closing tag.
        try:
            while True:
                calls, position = _read(text, position, opening[1])
                yield from calls
                position = _skip(_GAP, text, position)
                if not text.startswith("{", position):
                    break
        except _UNREADABLE as error:
            yield _malformed(error)
            closing = _CLOSING.search(text, position)
            position = closing.end() if closing else len(text)


def _announced(text: str, position: int, names: Collection[str]) -> Iterator[ToolCall]:
    """`<|python_tag|>` (Llama 3), `<|python_start|>` (Llama 4), `<|tool_call|>` (Granite, Phi)."""
    for _ in range(MAX_CALLS + 1):
        if not (announcement := _ANNOUNCEMENT.search(text, position)):
            break
        position = _end_of_untagged(text, announcement.end())
        following = _ANNOUNCED_END.search(text, position)
        yield from _untagged(text[announcement.end() : following.start() if following else None], names)
    yield from _tagged(text, position)


def _untagged(text: str, names: Collection[str]) -> Iterator[ToolCall]:
    """Llama 3's bare JSON and Python lists, and Mistral's calls without their tokens."""
    text = text.strip()
    if fence := _FENCE.match(text):
        text = text[fence.end() :].removesuffix("```").strip()
    if (python := _PYTHON_START.match(text)) and python[1] in names:
        yield from _python_calls(text)
        return
    position = 0
    while text.startswith(("{", "["), position) or _NAMED.match(text, position):
        named = _NAMED.match(text, position) or _CALL_START.match(text, position)
        is_known = named is not None and named[1] in names
        if _NAMED.match(text, position) and not is_known:
            return
        try:
            calls, position = _read(text, position, None, needs_arguments=not is_known)
        except _UNREADABLE as error:
            calls, position = [_malformed(error)], len(text)
        if not is_known and any(call.problem for call in calls):
            return
        yield from calls
        position = _skip(_GAP, text, position)


def _read(
    text: str, position: int, name: str | None, needs_arguments: bool = False
) -> tuple[list[ToolCall], int]:
    """Reads one JSON value as calls: a call, a list of them, or the arguments that follow a name."""
    if name is None and (named := _NAMED.match(text, position)):
        name, position = named[1], named.end()
    value, position = _JSON.raw_decode(text, position)
    if name is not None:
        value = {"name": name, "arguments": value}
    values = value[: MAX_CALLS + 1] if isinstance(value, list) and value else [value]
    return [_as_call(each, needs_arguments) for each in values], position


def _as_call(value: Any, needs_arguments: bool) -> ToolCall:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):  # OpenAI's form
        value = value["function"]
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return ToolCall(problem=_FORM)
    arguments = value.get("arguments", value.get("parameters", None if needs_arguments else {}))
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments)
    return ToolCall(value["name"], arguments) if isinstance(arguments, dict) else ToolCall(problem=_FORM)


def _python_calls(text: str) -> list[ToolCall]:
    malformed = [ToolCall(problem="write calls as [name(argument=value)], with plain values")]
    try:
        tree = ast.parse(text[:_MAX_PYTHON_CHARACTERS], FILE_NAME, "eval").body
        calls = []
        for node in tree.elts if isinstance(tree, ast.List) else [tree]:
            if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)) or node.args:
                return malformed
            arguments = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in node.keywords}
            calls.append(ToolCall(node.func.id, _JSON.decode(json.dumps(arguments))))
    except _UNREADABLE:
        return malformed
    return calls


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _malformed(error: BaseException) -> ToolCall:
    reason = f" ({error.msg})" if isinstance(error, json.JSONDecodeError) else ""
    return ToolCall(problem=f"the call is not valid JSON{reason}; {_FORM}")
