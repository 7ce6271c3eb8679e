"""Times a step's choice of prompts among 10,000 beside a whole quickstart step.

python benchmarks/selection.py [--selectors greso vade] [--steps 200]

Each selector runs in the real round loop over a decoder that only marks rollouts as ended, so its time covers
the data order, the selector, admission and `observe`.
"""

import argparse
import dataclasses
import statistics
import tempfile
import time

import jax
import jax.numpy as jnp

import gfcr_jax as gfcr
from gfcr_jax import control, quickstart
from gfcr_jax.configs.quickstart import get_config
from gfcr_jax.core import Status

PROMPTS = 10_000
SELECTORS = {
    "none": [],
    "greso": [control.greso()],
    "vade": [control.vade()],
    "vcrl": [control.variance_bank()],
    "sec": [control.category_bandit()],
    "exgrpo": [control.retire_solved(), control.success_buckets()],
    "knapsack_rl": [control.knapsack()],
}


def end_at_once(pool, *, until_groups=None):
    running = pool.status == Status.RUNNING
    return pool.replace(
        status=jnp.where(running, Status.STOPPED, pool.status),
        length=jnp.where(running, 1, pool.length),
        tokens=pool.tokens.at[..., 0].set((pool.id % 3).astype(jnp.int32)),
    )


def seconds_to_choose(selectors, rows, steps):
    config = get_config()
    config.data.train, config.reward = (
        rows,
        gfcr.filter.jax_reward(lambda completion_ids: completion_ids[:, 0] == 0),
    )
    config.pipeline = gfcr.recipes.grpo(config).add(*selectors)
    algorithm = gfcr.build(config)
    state, program = algorithm.init(), algorithm.program
    context = dataclasses.replace(
        program.context(state, algorithm.policy, algorithm.prompts), decode=end_at_once
    )
    collect = jax.jit(
        lambda rollouts, step: program.collector.collect(rollouts, context.fold_in(step))[0], donate_argnums=0
    )
    rollouts, times = state.rollouts, []
    for step in range(steps):
        started = time.perf_counter()
        rollouts = jax.block_until_ready(collect(rollouts, step))
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--selectors", nargs="+", choices=list(SELECTORS), default=list(SELECTORS))
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    config = get_config()
    config.steps, config.data.eval = args.steps, None
    with tempfile.TemporaryDirectory() as workdir:
        step = statistics.median(row["step_time"] for row in gfcr.train(config, workdir))
    print(f"A quickstart step: {1000 * step:.1f} ms")
    rows = quickstart.problems("train", PROMPTS)
    for name in args.selectors:
        seconds = seconds_to_choose(SELECTORS[name], rows, args.steps)
        print(f"{name:12} {1000 * seconds:6.2f} ms {seconds / step:6.1%}")


if __name__ == "__main__":
    main()
