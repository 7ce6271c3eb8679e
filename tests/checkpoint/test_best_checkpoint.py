import math

import jax.numpy as jnp
import pytest

from gfcr_jax.checkpoint._checkpoints import Checkpoints
from gfcr_jax.storage import locate


def held_out(accuracy, reward=None):
    return {"eval/accuracy": accuracy} | ({} if reward is None else {"eval/reward": reward})


@pytest.mark.parametrize(
    "lines",
    [
        pytest.param([held_out(0, 0.9), held_out(0, 0.4), held_out(0, 0.2)], id="graded"),
        pytest.param([held_out(0.5, 0.1), held_out(0.4, 0.9), {"reward": 1}], id="accuracy first"),
        pytest.param([held_out(0, -2), held_out(0), held_out(0, math.nan)], id="nothing scored later"),
        pytest.param([{"eval/reward": -1}, {"eval/reward": -2}, {"reward": 1}], id="no accuracy"),
    ],
)
def test_the_held_out_reward_breaks_ties_of_accuracy(tmp_path, lines):
    checkpoints = Checkpoints(locate(tmp_path), keep=1, keep_best=1)
    for step, line in enumerate(lines, 1):
        checkpoints.save(step, {"params": {"w": jnp.zeros(1)}}, {"metrics": line})
    checkpoints.wait()
    assert (checkpoints.steps(), checkpoints.open("best").manifest.step) == ([1, 3], 1)
