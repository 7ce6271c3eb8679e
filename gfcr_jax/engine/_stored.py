"""A `DecodeState` in the form that is stored, and back. It holds live tokens only, in no kernel's layout.

Each layer's keys and values are plain blocks of tokens, `[blocks, block size, KV heads, head size]`. A table
names the blocks of each sequence. Any block size can be put back into pages of any size, on any mesh.
Any recurrent layers follow the others, each with the arrays of its `DeltaState`.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from gfcr_jax.attention import PagedKernel
from gfcr_jax.engine._core import DecodeCore
from gfcr_jax.engine._passes import page_axes
from gfcr_jax.engine._recurrent import DeltaState, state_axes
from gfcr_jax.engine._sizes import Sizes
from gfcr_jax.engine._state import NO_PAGE, DecodeState
from gfcr_jax.models import Axes, Layout, place

BLOCK_AXES: Axes = ("slots", None, "heads")
_SHARDS: Axes = ("slots",)
_PAGES_AT_ONCE = 64

Blocks = dict[str, jax.Array]
"""One layer's "keys" and "values", sharded by `BLOCK_AXES`. Positions that hold no token are 0."""


class StoredSequences(struct.PyTreeNode):
    """What the blocks hold, in NumPy arrays. Sequences that name one block share it."""

    table: Any  # [Q, M] the block of each stretch of a sequence, as far as `computed` reaches; then NO_PAGE
    computed: Any  # [Q] this and the next three are those of `DecodeState`
    version: Any  # [Q]
    tokens: Any  # [Q, L]
    serial: Any  # [Q]
    shard: Any  # [Q] the one that had its pages
    shards: Any  # [] how many there were
    block_size: Any  # []
    holder: Any = None  # [Q] of its recurrent state, or NO_PAGE


def to_blocks(core: DecodeCore, state: DecodeState) -> tuple[StoredSequences, list[Callable[[], Blocks]]]:
    """The sequences, and for each layer a function that gathers its blocks, so that one is held at a time.

    Nothing in the result depends on which pages the sequences happened to get, or on what those held before.
    """
    sizes, known = core.sizes, jax.tree.map(np.array, state.replace(pages=None, recurrent=(), usage=None))
    filled = _filled(known.computed, sizes)
    used = filled > 0
    pages, first_use, which = np.unique(known.table[used], return_index=True, return_inverse=True)
    # Each shard has a run of `room` blocks, in the order that the table first names them.
    order, home = np.lexsort((first_use, pages // sizes.pages)), pages // sizes.pages
    counts = np.bincount(home, minlength=sizes.shards)
    room = max(int(counts.max()), 1)
    block = home * room + order.argsort() - (np.cumsum(counts) - counts)[home]

    table = np.full_like(known.table, NO_PAGE)
    table[used] = block[which]
    source, length = np.zeros((2, sizes.shards * room), np.int32)
    source[block] = pages % sizes.pages
    np.maximum.at(length, table[used], filled[used])
    sequences = StoredSequences(
        table=table,
        computed=known.computed,
        version=known.version,
        tokens=known.tokens,
        serial=known.serial,
        shard=np.maximum(table[:, 0], 0) // room,
        shards=np.array(sizes.shards, np.int32),
        block_size=np.array(sizes.tuning.page_size, np.int32),
    )
    layers = [functools.partial(_live_blocks, core, layer, source, length) for layer in state.pages]
    if known.holder is None:
        return sequences, list(layers)
    held = np.where(known.computed > 0, known.holder, NO_PAGE)
    holder, sources = _holders(held, held // sizes.holders, np.arange(len(held)), sizes)
    states = [functools.partial(_taken, core, vars(layer), sources) for layer in state.recurrent]
    return sequences.replace(holder=holder), [*layers, *states]


def from_blocks(
    core: DecodeCore,
    state: DecodeState,
    sequences: StoredSequences,
    layers: Iterable[Blocks],
    running: np.ndarray,
) -> DecodeState:
    """A state with these sequences, in the memory of `state`. Those that find no room have nothing computed.

    With the sizes that they were stored from, all keep their shards and share what they shared. Otherwise
    those that `running[Q]` marks come first, oldest first.
    """
    sizes, layout = core.sizes, core.layout
    filled = _filled(sequences.computed, sizes)
    contents, kind = _distinct_pages(sequences, filled > 0, sizes)
    order, layers = np.lexsort((sequences.serial, ~running)), iter(layers)
    table, holders = _placed(kind, _homes(sequences, running, sizes), order, sizes), {}
    if sequences.holder is not None:
        is_whole = (table[:, 0] != NO_PAGE) & (filled.sum(axis=1) == sequences.computed)
        held = np.where(is_whole, sequences.holder, NO_PAGE)
        holders["holder"], sources = _holders(held, table[:, 0] // sizes.pages, order, sizes)
        table[holders["holder"] == NO_PAGE] = NO_PAGE

    kept = table != NO_PAGE
    home, page = np.divmod(table[kept], sizes.pages)
    room = int(page.max(initial=0)) + 1
    held, length = np.zeros((2, sizes.shards * room), np.int32)
    held[home * room + page] = kind[kept]
    np.maximum.at(length, home * room + page, filled[kept])
    pages, recurrent = state.pages, state.recurrent
    if kept.any():
        source = np.where(np.arange(sizes.tuning.page_size) < length[:, None], contents[held], -1)
        wanted = _by_shard(layout, source.astype(np.int32))
        pages = tuple(
            # Waiting keeps the next layer's blocks off the devices until these have gone.
            jax.block_until_ready(_scatter(core.kernel, layout, layer, blocks, wanted))
            for layer, blocks in zip(state.pages, itertools.islice(layers, len(pages)), strict=True)
        )
        for leaf in jax.tree.leaves(recurrent):
            leaf.delete()  # or the devices would hold them twice
        recurrent = tuple(
            DeltaState(**_taken(core, each, sources)) for _, each in zip(recurrent, layers, strict=True)
        )

    tokens = sequences.tokens[:, : sizes.max_length]
    fields = holders | {
        "table": table,
        "computed": (filled * kept).sum(axis=1),
        "version": sequences.version,
        "tokens": np.pad(tokens, ((0, 0), (0, sizes.max_length - tokens.shape[1]))),
        "serial": sequences.serial,
    }
    return state.replace(
        pages=pages,
        recurrent=recurrent,
        **{name: place(x.astype(np.int32), layout.sharding()) for name, x in fields.items()},
    )


def _filled(computed: np.ndarray, sizes: Sizes) -> np.ndarray:
    """[Q, M] The tokens that a sequence has in each of its pages."""
    size = sizes.tuning.page_size
    return np.clip(computed[:, None] - np.arange(sizes.table_width) * size, 0, size)


def _live_blocks(core: DecodeCore, pages: Any, source: np.ndarray, length: np.ndarray) -> Blocks:
    """`_gather` in pieces of one size, joined on the host, so that no number of pages needs a compilation."""
    layout, room = core.layout, len(source) // core.sizes.shards
    padded = (np.pad(x.reshape(-1, room), ((0, 0), (0, -room % _PAGES_AT_ONCE))) for x in (source, length))
    pieces: dict[str, dict[Any, list[np.ndarray]]] = {"keys": {}, "values": {}}
    for piece in zip(*(np.split(x, x.shape[1] // _PAGES_AT_ONCE, axis=1) for x in padded), strict=True):
        gathered = _gather(core.kernel, layout, pages, *(_by_shard(layout, x.ravel()) for x in piece))
        for name, blocks in gathered.items():
            for shard in blocks.addressable_shards:
                pieces[name].setdefault(shard.device, []).append(np.asarray(shard.data))

    def joined(name: str) -> jax.Array:
        shards = [jax.device_put(np.concatenate(own)[:room], device) for device, own in pieces[name].items()]
        like = gathered[name]
        return jax.make_array_from_single_device_arrays((len(source), *like.shape[1:]), like.sharding, shards)

    return {name: joined(name) for name in pieces}


def _distinct_pages(
    sequences: StoredSequences, used: np.ndarray, sizes: Sizes
) -> tuple[np.ndarray, np.ndarray]:
    """The K different pages that the `used[Q, M]` entries need. Those made of the same blocks are one.

    Returns:
        The `[K, page size]` place of each position among the blocks' tokens, and each entry's `[Q, M]` index
        into K, or -1.
    """
    size, block_size = sizes.tuning.page_size, int(sequences.block_size)
    stretch, offset = np.divmod(np.arange(sizes.table_width * size).reshape(-1, size), block_size)
    nth = stretch - stretch[:, :1]  # [M, page size] which of its page's blocks has each position
    spanned = np.minimum(stretch[:, :1] + np.arange(nth.max() + 1), stretch[:, -1:])
    sequence, entry = np.nonzero(used)
    table = np.pad(sequences.table, ((0, 0), (0, spanned.max() + 1)), constant_values=NO_PAGE)
    made_of = np.column_stack([entry, table[sequence[:, None], spanned[entry]]])
    distinct, which = np.unique(made_of, axis=0, return_inverse=True)
    kind = np.full(used.shape, -1)
    kind[used] = which.ravel()
    entry, blocks = distinct[:, 0], distinct[:, 1:]
    return np.take_along_axis(blocks, nth[entry], axis=1) * block_size + offset[entry], kind


def _homes(sequences: StoredSequences, running: np.ndarray, sizes: Sizes) -> np.ndarray:
    """[Q] The shard to try first. On another mesh they are dealt in runs, which keeps siblings together."""
    if sequences.shards == sizes.shards:
        return sequences.shard
    counted = running & (sequences.computed > 0)
    return np.maximum(np.cumsum(counted) - 1, 0) * sizes.shards // max(counted.sum(), 1)


def _placed(kind: np.ndarray, homes: np.ndarray, order: np.ndarray, sizes: Sizes) -> np.ndarray:
    """[Q, M] Pages for the sequences, in `order`: at home, or else on the emptiest shard, or else none."""
    table = np.full(kind.shape, NO_PAGE)
    page_of: list[dict[int, int]] = [{} for _ in range(sizes.shards)]
    for sequence in order[kind[order, 0] >= 0]:
        wanted = kind[sequence][kind[sequence] >= 0].tolist()
        for shard in homes[sequence], np.argmin([len(pages) for pages in page_of]):
            pages = page_of[shard]
            if len(pages) + sum(each not in pages for each in wanted) <= sizes.pages:
                numbers = [pages.setdefault(each, len(pages)) for each in wanted]
                table[sequence, : len(wanted)] = shard * sizes.pages + np.array(numbers)
                break
    return table


def _holders(held: np.ndarray, shard: np.ndarray, order: np.ndarray, sizes: Sizes) -> tuple[np.ndarray, ...]:
    """New holders on `shard[Q]` for the states `held[Q]`, in `order` while there is room. Sharing is kept.

    Returns:
        Each sequence's holder, and the state that goes in each holder. Both have NO_PAGE for none.
    """
    holder, sources = np.full(len(held), NO_PAGE, np.int32), np.full((sizes.shards, sizes.holders), NO_PAGE)
    numbers: list[dict[int, int]] = [{} for _ in sources]
    for sequence in order[held[order] != NO_PAGE]:
        here = numbers[shard[sequence]]
        if held[sequence] in here or len(here) < sizes.holders:
            number = here.setdefault(held[sequence], len(here))
            holder[sequence] = shard[sequence] * sizes.holders + number
            sources[shard[sequence], number] = held[sequence]
    return holder, sources.ravel()


def _taken(core: DecodeCore, states: Blocks, sources: np.ndarray) -> Blocks:
    assert core.config.delta is not None
    axes = state_axes(core.layout, core.config.delta)
    return _take(core.layout, axes, states, _by_shard(core.layout, sources.astype(np.int32)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _take(layout: Layout, axes: Axes, states: Blocks, sources: jax.Array) -> Blocks:
    options: dict[str, Any] = {"mode": "fill", "fill_value": 0, "wrap_negative_indices": False}
    return layout.constrain({name: x.at[sources].get(**options) for name, x in states.items()}, *axes)


def _by_shard(layout: Layout, array: np.ndarray) -> jax.Array:
    return place(array, layout.sharding(_SHARDS, array.shape))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gather(kernel: PagedKernel, layout: Layout, pages: Any, source: jax.Array, length: jax.Array) -> Blocks:
    """The first `length[blocks]` tokens of the pages `source[blocks]`, which are numbered within a shard."""

    def local(pages: Any, source: jax.Array, length: jax.Array) -> Blocks:
        block, offset = jnp.indices((len(source), kernel.page_size))
        is_token = (offset < length[:, None])[..., None, None]
        read = kernel.read(pages, source[block].ravel(), offset.ravel())
        keys, values = (jnp.where(is_token, x.reshape(*offset.shape, *x.shape[1:]), 0) for x in read)
        return {"keys": keys, "values": values}

    return layout.per_shard(local, (page_axes(kernel), _SHARDS, _SHARDS), BLOCK_AXES)(pages, source, length)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _scatter(kernel: PagedKernel, layout: Layout, pages: Any, blocks: Blocks, source: jax.Array) -> Any:
    """Fills each shard's first pages with the blocks' tokens at `source[pages, page size]`, or 0 for -1."""
    shards, axes = layout.ways("slots"), layout.cut_over("slots")

    def local(pages: Any, blocks: Blocks, source: jax.Array) -> Any:
        count, block_size = blocks["keys"].shape[:2]
        block, offset = jnp.divmod(source.ravel(), block_size)
        owner = block // count

        def taken(blocks: Blocks, origin: Any, found: Blocks) -> Blocks:
            is_here = (owner == origin)[:, None, None]
            return {
                name: jnp.where(is_here, blocks[name][block % count, offset], found[name]) for name in found
            }

        def pass_on(_: jax.Array, carry: tuple[Any, Blocks]) -> tuple[Any, Blocks]:
            piece = jax.lax.ppermute(carry[0], axes, [(each, (each + 1) % shards) for each in range(shards)])
            return piece, taken(piece[0], piece[1], carry[1])

        here = layout.shard_index("slots")
        found = taken(blocks, here, {name: jnp.zeros((), x.dtype) for name, x in blocks.items()})
        if axes:  # blocks that changed shards go round a ring, so that no device holds a whole layer
            has_moved = jax.lax.psum(((owner >= 0) & (owner != here)).sum(), axes) > 0
            _, found = jax.lax.fori_loop(0, has_moved * (shards - 1), pass_on, ((blocks, here), found))
        page, position = (index.ravel() for index in jnp.indices(source.shape))
        return kernel.write(pages, page, position, found["keys"], found["values"])

    paged = page_axes(kernel)
    return layout.per_shard(local, (paged, BLOCK_AXES, _SHARDS), paged)(pages, blocks, source)
