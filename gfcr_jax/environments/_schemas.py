"""Describes a Python function as a tool, and checks a call's arguments against the description."""

import inspect
import json
import re
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gfcr_jax.errors import UserError, require

ROW = "row"
"""The parameter through which a tool gets the data row. The model neither sees nor sets it."""

_TYPES: dict[Any, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    Sequence: "array",
    dict: "object",
    Mapping: "object",
    types.NoneType: "null",
}
_SECTION = re.compile(r"^(Args|Arguments|Returns|Raises|Examples?):[ \t]*$", re.MULTILINE)


def schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Returns the function's JSON schema, from its type hints and its Google-style docstring."""
    name = getattr(function, "__name__", "")
    require(
        callable(function) and re.fullmatch(r"[A-Za-z_]\w{0,63}", name),
        f"{function!r:.80} cannot be a tool, since the model calls a tool by its name. Write it with `def`.",
    )
    summary, *sections = _SECTION.split(inspect.getdoc(function) or "")
    require(summary.strip(), f"The tool {name} has no docstring. Write one: it tells the model what it does.")
    notes = _argument_notes(dict(zip(sections[::2], sections[1::2], strict=True)))
    try:
        parameters = inspect.signature(function, eval_str=True).parameters
    except Exception as error:  # evaluating a hint can raise anything
        raise UserError(
            f"The type hints of the tool {name} cannot be read ({error}). Use built-in types in them."
        ) from None

    properties, required = {}, []
    for key, parameter in parameters.items():
        place = f"The parameter `{key}` of the tool {name}"
        require(
            parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY),
            f"{place} cannot be passed by name. Give the tool named parameters only.",
        )
        if key == ROW:
            require(
                parameter.annotation not in (int, float, str, bool),
                f"{place} is reserved for the data row, a dict. Rename it if the model is to set it.",
            )
            continue
        require(
            parameter.annotation is not parameter.empty,
            f"{place} has no type hint. Add one, as `{key}: str`.",
        )
        properties[key] = _type_schema(parameter.annotation, place)
        if key in notes:
            properties[key]["description"] = notes[key]
        if parameter.default is parameter.empty:
            required.append(key)
    arguments = {"type": "object", "properties": properties} | ({"required": required} if required else {})
    return {
        "type": "function",
        "function": {"name": name, "description": summary.strip(), "parameters": arguments},
    }


def _argument_notes(sections: dict[str, str]) -> dict[str, str]:
    text = inspect.cleandoc(sections.get("Args") or sections.get("Arguments") or "")
    _, *entries = re.split(r"^(\w+)(?: \(.*?\))?:", text, flags=re.MULTILINE)
    return {key: " ".join(note.split()) for key, note in zip(entries[::2], entries[1::2], strict=True)}


def _type_schema(hint: Any, place: str) -> dict[str, Any]:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    schema: dict[str, Any]
    if hint is Any:
        return {}
    if origin is typing.Annotated:
        return _type_schema(arguments[0], place)
    if origin in (typing.Union, types.UnionType):
        options = [_type_schema(each, place) for each in arguments if each is not types.NoneType]
        schema = options[0] if len(options) == 1 else {"anyOf": options}
        if len(options) > 1 and all(option.keys() == {"type"} for option in options):
            schema = {"type": sorted({option["type"] for option in options})}
        return schema | ({"nullable": True} if types.NoneType in arguments else {})
    if origin is typing.Literal and all(type(value) in _TYPES for value in arguments):
        kinds = sorted({_TYPES[type(value)] for value in arguments})
        return {"type": kinds[0] if len(kinds) == 1 else kinds, "enum": list(arguments)}
    require(
        isinstance(origin, type) and origin in _TYPES,
        f"{place} has the type {hint!r}, which a model cannot write in JSON. Use str, int, float, bool, "
        "list, dict, Literal, or a union of them.",
    )
    schema = {"type": _TYPES[origin]}
    if arguments:
        schema["items" if schema["type"] == "array" else "additionalProperties"] = _type_schema(
            arguments[-1], place
        )
    return schema


def argument_problem(schema: dict[str, Any], arguments: dict[str, Any]) -> str:
    """Says what is wrong with a call's arguments, or returns ""."""
    name, parameters = schema["function"]["name"], schema["function"]["parameters"]
    properties = parameters["properties"]
    for key, value in arguments.items():
        if key not in properties:
            return f"{name} has no argument {key!r:.80}; it takes {', '.join(properties) or 'none'}"
        if not _fits(value, properties[key]):
            wanted = {word: part for word, part in properties[key].items() if word != "description"}
            return f"the argument {key!r} of {name} must fit {json.dumps(wanted)}"
    missing = [key for key in parameters.get("required", ()) if key not in arguments]
    return f"{name} needs {', '.join(map(repr, missing))}" if missing else ""


def _fits(value: Any, schema: dict[str, Any]) -> bool:
    if value is None and schema.get("nullable"):
        return True
    if "anyOf" in schema:
        return any(_fits(value, option) for option in schema["anyOf"])
    if "type" not in schema:
        return True
    allowed, kind = (
        [schema["type"]] if isinstance(schema["type"], str) else schema["type"],
        _TYPES[type(value)],
    )
    if kind not in allowed and not (kind == "integer" and "number" in allowed):
        return False
    if kind == "array":
        return all(_fits(item, schema.get("items", {})) for item in value)
    if kind == "object":
        return all(_fits(item, schema.get("additionalProperties", {})) for item in value.values())
    return "enum" not in schema or value in schema["enum"]
