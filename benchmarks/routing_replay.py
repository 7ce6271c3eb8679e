"""How far the learner's log-probs are from the sampler's in bfloat16, with routing replay and without.

python benchmarks/routing_replay.py

It trains a mixture of experts with LoRA for a few steps, twice. Both runs start with the same rollouts.
"""

import argparse

import numpy as np

import gfcr_jax as gfcr

TOPICS = ("rivers", "bees", "chess", "volcanoes", "bread", "the moon", "trains", "music", "maps", "rain")
GAP = "sampling/sampling_logp_difference"


def variety(completions, **columns):
    return [len(set(text.split())) / 40 for text in completions]


def describe(replay, steps):
    def column(name):
        return np.array([step[name] for step in steps])

    cells = [
        "on" if replay else "off",
        column("updates").sum(),
        f"{column('tokens/trained').sum():,}",
        ", ".join(f"{gap:.4f}" for gap in column(f"{GAP}/mean")),
        f"{column(f'{GAP}/max').max():.2f}",
        f"{column('experts/max_load').mean():.1f} x the mean",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()

    config = gfcr.default_config()
    config.model, config.dtype, config.reward = args.model, "bfloat16", variety
    config.data.train = [f"Explain {topic} to a child." for topic in TOPICS]
    config.batch.groups, config.batch.group_size = 4, 4
    config.sampling.max_prompt_tokens, config.sampling.max_new_tokens = 128, 48
    config.lora.rank, config.optimizer.learning_rate = 8, 1e-4
    config.learner.skip_zero_advantage = False

    print(
        "| Replay | Updates | Tokens | Mean gap, by step | Largest gap | Busiest expert |\n"
        + "|---" * 6
        + "|"
    )
    for replay in (True, False):
        config.learner.routing_replay, steps = replay, []
        with gfcr.build(config) as algorithm:
            state = algorithm.init()
            for _ in range(args.steps):
                state, metrics = algorithm.step(state)
                steps.append(metrics)
        print(describe(replay, steps), flush=True)


if __name__ == "__main__":
    main()
