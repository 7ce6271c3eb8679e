"""A run of `pipeline="gfcr"` goes on with the parts that it was saved with, though the mix has changed."""

import contextlib
import logging
import math

from ml_collections import ConfigDict

from gfcr_jax import cluster, control, objectives, recipes, replay
from gfcr_jax.checkpoint import Checkpoints, RunFolder
from gfcr_jax.configuration import applied

_log = logging.getLogger("gfcr_jax")
# Format 1 records no config, but a checkpoint holds its step's metrics. No other recipe has both of these.
_METRICS_OF_THE_FORMER_MIX = {"grow_groups/reopened", "reuse_groups/groups"}


def mix_as_saved(config: ConfigDict, folder: RunFolder) -> contextlib.AbstractContextManager:
    """Inside the block, `config.pipeline` is the former mix if it names the mix and the run has that one."""
    pipeline = config.pipeline
    names_the_mix = pipeline is recipes.gfcr or (isinstance(pipeline, str) and pipeline.lower() == "gfcr")
    if not (names_the_mix and folder.saved_identity()):
        return contextlib.nullcontext()
    cluster.initialize(config.platform, config.devices)  # opening a checkpoint would start JAX without it
    metrics = Checkpoints(folder.checkpoints).open(item="counters").manifest.notes["metrics"]
    if not metrics.keys() >= _METRICS_OF_THE_FORMER_MIX:
        return contextlib.nullcontext()
    _log.info("The run in %s keeps the gfcr mix of 0.1.0. A new workdir gets today's.", folder.path)
    return applied(config, {"pipeline": gfcr})


def gfcr(config: ConfigDict) -> recipes.Recipe:
    """The mix of 0.1.0, under the name that `config.json` records."""
    size = config.batch.group_size
    half = math.ceil(size / 2)
    return recipes.Recipe(recipes.april(config).chain, objectives.remix(), minibatches=2).add(
        control.initial_size(half),
        control.grow_groups(half, size),
        replay.reuse_groups(until_step=100, capacity=config.replay.capacity),
    )
