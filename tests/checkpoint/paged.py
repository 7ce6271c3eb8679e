"""Made-up decode states. As a script, it moves one between meshes of 4 virtual devices."""

import sys
from pathlib import Path

import jax
import numpy as np

from gfcr_jax.checkpoint._checkpoints import Checkpoints
from gfcr_jax.checkpoint._kv import KvCopy, kv_items, restore_kv
from gfcr_jax.core import GroupStatus, Pool, Status
from gfcr_jax.engine import NO_PAGE, DecodeCore, SamplingRule, Sizes, Tuning
from gfcr_jax.engine._stored import _gather
from gfcr_jax.models import ONE_DEVICE, make_layout, place
from gfcr_jax.storage import locate
from tests.support import make_spec, tiny_config

MODEL = tiny_config()


def tiny_core(*, page_size=4, layout=ONE_DEVICE, dtype=np.float32, attention="auto", **sizes):
    defaults = {"groups": 4, "members": 3, "max_prompt_tokens": 10, "max_length": 24, "slots": 12}
    tuning = Tuning(page_size=page_size, burst=2, chunk_tokens=8, chunks=1, free_tokens=16)
    return DecodeCore(
        config=MODEL,
        dtype=dtype,
        sizes=Sizes(tuning=tuning, shards=layout.ways("slots"), **defaults | sizes),
        eos_ids=(0,),
        rule=SamplingRule(),
        attention=attention,
        layout=layout,
    )


def paused(core, history=0):
    """Groups whose members share their prompt's pages. `history` chooses the pages and their leftovers."""
    sizes, content, accident = core.sizes, np.random.default_rng(0), np.random.default_rng(history + 1)
    size, shape = sizes.tuning.page_size, (MODEL.num_layers, 2, MODEL.num_kv_heads, MODEL.head_size)
    free = [list(shard * sizes.pages + accident.permutation(sizes.pages)) for shard in range(sizes.shards)]
    numbers = accident.normal(size=(sizes.shards * sizes.pages, size, *shape)).astype(np.float32)
    table = np.full((sizes.sequences, sizes.table_width), NO_PAGE, np.int32)
    computed = np.array([14, 9, 9, 23, 16, 0, 0, 0, 0, 3, 12, 10], np.int32)
    for first, prompt in zip(range(0, 12, 3), (9, 8, 0, 3), strict=True):
        pages, shared = free[first % sizes.shards], content.normal(size=(prompt, *shape))
        in_prompt = [pages.pop() for _ in range(-(-prompt // size))]
        for sequence in np.flatnonzero(computed[first : first + 3]) + first:
            count = computed[sequence]
            own = in_prompt if count == prompt else in_prompt[: prompt // size]
            # As after a burst, it has pages for more than it has computed.
            wanted = min(-(-(count + 2 * (count > prompt)) // size), sizes.table_width)
            table[sequence, :wanted] = own + [pages.pop() for _ in range(wanted - len(own))]
            at = np.arange(count)
            values = np.concatenate([shared, content.normal(size=(count - prompt, *shape))])
            numbers[table[sequence, at // size], at % size] = values

    @jax.jit
    def build():
        state, (page, offset) = core.empty(), np.indices(numbers.shape[:2]).reshape(2, -1)
        by_layer = np.moveaxis(numbers.reshape(-1, *shape), 0, 2)
        layers = zip(state.pages, by_layer, strict=True)
        state = state.replace(
            pages=tuple(core.kernel.write(layer, page, offset, *new) for layer, new in layers),
            table=table,
            computed=computed,
            version=np.arange(12, dtype=np.int32),
            tokens=content.integers(11, size=state.tokens.shape, dtype=np.int32),
            serial=np.repeat(np.array([6, 5, -1, 7], np.int32), 3),
        )
        return core.place(jax.tree.map(jax.numpy.asarray, state))

    return build()


def contents(core, state):
    """What decoding sees: each sequence's fields, and its `[Q, layers, 2, L, heads, size]` KV."""
    state, size = jax.device_get(state), core.sizes.tuning.page_size
    sequence, at = np.indices((core.sizes.sequences, core.sizes.max_length - 1)).reshape(2, -1)
    page = np.maximum(state.table[sequence, at // size], 0)
    kv = np.array([jax.jit(core.kernel.read)(layer, page, at % size) for layer in state.pages], np.float32)
    kv = np.where((at < state.computed[sequence])[:, None, None], kv, 0)
    kv = np.moveaxis(kv.reshape(*kv.shape[:2], core.sizes.sequences, -1, *kv.shape[3:]), 2, 0)
    return {name: getattr(state, name) for name in ("computed", "version", "tokens", "serial")} | {"kv": kv}


def sharing(core, state):
    """Which entries in use name the same page, and the shard of each."""
    table, computed = jax.device_get((state.table, state.computed))
    pages = table[np.arange(table.shape[1]) * core.sizes.tuning.page_size < computed[:, None]]
    return pages[:, None] == pages, pages // core.sizes.pages


def saved(folder, core, state):
    checkpoints = Checkpoints(locate(folder / "checkpoints"))
    checkpoints.save(1, kv_items(core, state), {})
    checkpoints.wait()
    return checkpoints.open()


def restored(checkpoint, core, ended=()):
    """The state and the warnings, for a pool whose rollouts all run but those that have `ended`."""
    status = np.where(np.isin(np.arange(12), ended), Status.STOPPED, Status.RUNNING).reshape(4, 3)
    pool = Pool.empty(make_spec(groups=4, size=3)).replace(
        group_status=place(np.full(4, GroupStatus.RUNNING), core.layout.sharding()),
        status=place(status, core.layout.sharding()),
    )
    return restore_kv(checkpoint, jax.jit(core.empty)(), core, pool, None, None)


def main(folder):
    def on(data, fsdp, tensor, rules=(), **options):
        sizes = {"data": data, "fsdp": fsdp, "tensor": tensor}
        layout = make_layout(jax.devices()[: data * fsdp * tensor], MODEL, sizes, dict(rules))
        return tiny_core(layout=layout, **options)

    core = on(2, 1, 2)
    state = paused(core)
    expected, shared, checkpoint = contents(core, state), sharing(core, state), saved(folder, core, state)
    wanted = place(np.zeros(8, np.int32), core.layout.sharding(("slots",), (8,)))
    program = _gather.lower(core.kernel, core.layout, state.pages[0], wanted, wanted).compile().as_text()
    assert not [name for name in ("all-gather", "all-reduce", "all-to-all", "permute") if name in program]
    for found in restored(checkpoint, core)[0], KvCopy(core, state).put_back(paused(core, 1)):
        np.testing.assert_equal((contents(core, found), sharing(core, found)), (expected, shared))

    # The first has too little room on one of its shards, so some sequences must move to the other.
    others = on(2, 1, 1, page_limit=12), on(3, 1, 1, page_size=8), on(2, 2, 1, {"slots": ("fsdp", "data")})
    for index, other in enumerate((*others, tiny_core(), core)):
        found, let_go = restored(checkpoint, other)
        np.testing.assert_equal((contents(other, found), let_go), (expected, []))
        assert len(set(sharing(other, found)[1])) == other.sizes.shards
        checkpoint = saved(folder / str(index), other, found)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
