"""public_api.txt has one line for each promise. `python -m tests.test_public_api` adds the new ones."""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import gfcr_jax as gfcr
from gfcr_jax.cli._config_file import _shipped_names
from gfcr_jax.cli._main import _COMMANDS

FILE = Path(__file__).with_name("public_api.txt")
PACKAGES = ["gfcr_jax"] + [
    each.name
    for each in pkgutil.walk_packages(gfcr.__path__, "gfcr_jax.")
    if each.ispkg and each.name != "gfcr_jax.configs"
]
# Users read these, and never construct them.
MADE_BY_THE_LIBRARY = {"Context", "Finding", "Host", "Pool", "PromptSet", "Report", "Tokenizer"}


def default(value):
    return f" = {value!r}" if isinstance(value, str | int | float | None) else ""


def arguments(name, function):
    parameters = inspect.signature(function).parameters.values()
    parameters = [each for each in parameters if each.name not in ("self", "cls")]
    for place, each in enumerate(parameters):
        position = f"{place}: " if each.kind <= each.VAR_POSITIONAL else ""
        yield f"{name}({position}{each.name}{default(each.default)})"
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    required = [each.name for each in parameters if each.default is each.empty and each.kind not in variadic]
    yield f"{name} requires ({', '.join(required)})"


def members(name, kind):
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{each.name}" for each in dataclasses.fields(kind) if each.name[0] != "_")
    for member, value in vars(kind).items():
        if member[0] != "_" or (member == "__init__" and kind.__name__ not in MADE_BY_THE_LIBRARY):
            value = getattr(value, "__func__", value)
            is_ours = inspect.isfunction(value) and value.__module__.startswith("gfcr_jax")
            if is_ours:
                yield from arguments(f"{name}.{member}", value)
            elif member[0] != "_":
                yield f"{name}.{member}"


def promises():
    described = set()  # a name in two packages is described under the first
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in module.__all__:
            value, path = getattr(module, name), f"{package}.{name}"
            yield path
            if id(value) in described:
                continue
            described.add(id(value))
            if inspect.isfunction(value):
                yield from arguments(path, value)
            elif inspect.isclass(value) and value.__module__.startswith("gfcr_jax"):
                yield from members(path, value)
    for command in _COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"gfcr_jax.cli._{command}").add_arguments(parser)
        yield from flags(f"gfcr {command}", parser)
    yield from (f"gfcr_jax.configs.{name}" for name in _shipped_names())
    yield from keys("config", gfcr.default_config().to_dict())


def flags(command, parser):
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, inner in action.choices.items():
                yield from flags(f"{command} {name}", inner)
            continue
        for flag in set(action.option_strings or [action.dest.upper()]) - {"-h", "--help"}:
            yield from (f"{command} {flag} {choice}".strip() for choice in action.choices or [""])


def keys(name, value):
    if not isinstance(value, dict):
        yield name + default(value)
        return
    for key, inner in value.items():
        yield from keys(f"{name}.{key}", inner)


def test_no_promise_is_broken():
    assert sorted(set(FILE.read_text().splitlines()) - set(promises())) == []


def test_every_promise_is_listed():
    assert sorted(set(promises()) - set(FILE.read_text().splitlines())) == []


if __name__ == "__main__":
    FILE.write_text("\n".join(sorted({*FILE.read_text().splitlines(), *promises()})) + "\n")
