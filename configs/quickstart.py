"""Teaches a tiny model to work out sums. Offline, and under two minutes on two cores.

gfcr train quickstart --workdir runs/quickstart
gfcr train quickstart --workdir runs/april --config.pipeline=april
"""

import gfcr_jax as gfcr
from gfcr_jax import quickstart


def get_config():
    config = gfcr.default_config()
    config.model = str(quickstart.MODEL)
    config.data.train = quickstart.problems("train")
    config.data.eval = quickstart.problems("eval")
    config.reward = gfcr.filter.reward(quickstart.reward, final_answer=quickstart.final_answer)
    config.reasoning.start, config.reasoning.end = quickstart.THINK, quickstart.ANSWER
    config.reasoning.separator = ""
    config.reasoning.step_reward = quickstart.step_reward
    config.reasoning.has_answer = quickstart.has_answer
    config.reasoning.hint = quickstart.hint
    config.tree.interval = 4
    config.pipeline = "grpo"
    config.steps = 800
    config.batch.groups = 8
    config.batch.group_size = 8
    config.sampling.max_prompt_tokens = 50
    config.sampling.max_new_tokens = 64
    config.optimizer.learning_rate = 5e-4
    config.eval.every = 50
    config.checkpoint.every = 200
    return config
