"""Grows the quickstart's prompts, response limit and batch tenfold, one at a time.

python benchmarks/growth.py [prompts limit batch] [--steps 30] [--config.KEY=VALUE ...]

The weights never change, so that answers keep their lengths. Memory is the compiled step's: its arguments
and its temporaries.
"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import gfcr_jax as gfcr
from gfcr_jax import quickstart
from gfcr_jax.cli import loaded_config

GROWN = {
    "prompts": lambda config: {"data.train": quickstart.problems("train", 10 * len(config.data.train))},
    "limit": lambda config: {"sampling.max_new_tokens": 10 * config.sampling.max_new_tokens},
    "batch": lambda config: {"batch.groups": 10 * config.batch.groups},
}


def with_long_context(folder: str) -> str:
    """A copy of the quickstart's model that allows the longer limit."""
    shutil.copytree(quickstart.MODEL, folder, dirs_exist_ok=True)
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_position_embeddings": 2**16}))
    return folder


def measure(config, steps: int) -> tuple[float, float, float]:
    """The mean milliseconds and tokens of a step, and its MiB."""
    algorithm = gfcr.build(config)
    state, policy, table = algorithm.init(), algorithm.policy, algorithm.prompts
    step = algorithm.program.step.lower(state, policy, table).compile()
    timed = []
    for _ in range(steps + 1):
        start = time.perf_counter()
        state, metrics = jax.block_until_ready(step(state, policy, table))
        timed.append((1e3 * (time.perf_counter() - start), int(metrics["tokens/generated"])))
    algorithm.close()
    memory = step.memory_analysis()
    return *np.mean(timed[1:], axis=0), (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sizes", nargs="*", help=f"any of {', '.join(GROWN)}; all by default")
    parser.add_argument("--steps", type=int, default=30)
    args, flags = parser.parse_known_args()
    if unknown := set(args.sizes) - set(GROWN):
        parser.error(f"cannot grow {', '.join(sorted(unknown))}; choose from {', '.join(GROWN)}")
    print("| Ten times the | Step, ms | Tokens a step | MiB |\n|---|---|---|---|")
    for size in [None, *(args.sizes or GROWN)]:
        with loaded_config("quickstart", flags) as config, tempfile.TemporaryDirectory() as folder:
            config.model, config.optimizer.learning_rate = with_long_context(folder), 0.0
            config.update_from_flattened_dict(GROWN[size](config) if size else {})
            milliseconds, tokens, memory = measure(config, args.steps)
        print(f"| {size or '(nothing)'} | {milliseconds:.0f} | {tokens:.0f} | {memory:.1f} |", flush=True)


if __name__ == "__main__":
    main()
