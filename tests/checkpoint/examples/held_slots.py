"""The run in `fixtures/format_1/held_slots`. Its slots keep ended rollouts, and its pool has a probe."""

import jax.numpy as jnp

import gfcr_jax as gfcr
from gfcr_jax.core import Needs, Status, start_probes
from tests.checkpoint.make_fixture import FIXTURES, fixture_config


def probe(state, pool, context):
    """Keeps a probe going, and notes which group each row has."""
    pool = start_probes(pool, context.spec, context.spec.is_probe, wanted=3)
    return jnp.where(pool.running, pool.serial, state), pool, {}


def pipeline(config):
    prober = gfcr.Transform(
        name="prober",
        phase="prepare",
        needs=lambda spec: Needs(probes=1, reuse_kv=True),
        init=lambda spec: jnp.full(spec.rows, -1),
        apply=probe,
    )
    parts = prober, gfcr.generate.april(), gfcr.filter.reward(config.reward), gfcr.filter.group_advantage()
    return gfcr.Recipe(gfcr.chain(*parts), gfcr.objectives.dapo())


def get_config():
    config = fixture_config(FIXTURES / "format_1" / "model")
    config.pipeline, config.sampling.slots, config.sampling.max_new_tokens = pipeline, 15, 100
    config.seed = 2
    return config


def carried_on(pool):
    """Every rollout of a running group, even an ended one, is to draw two more tokens."""
    ended = pool.running[:, None] & (pool.status == Status.STOPPED)
    return pool.replace(status=jnp.where(ended, Status.RUNNING, pool.status), budget=pool.length + 2)
