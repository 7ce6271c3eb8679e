"""Lists a run's stored rollouts, skills and proposed tasks, one JSON object each, with their provenance.

Give it the config and the flags that the run had.

example:
  gfcr replay quickstart --workdir runs/repo --config.pipeline=repo
"""

import argparse
import json

import gfcr_jax as gfcr
from gfcr_jax.cli._config_file import add_config_argument, loaded_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument("--workdir", required=True, metavar="DIR", help="the run")


def run(args: argparse.Namespace) -> None:
    with loaded_config(args.config, args.overrides) as config:
        for rollout in gfcr.stored_rollouts(config, args.workdir):
            print(json.dumps(rollout, default=str))
