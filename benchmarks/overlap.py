"""Measures how much of a slow tool's or reward's time is hidden behind decoding.

python benchmarks/overlap.py [blocking default ready late early] [--seconds 1] [--width 256] [--groups 8]

The first three are ways to collect a tool's results, and the last two are ways to score. A model with random
weights decodes groups of 4 in 8 slots. An episode has two turns, and the tool sleeps after each. The reward
sleeps for as long on every four groups. Each setting takes the same step without the sleep and with it.
"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

import jax.numpy as jnp
from flax import nnx

import gfcr_jax as gfcr
from gfcr_jax.core import Status
from gfcr_jax.quickstart import tools as task

TOOLS = {"blocking": {"collect": 0}, "default": {}, "ready": {"collect": "ready"}}
REWARDS = {"late": {}, "early": {"early": True}}
GROUP_SIZE, SLOTS = 4, 8


class Stopwatch:
    """Adds up the seconds that `interact` takes while some rollout could decode."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def hand(self, name: str, rank: int, sign: int) -> gfcr.Transform:
        def read(rows) -> int:
            self.seconds += sign * time.perf_counter()
            return 1

        def apply(state, pool, context):
            has_work = (pool.running[:, None] & (pool.status == Status.RUNNING)).any(axis=1)
            rows = has_work if sign < 0 else pool.columns["stopwatch/start"]
            # Reading and writing the pool keeps the compiler from moving this past `interact`.
            _, failed = context.host.call(read, jnp.int32(0), rows & ~pool.failed)
            return state, pool.replace(failed=pool.failed | failed, columns=pool.columns | {name: rows}), {}

        return gfcr.Transform(
            name=name,
            phase="generate",
            rank=rank,
            apply=apply,
            columns=lambda spec: {name: False},
            needs=lambda spec: gfcr.Needs(pause_every=2**20),
        )


def random_model(folder: str, width: int) -> str:
    """Four layers over the tokenizer of the quickstart's tool task."""
    described = json.loads((task.MODEL / "config.json").read_text())
    config = gfcr.models.DecoderConfig(
        **{"vocab_size": described["vocab_size"], "max_positions": 1024, "num_layers": 4},
        **{"hidden_size": width, "mlp_size": 4 * width, "num_heads": 4, "num_kv_heads": 2, "head_size": 32},
    )
    gfcr.models.save(gfcr.models.Decoder(config, nnx.Rngs(0)), folder)
    for file in task.MODEL.iterdir():
        if not Path(folder, file.name).exists():
            shutil.copy(file, folder)
    return folder


def measure(setting: str, model: str, groups: int, seconds: float) -> list[tuple[float, float, dict]]:
    """The step's seconds, its stall and its metrics: without the sleep, and then with it."""
    sleep, stopwatch = 0.0, Stopwatch()

    class Slow:
        def reset(self, row):
            pass

        def step(self, action):
            time.sleep(sleep)
            return gfcr.environments.Reply("1")

        def close(self):
            pass

    def reward(completions, **columns):
        time.sleep(sleep * len(completions) / (4 * GROUP_SIZE) if setting in REWARDS else 0)
        return [0.0] * len(completions)  # so the update takes no time

    parts = [gfcr.generate.sync(), gfcr.filter.reward(reward, **REWARDS.get(setting, {}))]
    if setting in TOOLS:
        tool = gfcr.generate.interact(Slow, max_turns=2, concurrency=groups * GROUP_SIZE, **TOOLS[setting])
        parts[:0] = stopwatch.hand("stopwatch/start", 0, -1), tool, stopwatch.hand("stopwatch/stop", 2, 1)
    config = gfcr.default_config()
    config.model, config.data.train = model, task.problems("train")
    config.pipeline = gfcr.chain(*parts, gfcr.filter.group_advantage())
    config.batch.groups, config.batch.group_size, config.sampling.slots = groups, GROUP_SIZE, SLOTS
    config.sampling.max_prompt_tokens, config.sampling.max_new_tokens = 16, 256

    measured = []
    with gfcr.build(config) as algorithm:
        for sleep in (0.0, 0.0, seconds):  # noqa: B007 (the first step compiles)
            state, stopwatch.seconds = algorithm.init(), 0.0
            start = time.perf_counter()
            _, metrics = algorithm.step(state)
            measured.append((time.perf_counter() - start, stopwatch.seconds, metrics))
    return measured[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("settings", nargs="*", help=f"any of {', '.join(TOOLS | REWARDS)}; all by default")
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--groups", type=int, default=8)
    args = parser.parse_args()
    if unknown := set(args.settings) - set(TOOLS | REWARDS):
        parser.error(f"no setting {', '.join(sorted(unknown))}; choose from {', '.join(TOOLS | REWARDS)}")
    print("| Setting | Step with no sleep, s | With it, s | Stalled with work ready, s | Passes | Tokens |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = random_model(folder, args.width)
        for setting in args.settings or TOOLS | REWARDS:
            (quick, _, _), (slow, stall, metrics) = measure(setting, model, args.groups, args.seconds)
            stalled = f"{stall:.2f}" if setting in TOOLS else "-"
            counts = f"{metrics['decode/steps']} | {metrics['tokens/generated']}"
            print(f"| {setting} | {quick:.2f} | {slow:.2f} | {stalled} | {counts} |", flush=True)


if __name__ == "__main__":
    main()
