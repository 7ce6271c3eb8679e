"""A replay method written from the manual alone: a flat group gets a stored rollout of the other kind."""

import gfcr_jax as gfcr
from gfcr_jax.configs import quickstart


def contrast(capacity=2**12):
    """Keeps each prompt's latest shortest right and wrong answers, and adds the kind that a group lacks."""

    def init(spec):
        return {kind: gfcr.replay.Store.empty(spec, capacity, per_prompt=1) for kind in ("right", "wrong")}

    def apply(stores, pool, context):
        judged = pool.finished[:, None] & pool.judged
        kinds = {"right": judged & pool.correct, "wrong": judged & ~pool.correct}
        updated, metrics = {}, {}
        for kind, members in kinds.items():
            lacking = judged.any(axis=1) & ~members.any(axis=1)
            stored = stores[kind].view(pool, context.spec)
            store, pool, added = stores[kind].replay(pool, lacking[:, None] & (stored.length > 0), context)
            updated[kind] = store.add(pool, gfcr.core.top_members(-pool.length, members, 1), context.step)
            metrics[kind] = added.sum()
        return updated, pool, metrics

    def needs(spec):
        return gfcr.Needs(spare_members=1)

    return gfcr.Transform(name="contrast", phase="reuse", needs=needs, init=init, apply=apply)


def get_config():
    config = quickstart.get_config()
    config.pipeline = lambda config: gfcr.recipes.grpo(config).add(contrast())
    config.data.train, config.data.eval = config.data.train[:8], None
    config.batch.groups, config.batch.group_size = 4, 4
    config.steps = 6
    return config
