"""A config for throughput.py: SmolLM2's answers to small sums, mostly short and now and then very long.

python benchmarks/throughput.py benchmarks/long_tail.py --config.pipeline=april

Every reward is zero, so the weights and the answers' lengths stay as they are, and no time goes to learning.
"""

import gfcr_jax as gfcr


def get_config():
    config = gfcr.default_config()
    config.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.data.train = [{"prompt": f"What is {a} + {b}?"} for a in range(2, 21) for b in range(2, 21)]
    config.reward = lambda completions: [0.0] * len(completions)
    config.steps, config.max_idle_steps = 13, 0
    config.batch.groups, config.batch.group_size = 4, 4
    config.sampling.max_prompt_tokens, config.sampling.max_new_tokens = 48, 256
    return config
