"""Validates a config and its data, compiles the real step, and prints the memory that each device needs.

It loads no weights. With --tpu it compiles for a slice that you do not have yet.

examples:
  gfcr check math --config.data.train=gsm8k_train.jsonl
  gfcr check qwen3_4b_april --tpu v6e:8x8
"""

import argparse

from gfcr_jax.cli._config_file import add_config_argument, loaded_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    parser.add_argument("--tpu", metavar="SLICE", help='such as v5e:4x4; needs pip install "jax[tpu]"')


def run(args: argparse.Namespace) -> None:
    from gfcr_jax.training import check, tpu_target

    target = tpu_target(args.tpu) if args.tpu else None
    with loaded_config(args.config, args.overrides) as config:
        print(check(config, target))
