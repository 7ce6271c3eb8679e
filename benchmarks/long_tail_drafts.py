"""long_tail.py with speculative decoding.

python benchmarks/throughput.py benchmarks/long_tail_drafts.py --config.batch.groups=1
"""

import long_tail

import gfcr_jax as gfcr


def get_config():
    config = long_tail.get_config()
    config.pipeline = lambda config: gfcr.recipes.grpo(config).add(gfcr.replay.speculate())
    return config
