"""The quickstart, with ten times its training prompts."""

from task import STEPS

from gfcr_jax import quickstart
from gfcr_jax.configs import quickstart as shipped


def get_config():
    config = shipped.get_config()
    config.data.train = quickstart.problems("train", 2560)
    config.data.eval = quickstart.problems("eval", 512)
    config.steps, config.checkpoint.every = STEPS, 0
    return config
