"""Takes two steps on each mesh, and prints how far the weights are from one device's.

It is a script, because the number of virtual devices is fixed when JAX starts.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np

from gfcr_jax.step._target import Target
from gfcr_jax.training._job import Job
from tests.families import tasks
from tests.support import small_config


def two_steps(devices, **keys):
    # Under SGD at 1 with no clipping, the weights move by exactly the gradient.
    plain = {"optimizer.algorithm": "sgd", "optimizer.learning_rate": 1.0, "optimizer.max_grad_norm": 0.0}
    config = small_config(**plain | {"learner.microbatch_tokens": 80, "sampling.slots": 16} | keys)
    job = Job(config, Target("cpu", jax.devices()[:devices]))
    algorithm = job.algorithm(job.training_set())
    params = algorithm._load(0)[1]
    start = jax.tree.map(np.array, params)
    layer = params["layers"][0]
    shards = {"loaded": _share(layer.get("experts", layer)["down_proj"]), "kv": 1.0}
    state, metrics = algorithm.step(algorithm.init())
    gradient = jax.tree.map(np.subtract, start, jax.tree.map(np.array, state.params))
    if state.kv:
        shards["kv"] = _share(state.kv.pages)
    shards["pool"] = _share(state.rollouts.pool.tokens)
    algorithm.step(state)
    return gradient, shards | {
        "tokens": int(metrics["tokens/trained"]),
        "traces": algorithm.program.step._cache_size(),
    }


def _share(tree):
    leaf = jax.tree.leaves(tree)[0]
    return leaf.addressable_shards[0].data.size / leaf.size


if __name__ == "__main__":
    shared, meshes = map(json.loads, sys.argv[1:])
    if "family" in shared:
        family, folder = shared.pop("family")
        shared = tasks.keys(family, Path(folder)) | shared
    expected, facts = two_steps(1, **shared)
    for mesh in meshes:
        gradient, found = two_steps(8, **shared | mesh)
        gap = max(jax.tree.leaves(jax.tree.map(lambda a, b: float(abs(a - b).max()), gradient, expected)))
        size = max(float(abs(leaf).max()) for leaf in jax.tree.leaves(expected))
        print(
            json.dumps(found | {"gap": gap, "size": size, "same_tokens": found["tokens"] == facts["tokens"]})
        )
