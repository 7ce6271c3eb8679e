"""Fills in bash templates, with any value safely quoted, and submits them to other programs."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from gfcr_jax.errors import require

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the templates inside the package; a checkout has them beside it.
TEMPLATES = PACKAGE / "launch" if (PACKAGE / "launch").is_dir() else PACKAGE.parent / "launch"


def quote(value: object) -> str:
    """One bash word on one line of ASCII, so that it can neither end a here-document nor confuse sbatch."""
    text = str(value)
    if text.isascii() and text.isprintable() and not set(text) & set("$`'\\~"):
        return shlex.quote(text)
    escapes = {ord("\\"): r"\\", ord("'"): r"\'", ord("\n"): r"\n"}
    pieces = (
        escapes.get(byte, chr(byte) if 32 <= byte < 127 else rf"\x{byte:02x}") for byte in os.fsencode(text)
    )
    return f"$'{''.join(pieces)}'"


def words(values: Iterable[object]) -> str:
    return " ".join(map(quote, values))


def assignments(env: Mapping[str, str]) -> str:
    return " ".join(f"{name}={quote(value)}" for name, value in env.items())


def fill(template: str, **code: str) -> str:
    """Replaces each `@name@` in one pass, so that a value is never taken for a placeholder."""
    return re.sub(r"@([a-z_]+)@", lambda found: code[found[1]], (TEMPLATES / template).read_text())


def require_program(name: str) -> None:
    require(
        shutil.which(name),
        f"`{name}` is not on the PATH. Launch from a machine that has it, or look first with --dry-run.",
    )


def submit(command: list[str], text: str) -> int:
    """Feeds the text to the command, and returns its exit status."""
    require_program(command[0])
    return subprocess.run(command, input=os.fsencode(text), check=False).returncode
