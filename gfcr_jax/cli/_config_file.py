"""Loads a config file, and lays `--config.KEY=VALUE` flags over it."""

import argparse
import ast
import contextlib
import difflib
import importlib.util
import json
import re
import sys
import traceback
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gfcr_jax.errors import UserError, require

if TYPE_CHECKING:
    from ml_collections import ConfigDict

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_KEY_METHODS = ("__getattr__", "__getitem__", "__setattr__", "__setitem__")
# What other trainers call a key, where the spelling is no help.
_USUAL_NAMES = {
    "lr": "learning_rate",
    "batch_size": "groups",
    "num_generations": "group_size",
    "max_completion_length": "max_new_tokens",
}


def add_config_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config",
        metavar="CONFIG",
        help=f"a Python file with get_config(), or one of: {', '.join(_shipped_names())}. "
        "Change any key with --config.KEY=VALUE",
    )


@contextlib.contextmanager
def loaded_config(name: str, flags: Sequence[str] = ()) -> Iterator["ConfigDict"]:
    """Gives the config. An exception from the file's own code, then or later, becomes a `UserError`."""
    path = Path(name).expanduser()
    if not path.is_file():
        require(
            name.removesuffix(".py") in _shipped_names(),
            f"There is no config file {name}. Give a Python file, or one of: {', '.join(_shipped_names())}.",
        )
        path = _SHIPPED / f"{name.removesuffix('.py')}.py"
    path = path.resolve()
    try:
        config = _run_file(path)
        _override(config, list(flags))
        yield config
    except UserError:
        raise
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        if isinstance(error, SyntaxError) and error.filename == str(path):
            lines = [error.lineno]
        if not lines:
            raise
        raise UserError(f"{path}, line {lines[-1]}: {type(error).__name__}: {_explain(error)}") from error


def _explain(error: Exception) -> str:
    """For an unknown key, ml_collections prints the whole config, and looks in one section for a hint."""
    from ml_collections import ConfigDict

    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_code.co_name not in _KEY_METHODS:
            continue
        owner, name = (frame.f_locals.get(argument) for argument in frame.f_code.co_varnames[:2])
        if not isinstance(owner, ConfigDict) or not isinstance(name, str):
            continue
        defaults = _defaults()
        sections = {"": defaults} | {
            f"{key}.": value for key, value in defaults.items() if isinstance(value, ConfigDict)
        }
        prefix = next((prefix for prefix, section in sections.items() if set(section) <= set(owner)), None)
        if prefix is None:
            break  # A ConfigDict of the user's own.
        known = dict.fromkeys([*dict(_leaves(defaults)), *defaults, *(prefix + each for each in owner)])
        if prefix + name not in known:
            return _no_such_key(prefix + name, known, "config.")
        if frame.f_code.co_name.startswith("__set") and f"{prefix}{name}." in sections:
            return _is_a_section(name, defaults)
    return str(error)


def _defaults() -> "ConfigDict":
    from gfcr_jax.configuration import default_config

    return default_config()


def _no_such_key(key: str, known: Collection[str], spelled: str) -> str:
    """`spelled` is what goes before a key where the user wrote this one."""
    name = key.rpartition(".")[2]
    by_name = {each: each.rpartition(".")[2] for each in known}
    nearest = (
        [each for each in known if each.startswith(f"{key}.")]
        or [each for each in known if by_name[each] == _USUAL_NAMES.get(name, name)]
        or difflib.get_close_matches(key, known, n=1, cutoff=0.7)
        or [
            each
            for close in difflib.get_close_matches(name, by_name.values(), n=1)
            for each in known
            if by_name[each] == close
        ]
    )
    listed = " or ".join(spelled + each for each in nearest[:3])
    hint = f"Did you mean {listed}?" if nearest else "See docs/configuration.md."
    return f"The config has no key {key!r}. {hint}"


def _is_a_section(name: str, defaults: "ConfigDict") -> str:
    return f"config.{name} is a section. Set its keys one by one: {', '.join(defaults[name])}."


def _check_sections(config: "ConfigDict", path: Path) -> None:
    """Assigning a dict to a section gets past the lock, and drops the section's other keys."""
    defaults, present = _defaults(), dict(_leaves(config))
    known = dict(_leaves(defaults))
    for key in known:
        if key not in present:
            section, dot, _ = key.partition(".")
            require(
                dot and section in config,
                f"{path}: the config lacks {key!r}. Start from gfcr.default_config().",
            )
            unknown = [each for each in present if each.startswith(f"{section}.") and each not in known]
            hint = f"{_no_such_key(unknown[0], known, 'config.')} Also, " if unknown else ""
            raise UserError(f"{path}: {hint}{_is_a_section(section, defaults)}")


def _shipped_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("[!_]*.py"))


def _run_file(path: Path) -> "ConfigDict":
    from ml_collections import ConfigDict

    spec = importlib.util.spec_from_file_location("gfcr_config", path)
    if spec is None or spec.loader is None:
        raise UserError(f"{path} is not a Python file. A config is a .py file that defines get_config().")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if path.parent != _SHIPPED:
        # So that it can import the files beside it. Last, because one of them may well be named math.py.
        sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    require(hasattr(module, "get_config"), f"{path} must define get_config().")
    config = module.get_config()
    require(isinstance(config, ConfigDict), f"get_config() in {path} must return a gfcr.default_config().")
    _check_sections(config, path)
    return config


def _override(config: "ConfigDict", flags: list[str]) -> None:
    keys = dict(_leaves(config))
    while flags:
        flag, equals, text = flags.pop(0).partition("=")
        require(flag.startswith("--config."), f"Unknown argument {flag}. Set keys with --config.KEY=VALUE.")
        key = flag.removeprefix("--config.")
        if key not in keys:
            raise UserError(_no_such_key(key, keys, "--config."))
        owner, name = keys[key], key.rpartition(".")[2]
        kind = owner.get_type(name)
        if not equals:
            has_value = bool(flags) and not flags[0].startswith("--")
            require(has_value or kind is bool, f"{flag} needs a value: {flag}=VALUE.")
            text = flags.pop(0) if has_value else "true"
        owner[name] = _parse(flag, text, kind)


def _leaves(config: "ConfigDict", prefix: str = "") -> Iterator[tuple[str, "ConfigDict"]]:
    for name, value in config.items():
        if isinstance(value, type(config)) and config.get_type(name) is not object:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, config


def _parse(flag: str, text: str, kind: type) -> Any:
    if text == "None":
        return None
    if kind in (bool, int, float, str):
        try:
            return _BOOLEANS[text.lower()] if kind is bool else kind(text)
        except (KeyError, ValueError):
            wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
            raise UserError(f"{flag} must be {wanted}, not {text!r}.") from None
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        pass
    if text.startswith(("{", "[")):  # JSON spells true, false and null otherwise
        with contextlib.suppress(ValueError):
            return json.loads(text)
    # Any text is a valid stop string, so nothing later could tell what the shell did to this one.
    require(
        flag != "--config.sampling.stop" or not re.search(r"\A\[.*\]\Z|\\[nrt]", text, re.DOTALL),
        f"{flag} got {text}, and would wait for exactly those characters. Give a list whose quotes reach "
        f'the program, as in {flag}=\'["</answer>", "\\n\\n"]\'.',
    )
    return text
