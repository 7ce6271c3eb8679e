"""Loads a config file, and overrides its keys with `--config.KEY=VALUE` flags."""

# ml_collections.config_flags is not used. It reads a JSON dict such as {"enable_thinking": false} as a
# string, cannot set a typed key to None, and suggests the right key only within the mistyped one's section.

import argparse
import ast
import contextlib
import importlib.util
import json
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gfcr_jax as gfcr
from gfcr_jax.errors import UserError, require

if TYPE_CHECKING:
    from ml_collections import ConfigDict

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_KEY_METHODS = ("__getattr__", "__getitem__", "__setattr__", "__setitem__")


def add_config_argument(parser: argparse.ArgumentParser) -> None:
    kinds = f"a Python file with get_config(), or one of: {', '.join(shipped_names())}"
    parser.add_argument("config", metavar="CONFIG", help=f"{kinds}. Change any key with --config.KEY=VALUE")


def config_path(name: str) -> Path:
    """The absolute path of a user's file or, if there is none, of the shipped config of that name."""
    path = Path(name).expanduser()
    if not path.is_file():
        require(
            name.removesuffix(".py") in shipped_names(),
            f"There is no config file {name}. Give a Python file, or one of: {', '.join(shipped_names())}.",
        )
        path = _SHIPPED / f"{name.removesuffix('.py')}.py"
    return path.resolve()


@contextlib.contextmanager
def loaded_config(name: str, flags: Sequence[str] = ()) -> Iterator["ConfigDict"]:
    """Yields the config of a file or a shipped name, overridden by `--config.KEY=VALUE` flags.

    An exception from the file's own code, while it loads or inside the block, becomes a `UserError`.
    """
    path = config_path(name)
    try:
        config = _run_file(path)
        _override(config, list(flags))
        yield config
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        if isinstance(error, SyntaxError) and error.filename == str(path):
            lines = [error.lineno]
        if not lines:
            raise
        raise UserError(f"{path}, line {lines[-1]}: {type(error).__name__}: {_explain(error)}") from error


def _explain(error: Exception) -> str:
    """The error's message. For an unknown key it replaces ml_collections', which prints the whole config."""
    from ml_collections import ConfigDict

    from gfcr_jax.configuration import leaves, no_such_key

    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_code.co_name not in _KEY_METHODS:
            continue
        owner, name = (frame.f_locals.get(argument) for argument in frame.f_code.co_varnames[:2])
        if not isinstance(owner, ConfigDict) or not isinstance(name, str):
            continue
        defaults = gfcr.default_config()
        sections = {"": defaults}
        sections |= {f"{key}.": value for key, value in defaults.items() if isinstance(value, ConfigDict)}
        prefix = next((prefix for prefix, section in sections.items() if set(section) <= set(owner)), None)
        if prefix is None:
            break  # A ConfigDict of the user's own.
        known = dict.fromkeys([*dict(leaves(defaults)), *defaults, *(prefix + each for each in owner)])
        if prefix + name not in known:
            return no_such_key(prefix + name, known, "config.")
        if frame.f_code.co_name.startswith("__set") and f"{prefix}{name}." in sections:
            return _is_a_section(name, defaults)
    return str(error)


def _is_a_section(name: str, defaults: "ConfigDict") -> str:
    return f"config.{name} is a section. Set its keys one by one: {', '.join(defaults[name])}."


def _check_sections(config: "ConfigDict", path: Path) -> None:
    """Checks that no key is missing. Assigning a dict to a section bypasses the lock and drops its keys."""
    from gfcr_jax.configuration import leaves, no_such_key

    defaults, present = gfcr.default_config(), dict(leaves(config))
    known = dict(leaves(defaults))
    for key in known:
        if key not in present:
            section, dot, _ = key.partition(".")
            require(
                dot and section in config,
                f"{path}: the config lacks {key!r}. Start from gfcr.default_config().",
            )
            unknown = [each for each in present if each.startswith(f"{section}.") and each not in known]
            hint = f"{no_such_key(unknown[0], known, 'config.')} Also, " if unknown else ""
            raise UserError(f"{path}: {hint}{_is_a_section(section, defaults)}")


def shipped_names() -> list[str]:
    """The names of the configs that come with the package."""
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
    while flags:
        flag, equals, text = flags.pop(0).partition("=")
        require(flag.startswith("--config."), f"Unknown argument {flag}. Set keys with --config.KEY=VALUE.")
        key = flag.removeprefix("--config.")
        owner, name = _locate(config, key, "--config.")
        kind = owner.get_type(name)
        if not equals:
            has_value = bool(flags) and not flags[0].startswith("--")
            require(has_value or kind is bool, f"{flag} needs a value: {flag}=VALUE.")
            text = flags.pop(0) if has_value else "true"
        owner[name] = _parse(flag, text, kind)


def flag_value(config: "ConfigDict", key: str, text: str, prefix: str) -> Any:
    """The value that `text` gives to a dotted key. `prefix` is what the user typed before the key."""
    owner, name = _locate(config, key, prefix)
    return _parse(prefix + key, text, owner.get_type(name))


def _locate(config: "ConfigDict", key: str, prefix: str) -> tuple["ConfigDict", str]:
    """The section that holds a dotted key, and the key's name in it."""
    from gfcr_jax.configuration import leaves, no_such_key

    keys = dict(leaves(config))
    if key not in keys:
        raise UserError(no_such_key(key, keys, prefix))
    return keys[key], key.rpartition(".")[2]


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
    if text.startswith(("{", "[")):  # it may be JSON, with true, false or null
        with contextlib.suppress(ValueError):
            return json.loads(text)
    # Any text is a valid stop string, so a list whose quotes the shell removed must be caught here.
    require(
        not flag.endswith("sampling.stop") or not re.search(r"\A\[.*\]\Z|\\[nrt]", text, re.DOTALL),
        f"{flag} got {text}, and would wait for exactly those characters. Give a list whose quotes reach "
        f'the program, as in {flag}=\'["</answer>", "\\n\\n"]\'.',
    )
    return text
