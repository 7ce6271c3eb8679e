"""The pure decode core: prefill a sequence, insert it into a slot, and extend every slot by a token.

A prefix or slot holds the KV of all its tokens but the last. So `generate` samples every token, the
first included, and one prefill serves a whole group.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

from gfcr_jax.engine import _kv
from gfcr_jax.engine._sampling import Truncation, draw, tempered_logits
from gfcr_jax.engine._stop import StopStrings
from gfcr_jax.models import ONE_DEVICE, Axes, Decoder, DecoderConfig, Layout

_SLOTS_AXES: Axes = (None, "slots", "heads")
_PREFIX_AXES: Axes = (None, None, "heads")


class Request(struct.PyTreeNode):
    """How to go on with a sequence. Fields are scalars in a prefix and `[S]` in the slots."""

    seed: jax.Array  # [..., 2] key data; each token's key is this folded with `generated`
    temperature: jax.Array  # 0 is greedy
    generated: jax.Array  # response tokens so far
    budget: jax.Array  # the sequence ends when `generated` reaches this
    matched: jax.Array | None = None  # [..., N] the state of each stop string; None heeds none of them

    @classmethod
    def zeros(cls, *shape: int) -> "Request":
        return cls(
            seed=jnp.zeros((*shape, 2), jnp.uint32),
            temperature=jnp.zeros(shape, jnp.float32),
            generated=jnp.zeros(shape, jnp.int32),
            budget=jnp.zeros(shape, jnp.int32),
        )


class Prefix(struct.PyTreeNode):
    """One prefilled sequence. Lowering `length` forgets its end."""

    cache: _kv.Cache
    tokens: jax.Array  # [L]
    length: jax.Array  # []
    request: Request


class Slots(struct.PyTreeNode):
    """The S sequences that decode together."""

    cache: _kv.Cache
    last_token: jax.Array  # [S] the next input
    position: jax.Array  # [S] that token's position
    active: jax.Array  # [S]
    stopped: jax.Array  # [S] whether the sequence ended on an EOS id or a stop string
    request: Request


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeCore:
    """The static settings of a sampler, with its pure operations."""

    config: DecoderConfig
    dtype: DTypeLike
    num_slots: int
    max_length: int
    """The longest prompt plus the longest response."""
    block_size: int
    """Positions that attention reads, and prefill computes, at a time."""
    eos_ids: tuple[int, ...]
    truncation: Truncation
    layout: Layout = ONE_DEVICE
    stop: StopStrings | None = None

    @property
    def blocks(self) -> int:
        return -(-self.max_length // self.block_size)

    def empty_prefix(self) -> Prefix:
        prefix = Prefix(
            cache=_kv.Cache.zeros(self.config, 1, self.blocks, self.block_size, self.dtype),
            tokens=jnp.zeros(self.blocks * self.block_size, jnp.int32),
            length=jnp.zeros((), jnp.int32),
            request=Request.zeros(),
        )
        return self.place_prefix(prefix)

    def empty_slots(self) -> Slots:
        slots = Slots(
            cache=_kv.Cache.zeros(self.config, self.num_slots, self.blocks, self.block_size, self.dtype),
            last_token=jnp.zeros(self.num_slots, jnp.int32),
            position=jnp.zeros(self.num_slots, jnp.int32),
            active=jnp.zeros(self.num_slots, bool),
            stopped=jnp.zeros(self.num_slots, bool),
            request=Request.zeros(self.num_slots),
        )
        return self.place_slots(slots)

    def prefill(self, model: Decoder, prefix: Prefix, tokens: jax.Array, count: jax.Array | int) -> Prefix:
        """Appends the first `count` of `tokens`. With a count of 0 the model does not run at all."""
        size = self.block_size
        sequence = prefix.tokens.at[prefix.length + jnp.arange(len(tokens))].set(tokens, mode="drop")
        length = prefix.length + count

        def compute_block(block: jax.Array, cache: _kv.Cache) -> _kv.Cache:
            positions = block * size + jnp.arange(size)
            at = positions[None]
            return self._forward(model, cache, _PREFIX_AXES, sequence[positions], at, _kv.write_block, at)[0]

        first = jnp.maximum(prefix.length - 1, 0) // size
        end = jnp.where(count > 0, -(-(length - 1) // size), first)
        cache = jax.lax.fori_loop(first, end, compute_block, prefix.cache)
        return prefix.replace(cache=cache, tokens=sequence, length=length)

    def insert(self, prefix: Prefix, slots: Slots, slot: jax.Array | int) -> Slots:
        """Starts the prefix's request in `slot`."""
        last = prefix.length - 1

        def copy(cache: _kv.Cache, source: _kv.Cache, slot: jax.Array, length: jax.Array) -> _kv.Cache:
            first_here = self.layout.shard_index("slots") * cache.keys[0].shape[1]
            return cache.copy_from(source, slot - first_here, length)

        copy_in_shards = self.layout.per_shard(copy, (_SLOTS_AXES, _PREFIX_AXES, (), ()), _SLOTS_AXES)
        return Slots(
            cache=copy_in_shards(slots.cache, prefix.cache, jnp.asarray(slot, jnp.int32), last),
            last_token=slots.last_token.at[slot].set(prefix.tokens[last]),
            position=slots.position.at[slot].set(last),
            active=slots.active.at[slot].set(True),
            stopped=slots.stopped.at[slot].set(False),
            request=jax.tree.map(lambda all_, one: all_.at[slot].set(one), slots.request, prefix.request),
        )

    def extract(self, slots: Slots, slot: jax.Array, prefix: Prefix, length: jax.Array) -> Prefix:
        """Copies the KV of the first `length` tokens in `slot` into the prefix. Its other fields stay."""
        axes = dict(self.layout.rules)["slots"] if self.layout.ways("slots") > 1 else ()

        def copy(cache: _kv.Cache, target: _kv.Cache, slot: jax.Array, length: jax.Array) -> _kv.Cache:
            first_here = self.layout.shard_index("slots") * cache.keys[0].shape[1]
            return cache.copy_out(target, slot - first_here, length, lambda piece: jax.lax.psum(piece, axes))

        copy_in_shards = self.layout.per_shard(copy, (_SLOTS_AXES, _PREFIX_AXES, (), ()), _PREFIX_AXES)
        return prefix.replace(
            cache=copy_in_shards(slots.cache, prefix.cache, slot, jnp.maximum(length - 1, 0))
        )

    def generate(self, model: Decoder, slots: Slots) -> tuple[Slots, jax.Array]:
        """Extends every active slot by one token, its new `last_token`. Also returns `[S]` log-probs."""
        slots, _, logprobs = self.extend(model, slots, jnp.zeros((len(slots.active), 0), jnp.int32))
        return slots, logprobs[:, 0]

    def extend(self, model: Decoder, slots: Slots, drafts: jax.Array) -> tuple[Slots, jax.Array, jax.Array]:
        """Extends every active slot by one token, and by one more for each of `drafts[S, K]` that it draws.

        Each position is drawn with its own key, as it would be alone, so drafts never change the sequence.
        Also returns `[S, K + 1]` tokens and log-probs, of which a slot keeps as many as it grew by.
        """
        active, request, end = slots.active, slots.request, self.blocks * self.block_size
        inputs = jnp.concatenate([slots.last_token[:, None], jnp.maximum(drafts, 0)], axis=1)
        ahead = jnp.arange(inputs.shape[1])
        # An idle slot reads at position 0, so that it never lengthens the attention loop. It writes nowhere,
        # since a fork or a later turn may want what it holds.
        written = jnp.where(active[:, None], slots.position[:, None] + ahead, end)
        positions = jnp.where(written < end, written, 0)
        cache, hidden = self._forward(
            model, slots.cache, _SLOTS_AXES, inputs.ravel(), positions, _kv.write_tokens, written
        )
        each = jax.tree.map(lambda field: jnp.repeat(field, len(ahead), axis=0), request)
        logits = tempered_logits(self.layout.constrain(hidden, "slots"), model.head(), each.temperature)
        logits = self.truncation.apply(self.layout.constrain(logits, "slots"))
        index = request.generated[:, None] + ahead
        seeds = jax.random.wrap_key_data(each.seed, impl="threefry2x32")
        drawn = draw(jax.vmap(jax.random.fold_in)(seeds, index.ravel()), logits, each.temperature == 0)
        tokens, logprobs = (column.reshape(inputs.shape) for column in self.layout.constrain(drawn))

        stops = jnp.isin(tokens, jnp.array(self.eos_ids, jnp.int32))
        matched = None
        if self.stop is not None and request.matched is not None:
            matched, completes = self.stop.steps(request.matched, tokens)
            stops |= completes
        goes_on = ~stops & (index + 1 < request.budget[:, None])
        last = jnp.cumprod((tokens[:, :-1] == drafts) & goes_on[:, :-1], axis=1).sum(axis=1)
        final, grown = (jnp.arange(len(active)), last), active * (last + 1)
        slots = Slots(
            cache=cache,
            last_token=jnp.where(active, tokens[final], slots.last_token),
            position=slots.position + grown,
            active=active & goes_on[final],
            stopped=jnp.where(active, stops[final], slots.stopped),
            request=request.replace(
                generated=request.generated + grown, matched=None if matched is None else matched[final]
            ),
        )
        return slots, tokens, logprobs

    def place_prefix(self, prefix: Prefix) -> Prefix:
        """Inside `jax.jit`, puts a prefix where it belongs on the mesh."""
        cache = self.layout.constrain(prefix.cache, *_PREFIX_AXES)
        return self.layout.constrain(prefix.replace(cache=None)).replace(cache=cache)

    def place_slots(self, slots: Slots) -> Slots:
        """Inside `jax.jit`, puts the slots where they belong on the mesh."""
        cache = self.layout.constrain(slots.cache, *_SLOTS_AXES)
        return self.layout.constrain(slots.replace(cache=None)).replace(cache=cache)

    def _forward(
        self,
        model: Decoder,
        cache: _kv.Cache,
        cache_axes: Axes,
        tokens: jax.Array,  # [sequences x Q]
        positions: jax.Array,  # [sequences, Q]
        write: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
        written: jax.Array,  # [sequences, Q] the positions to write at
    ) -> tuple[_kv.Cache, jax.Array]:
        keys, values = list(cache.keys), list(cache.values)
        sequences = cache_axes[1]
        head_axes = sequences, None, "heads"
        write = jax.jit(self.layout.per_shard(write, (cache_axes, (sequences,), head_axes), cache_axes))
        inputs = head_axes, cache_axes, cache_axes, (sequences,)
        readers = {  # jitted, so that each is traced once and not once a layer
            window: jax.jit(
                self.layout.per_shard(functools.partial(_kv.attend, window=window), inputs, head_axes)
            )
            for window in set(self.config.windows)
        }

        def attend(layer: int, *qkv: jax.Array) -> jax.Array:
            q, k, v = (x.reshape(*positions.shape, *x.shape[1:]) for x in qkv)
            keys[layer], values[layer] = write(keys[layer], written, k), write(values[layer], written, v)
            read = readers[self.config.windows[layer]]
            return read(q, keys[layer], values[layer], positions).reshape(qkv[0].shape)

        hidden = model.hidden(self.layout.constrain(tokens, sequences), positions.ravel(), attend)
        return _kv.Cache(tuple(keys), tuple(values)), hidden
