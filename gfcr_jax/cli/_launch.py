"""Runs `gfcr train` on several processes or hosts, and starts it again after a preemption.

examples:
  gfcr launch local quickstart --processes 2 --workdir runs/two
  gfcr launch slurm my_config.py --nodes 4 --partition gpu --dry-run
  gfcr launch tpu-vm my_config.py --tpu v5e:4x4 --spot --zone us-west4-a --workdir gs://BUCKET/run
  gfcr launch gke my_config.py --gpu nvidia-h100-80gb --nodes 2 --image IMAGE --workdir gs://BUCKET/run
"""

import argparse
import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from gfcr_jax.cli._config_file import add_config_argument, config_path, loaded_config
from gfcr_jax.cluster import Launch, add_targets, run_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for target in add_targets(parser):
        add_config_argument(target)
        target.add_argument(
            "--skip-check", action="store_true", help="do not load the config here, as only the workers can"
        )


def run(args: argparse.Namespace) -> None:
    path, shipped = config_path(args.config), not Path(args.config).expanduser().is_file()
    # The check imports JAX, which a dry run of an unchanged shipped config does not need.
    skip_check = args.skip_check or (args.dry_run and shipped and not args.overrides)
    if status := run_target(args, args.config if shipped else path, None if skip_check else _check):
        raise SystemExit(status)


def _check(job: Launch) -> Launch:
    """Raises `UserError` for the config's mistakes, and notes in the job what the config needs."""
    from gfcr_jax.sandbox import noted_uses

    known_modules = set(sys.modules)
    # On the CPU, so that the launcher does not hold an accelerator that its workers need.
    with (
        mock.patch.dict(os.environ, job.env, JAX_PLATFORMS="cpu"),
        noted_uses() as sandboxed,
        loaded_config(str(job.config), job.overrides) as config,
    ):
        from gfcr_jax.cli._preflight import preflight

        inputs = preflight(config, job)
    if isinstance(job.config, Path):
        inputs += _modules_beside(job.config, set(sys.modules) - known_modules)
    return dataclasses.replace(job, inputs=inputs, sandboxed=sandboxed)


def _modules_beside(config: Path, names: set[str]) -> Iterator[Path]:
    """The user's own modules and packages. A virtual environment in the same folder does not count."""
    for name in sorted(name for name in names if "." not in name):
        attributes = getattr(sys.modules[name], "__dict__", {})
        for location in attributes.get("__path__") or [attributes.get("__file__")]:
            if location and Path(location).parent == config.parent:
                yield Path(location)
