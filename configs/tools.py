"""Teaches a tiny model to use a calculator for products that it cannot work out. Offline, on two cores.

gfcr train tools --workdir runs/tools
gfcr train tools --workdir runs/unaided --config.environment=None
"""

import gfcr_jax as gfcr
from gfcr_jax.quickstart import tools as task


def get_config():
    config = gfcr.default_config()
    config.model = str(task.MODEL)
    config.data.train = task.problems("train")
    config.data.eval = task.problems("eval")
    config.environment = [gfcr.environments.calculator]
    config.reward = task.reward
    config.pipeline = "grpo"
    config.steps = 40
    config.max_idle_steps = 0  # so that a run without the tool, which is never right, gets every step too
    config.batch.groups = 8
    config.batch.group_size = 8
    config.sampling.max_prompt_tokens = 16
    config.sampling.max_new_tokens = 48
    config.optimizer.learning_rate = 3e-4
    config.eval.every = 20
    return config
