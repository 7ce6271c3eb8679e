"""Decides which local files are copied to remote workers, and their paths there."""

import argparse
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from gfcr_jax.cluster._launch import Launch
from gfcr_jax.cluster._shell import PACKAGE
from gfcr_jax.errors import UserError, require

_log = logging.getLogger(__name__)


def add_include_argument(parser: argparse.ArgumentParser) -> None:
    text = "another file or folder to send with the config and its data; repeatable"
    parser.add_argument("--include", action="append", default=[], type=Path, metavar="PATH", help=text)


def files_to_send(job: Launch, include: Sequence[Path]) -> tuple[str, dict[str, Path]]:
    """Returns the config's name on the workers, and a map from paths in their job folder to local paths."""
    config = [job.config] if isinstance(job.config, Path) else []
    # The workers have the files that ship with the package, such as the quickstart's model.
    inputs = [path for path in job.inputs if not path.resolve().is_relative_to(PACKAGE)]
    files = {}
    for path in [*config, *inputs, *include]:
        require(path.exists(), f"--include {path}: no such file or folder.")
        if place := _place(path, job):
            files[place] = path.absolute()
        elif path.is_absolute() and path not in include:
            _log.warning("%s is outside this folder, so it is not sent. Workers must have that path.", path)
        else:
            raise UserError(
                f"{path} is not inside this folder. Move it here, or launch from a folder above it."
            )
    for flag in job.overrides:
        if (path := Path(flag.split("=", 1)[-1])).is_absolute() and path in files.values():
            raise UserError(f"The workers will have {path} in another folder. Give it as a relative path.")
    nested = {place for place in files if any(str(up) in files for up in Path(place).parents)}
    outermost = {place: source for place, source in files.items() if place not in nested}
    return (f"./{_place(job.config, job)}" if isinstance(job.config, Path) else job.config), outermost


def _place(path: Path, job: Launch) -> str | None:
    """The path in the workers' job folder, or None if it is outside the folders that are sent."""
    roots = {Path.cwd(): Path()}
    # A config in another folder may import or open the files beside it, so they are sent with it.
    if isinstance(job.config, Path) and path.is_absolute():
        roots.setdefault(job.config.parent, Path("_config"))
    whole = Path(os.path.normpath(path.absolute()))
    for root, place in roots.items():
        if root in whole.parents:
            return str(place / whole.relative_to(root))
    return None
