"""Evaluates the base model, or a run's checkpoint, on each set in data.eval.

Prints one JSON object a set: greedy accuracy, unbiased pass@k and the majority vote, with standard errors.

examples:
  gfcr eval quickstart --workdir runs/quickstart
  gfcr eval math --data gsm8k_test.jsonl --data math500_test.jsonl --samples 16
"""

import argparse
import json
from pathlib import Path

import gfcr_jax as gfcr
from gfcr_jax.cli._config_file import add_config_argument, loaded_config
from gfcr_jax.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument("--workdir", metavar="DIR", help="evaluate this run in place of the base model")
    parser.add_argument("--step", metavar="N|best", help="which of its checkpoints (default: the newest)")
    parser.add_argument("--data", action="append", metavar="FILE", help="in place of data.eval; repeatable")
    parser.add_argument(
        "--samples",
        type=int,
        default=8,
        metavar="N",
        help="rollouts a prompt; 0 for greedy alone (default: 8)",
    )


def run(args: argparse.Namespace) -> None:
    from gfcr_jax.checkpoint import checkpoint_path

    require(
        args.workdir or args.step is None, "--step chooses a checkpoint of a run. Give its --workdir too."
    )
    source = args.workdir and checkpoint_path(args.workdir, args.step)
    with loaded_config(args.config, args.overrides) as config:
        if args.data:
            config.data.eval = [Path(file) for file in args.data]
        for name, figures in gfcr.evaluate(config, source, samples=args.samples).items():
            print(json.dumps({"set": name} | figures))
