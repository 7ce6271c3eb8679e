"""The flags that all launch targets share, and the `Launch` that they describe."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path

from gfcr_jax.cluster import _gke, _local, _slurm, _tpu_vm
from gfcr_jax.cluster._launch import Launch, positive
from gfcr_jax.errors import require

# Each module has `add_arguments`, `hardware` and `launch`. Its docstring is the target's help text.
_TARGETS = {"local": _local, "tpu-vm": _tpu_vm, "gke": _gke, "slurm": _slurm}
_SAVE_SECONDS = 300


def add_targets(parser: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    """Adds a subcommand for each target, and returns their parsers."""
    targets = parser.add_subparsers(dest="target", required=True, metavar="TARGET")
    for name, module in _TARGETS.items():
        target = targets.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        add = target.add_argument
        add("--workdir", metavar="DIR", help="shared by all processes (local and slurm default to runs/NAME)")
        add("--dry-run", action="store_true", help="print what would run, and run nothing")
        add("--name", help="of the job (default: gfcr- and the config's name)")
        add("--env", action="append", default=[], metavar="NAME=VALUE", help="for every process; repeatable")
        add("--max-restarts", type=int, default=20, metavar="N", help="after preemptions (default: 20)")
        purpose = "time after SIGTERM to finish the step under way and save"
        add("--save-seconds", type=positive, metavar="N", help=f"{purpose} (default: {_SAVE_SECONDS})")
        module.add_arguments(target)
    return list(targets.choices.values())


def run_target(args: argparse.Namespace, config: Path | str, check: Callable[[Launch], Launch] | None) -> int:
    """Launches the job, and returns the launcher's exit status.

    Args:
        args: The flags of `add_targets`, with the `config` as it was typed and its `overrides`.
        config: A user's file, or the name of a shipped config.
        check: Called before anything is created. It returns the job, with what its config needs.
    """
    require(args.max_restarts >= 0, f"--max-restarts is {args.max_restarts}, but must be at least 0.")
    for assignment in args.env:
        require(
            re.match("[A-Za-z_][A-Za-z0-9_]*=", assignment),
            f"--env takes NAME=VALUE, and {assignment.partition('=')[0]!r} is not a name followed by `=`.",
        )
    target = _TARGETS[args.target]
    job = Launch(
        name=_job_name(args.name, args.config),
        target=args.target,
        hardware=target.hardware(args),
        config=config,
        overrides=args.overrides,
        workdir=args.workdir,
        env=dict(assignment.split("=", 1) for assignment in args.env),
        max_restarts=args.max_restarts,
        save_seconds=args.save_seconds or _SAVE_SECONDS,
        dry_run=args.dry_run,
    )
    return target.launch(check(job) if check else job, args)


def _job_name(given: str | None, config: str) -> str:
    """A short DNS label. Clouds accept nothing else as a name, and add suffixes to it."""
    if given is None:
        return re.sub("[^a-z0-9]+", "-", f"gfcr-{Path(config).stem.lower()}")[:32].rstrip("-")
    require(
        re.fullmatch("[a-z]([a-z0-9-]{0,30}[a-z0-9])?", given),
        f"--name is {given!r}, but must be up to 32 lower-case letters, digits and inner hyphens, "
        "starting with a letter.",
    )
    return given
