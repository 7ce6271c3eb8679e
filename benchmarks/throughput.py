"""Trains a config, and splits each step's time into decoding and the rest.

python benchmarks/throughput.py math --config.data.train=gsm8k_train.jsonl --config.steps=5
"""

import dataclasses
import resource
import sys
import tempfile
import time

import jax.numpy as jnp

import gfcr_jax as gfcr
from gfcr_jax.cli import loaded_config
from gfcr_jax.training import resolve_recipe


def stopwatch(name: str, sign: int, seconds: dict[int, float]) -> gfcr.Transform:
    """Adds or subtracts the time of day. It reads and edits the pool, so it runs exactly where it stands."""

    def record(rows, step, lengths):
        seconds[int(step)] = seconds.get(int(step), 0) + sign * time.perf_counter()
        return 0

    def apply(state, pool, context):
        every_row = jnp.ones_like(pool.running)
        zero, _ = context.host.call(record, jnp.int32(0), every_row, context.step, pool.length)
        return state, pool.replace(length=pool.length + zero), {}

    return gfcr.Transform(name=name, phase="generate", apply=apply)


def main(name: str, *flags: str) -> None:
    decoding: dict[int, float] = {}
    with loaded_config(name, flags) as config, tempfile.TemporaryDirectory() as workdir:
        recipe = resolve_recipe(config)
        parts = list(recipe.chain.parts)
        at = [part.phase for part in parts].index("generate")
        parts[at : at + 1] = stopwatch("start", -1, decoding), parts[at], stopwatch("stop", 1, decoding)
        config.pipeline = dataclasses.replace(recipe, chain=gfcr.chain(*parts))
        rows = [row for row in gfcr.train(config, workdir) if row["step"] in decoding]
    print("step  seconds  decoding  tokens  tokens/s  trained   (step 1 includes compiling)")
    for row in rows:
        seconds, tokens = decoding[row["step"]], row["tokens/generated"]
        figures = f"{row['step_time']:8.2f} {seconds:9.2f} {tokens:7} {tokens / seconds:9.0f}"
        print(f"{row['step']:4} {figures} {row['tokens/trained']:8}")
    if later := rows[1:]:
        rate = sum(row["tokens/generated"] for row in later) / sum(decoding[row["step"]] for row in later)
        print(f"After step 1: {rate:.0f} tokens/s")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
