"""Writes a run's checkpoint as a Hugging Face folder, with its tokenizer and chat template.

examples:
  gfcr export runs/gsm8k my-model
  gfcr export runs/gsm8k my-best-model --step best
  gfcr export runs/lora my-adapter --adapter-only
"""

import argparse

import gfcr_jax as gfcr


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("workdir", metavar="DIR", help="the run")
    add("out", metavar="OUT", help="a new or empty folder")
    add("--step", metavar="N|best", help="which checkpoint (default: the newest)")
    add("--adapter-only", action="store_true", help="write LoRA as a PEFT adapter, not merged")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="default: float32")
    add("--base-model", metavar="MODEL", help="where the starting model is, if it has moved")


def run(args: argparse.Namespace) -> None:
    gfcr.export(
        args.workdir,
        args.out,
        step=args.step,
        adapter_only=args.adapter_only,
        dtype=args.dtype,
        base_model=args.base_model,
    )
    print(f"Wrote {args.out}.")
