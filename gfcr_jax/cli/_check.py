"""Validates a config and its data, compiles the real step, and prints the memory that each device needs.

It loads no weights. With --tpu or --gpu it compiles for hardware that you do not have yet.

examples:
  gfcr check math --config.data.train=gsm8k_train.jsonl
  gfcr check qwen3_4b_april --tpu v6e:8x8
  gfcr check qwen3_4b_april --gpu h100:8
"""

import argparse

from gfcr_jax.cli._config_file import add_config_argument, loaded_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_argument(parser)
    hardware = parser.add_mutually_exclusive_group()
    hardware.add_argument("--tpu", metavar="SLICE", help='such as v5e:4x4; needs pip install "jax[tpu]"')
    hardware.add_argument(
        "--gpu", metavar="CARDS", help="such as h100:8 or t4; needs jax[cuda13] 0.11 or later"
    )


def run(args: argparse.Namespace) -> None:
    from gfcr_jax.training import check, gpu_target, tpu_target

    target = tpu_target(args.tpu) if args.tpu is not None else None
    target = gpu_target(args.gpu) if args.gpu is not None else target
    with loaded_config(args.config, args.overrides) as config:
        print(check(config, target))
