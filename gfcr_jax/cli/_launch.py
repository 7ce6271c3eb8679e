"""Runs `gfcr train` on several processes or hosts, and starts it again after a preemption.

examples:
  gfcr launch local quickstart --processes 2 --workdir runs/two
  gfcr launch slurm my_config.py --nodes 4 --partition gpu --dry-run
  gfcr launch tpu-vm my_config.py --tpu v5e:4x4 --spot --zone us-west4-a --workdir gs://BUCKET/run
  gfcr launch gke my_config.py --gpu nvidia-h100-80gb --nodes 2 --image IMAGE --workdir gs://BUCKET/run
"""

import argparse
import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from gfcr_jax.cli._config_file import _shipped_names, add_config_argument, loaded_config
from gfcr_jax.cluster import PACKAGE, SAVE_SECONDS, TARGETS, Launch, job_name, positive, variables
from gfcr_jax.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    targets = parser.add_subparsers(dest="target", required=True, metavar="TARGET")
    for name, module in TARGETS.items():
        target = targets.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        add_config_argument(target)
        add = target.add_argument
        add("--workdir", metavar="DIR", help="shared by all processes (local and slurm default to runs/NAME)")
        add("--dry-run", action="store_true", help="print what would run, and run nothing")
        add("--name", help="of the job (default: gfcr- and the config's name)")
        add("--env", action="append", default=[], metavar="NAME=VALUE", help="for every process; repeatable")
        add("--max-restarts", type=int, default=20, metavar="N", help="after preemptions (default: 20)")
        add(
            "--save-seconds",
            type=positive,
            metavar="N",
            help=f"time after SIGTERM to finish the step under way and save (default: {SAVE_SECONDS})",
        )
        add("--skip-check", action="store_true", help="do not load the config here, as only the workers can")
        module.add_arguments(target)


def run(args: argparse.Namespace) -> None:
    require(args.max_restarts >= 0, f"--max-restarts is {args.max_restarts}, but must be at least 0.")
    path = Path(args.config).expanduser()
    shipped = not path.is_file()
    require(
        not shipped or args.config.removesuffix(".py") in _shipped_names(),
        f"There is no config file {args.config}. "
        f"Give a Python file, or one of: {', '.join(_shipped_names())}.",
    )
    job = Launch(
        name=job_name(args.name, args.config),
        target=args.target,
        hardware=TARGETS[args.target].hardware(args),
        config=args.config if shipped else path.resolve(),
        overrides=args.overrides,
        workdir=args.workdir,
        env=variables(args.env),
        max_restarts=args.max_restarts,
        save_seconds=args.save_seconds or SAVE_SECONDS,
        dry_run=args.dry_run,
    )
    # The check imports JAX, which a first look at a shipped config can do without.
    if not args.skip_check and not (args.dry_run and shipped and not args.overrides):
        job = _checked(job)
    if status := TARGETS[args.target].launch(job, args):
        raise SystemExit(status)


def _checked(job: Launch) -> Launch:
    """Finds the config's mistakes before anything is created, and learns what it needs."""
    known_modules = set(sys.modules)
    # The launcher must not take hold of an accelerator that its workers need.
    with (
        _environment({**job.env, "JAX_PLATFORMS": "cpu"}),
        loaded_config(str(job.config), job.overrides) as config,
    ):
        from gfcr_jax.cli._preflight import preflight

        inputs = preflight(config, job)
    if isinstance(job.config, Path):
        inputs += _modules_beside(job.config, set(sys.modules) - known_modules)
    return dataclasses.replace(
        job, inputs=[path for path in inputs if not path.resolve().is_relative_to(PACKAGE)]
    )


@contextlib.contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(changes)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _modules_beside(config: Path, names: set[str]) -> Iterator[Path]:
    """The user's own modules and packages. A virtual environment in the same folder does not count."""
    for name in sorted(name for name in names if "." not in name):
        attributes = getattr(sys.modules[name], "__dict__", {})
        for location in attributes.get("__path__") or [attributes.get("__file__")]:
            if location and Path(location).parent == config.parent:
                yield Path(location)
