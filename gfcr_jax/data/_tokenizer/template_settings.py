"""What a chat template is told besides the messages: the user's arguments, and the time."""

import datetime
import difflib
import inspect
import json
import re
import string
from collections.abc import Iterable, Mapping
from typing import Any

from gfcr_jax.errors import UserError, require

_SETTING = "data.chat_template_kwargs"
_TEMPLATE_INPUTS = {"messages", "conversations", "raise_exception", "strftime_now"}

# transformers hands a template plain data only, so its clock cannot be replaced by a function. This macro
# overrides it, and looks up each directive of the format. Jinja drops the line break that follows it.
_CLOCK = (
    "{% macro strftime_now(format) %}"
    "{% for piece in format.split('%%') %}{{ '' if loop.first else '%' }}"
    "{% for part in piece.split('%') %}{% set n = 2 if part[:1] in '-_0^#' else 1 %}"
    "{{ part if loop.first else gfcr_time.get(part[:n], '%' ~ part[:n]) ~ part[n:] }}"
    "{% endfor %}{% endfor %}{% endmacro %}\n"
)
_DIRECTIVES = [flag + letter for flag in ("", *"-_0^#") for letter in string.ascii_letters]


class TemplateSettings:
    """The arguments of `apply_chat_template` that are the same for every rendering."""

    def __init__(self, backend: Any, kwargs: Mapping[str, Any] | None, now: datetime.datetime | None):
        require(
            now is None or isinstance(now, datetime.datetime),
            f"now is {now!r:.80}. Give a datetime.datetime, or None for the present.",
        )
        now = now or datetime.datetime.now().astimezone()
        self._backend = backend
        self._kwargs = _checked_kwargs(backend, {} if kwargs is None else kwargs)
        self._time = {directive: now.strftime(f"%{directive}") for directive in _DIRECTIVES}

    def arguments(self, tools: list[dict[str, Any]] | None) -> dict[str, Any]:
        template = self._backend.get_chat_template(tools=tools)
        if "strftime_now" not in template:
            return self._kwargs
        return {**self._kwargs, "chat_template": _CLOCK + template, "gfcr_time": self._time}


def _checked_kwargs(backend: Any, kwargs: Any) -> dict[str, Any]:
    """Returns a copy. transformers says nothing of an argument that has no effect."""
    require(
        isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs),
        f"{_SETTING} is {kwargs!r:.80}. Give a dict of names and values, such as "
        "{'enable_thinking': False}.",
    )
    if not kwargs:
        return {}
    require(
        backend.chat_template,
        f"{_SETTING} is set, but the model's tokenizer has no chat template. Unset it, or use a chat model.",
    )
    found = backend.chat_template
    templates = list(found.values()) if isinstance(found, dict) else [found]
    own_arguments = set(inspect.signature(backend.apply_chat_template).parameters) - {"documents", "kwargs"}
    reserved = _TEMPLATE_INPUTS | own_arguments
    readable = _variables_of(templates) - reserved
    for key, value in kwargs.items():
        fix = "Give tools as config.environment." if key == "tools" else "Remove it."
        require(key not in reserved, f"{_SETTING} cannot set {key!r}, which the library sets itself. {fix}")
        if key not in readable:
            settable = readable - set(backend.special_tokens_map)
            close = difflib.get_close_matches(key, settable, n=1)
            fix = f"Did you mean {close[0]!r}?" if close else "Remove it."
            raise UserError(
                f"{_SETTING} sets {key!r}, which the model's chat template never reads, so it would have no "
                f"effect. {fix} The template reads {', '.join(sorted(settable)) or 'no arguments'}."
            )
        if isinstance(value, str) and value.lower() in ("true", "false"):
            require(
                any(f"{quote}{value}{quote}" in template for quote in "'\"" for template in templates),
                f"{_SETTING} sets {key!r} to the text {value!r}, which a template does not take for a truth "
                f"value. Write {value.title()}, without quotes.",
            )
    try:
        return json.loads(json.dumps(dict(kwargs)))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{_SETTING} is not plain data ({error}). Use text, numbers, booleans, lists and dicts."
        ) from None


def _variables_of(templates: Iterable[str]) -> set[str]:
    """The names that the templates expect to be given."""
    import jinja2
    import jinja2.meta

    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    own_tag = re.compile(r"{%[-+]?\s*(end)?generation\s*[-+]?%}")  # transformers' addition to Jinja
    try:
        trees = [environment.parse(own_tag.sub("", template)) for template in templates]
        return {name for tree in trees for name in jinja2.meta.find_undeclared_variables(tree)}
    except jinja2.TemplateError as error:
        raise UserError(f"The model's chat template is not valid Jinja ({error}). Repair it.") from None
