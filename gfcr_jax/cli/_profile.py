"""Samples every training prompt, and writes how often each was solved.

With --config.warm_start=OUT, a run's selectors then know the prompts from its first step.

examples:
  gfcr profile quickstart runs/profile.jsonl
  gfcr train quickstart --workdir runs/warm --config.pipeline=greso --config.warm_start=runs/profile.jsonl
"""

import argparse
import json

import gfcr_jax as gfcr
from gfcr_jax.cli._config_file import add_config_argument, loaded_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    add = parser.add_argument
    add("out", metavar="OUT", help="a new JSONL file")
    add("--workdir", metavar="DIR", help="sample from this run in place of the base model")
    add("--samples", type=int, metavar="N", help="rollouts a prompt (default: batch.group_size)")


def run(args: argparse.Namespace) -> None:
    with loaded_config(args.config, args.overrides) as config:
        print(json.dumps(gfcr.profile(config, args.out, args.workdir, samples=args.samples)))
