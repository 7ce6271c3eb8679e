"""Trains the quickstart with grpo, april and speculation, and compares how fast each decodes.

python benchmarks/generators.py [--steps 400] [--config.KEY=VALUE ...]

The three take their steps in turn, so that a noisy machine slows them alike. The first step is left out.
"""

import argparse

import numpy as np
from growth import timing_decoding

import gfcr_jax as gfcr
from gfcr_jax.cli import loaded_config

PIPELINES = {
    "grpo": "grpo",
    "april": "april",
    "speculate": lambda config: gfcr.recipes.grpo(config).add(gfcr.replay.speculate()),
}


def measured_steps(pipeline, flags: list[str]):
    """Yields each step's seconds of decoding, tokens, passes, places in those passes, and rounds."""
    decoding: dict[int, float] = {}
    with loaded_config("quickstart", flags) as config:
        config.pipeline = pipeline
        config.pipeline = timing_decoding(config, decoding)
        algorithm = gfcr.build(config)
    state = algorithm.init()
    while True:
        state, metrics = algorithm.step(state)
        counts = (metrics[name] for name in ("tokens/generated", "decode/steps", "decode/places", "rounds"))
        yield decoding.get(metrics["step"], 0), *counts  # APRIL may find a whole batch waiting


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=400)
    args, flags = parser.parse_known_args()
    runs = [measured_steps(pipeline, flags) for pipeline in PIPELINES.values()]
    means = np.mean([[next(run) for run in runs] for _ in range(args.steps + 1)][1:], axis=0)
    rates = means[:, 1] / means[:, 0]
    print(f"| Pipeline | Tokens a second | Over grpo | Tokens | Passes | Places | Rounds |\n{'|---' * 7}|")
    for name, rate, counts in zip(PIPELINES, rates, means[:, 1:], strict=True):
        print(f"| {name} | {rate:.0f} | {rate / rates[0]:.2f} | {' | '.join(f'{n:.1f}' for n in counts)} |")


if __name__ == "__main__":
    main()
