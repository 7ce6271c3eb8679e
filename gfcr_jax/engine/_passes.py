"""The one kind of pass: a flat batch of decode tokens, drafts and chunks of prompts, on each shard.

Nothing here crosses the data axes. Arrays with a row for each seat are cut by shard, and a function named
`_local_...` sees only its own shard's rows.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.attention import FlatBatch, PagedKernel
from gfcr_jax.engine._inputs import Lookups
from gfcr_jax.engine._recurrent import Stretches, advance, state_axes
from gfcr_jax.engine._sampling import SamplingRule, draw, tempered
from gfcr_jax.engine._sizes import Pass, Sizes
from gfcr_jax.engine._state import Requests
from gfcr_jax.engine._stop.automaton import StopStrings
from gfcr_jax.models import (
    Axes,
    Decoder,
    DecoderConfig,
    DeltaInputs,
    Layout,
    PassInputs,
    Spread,
    full_precision,
)

_SEATS: Axes = ("slots",)
_HEADS: Axes = ("slots", "heads")


class Seats(struct.PyTreeNode):
    """The S sequences of a burst, shard after shard, and the tokens that it has drawn for them."""

    sequence: jax.Array  # [S]
    requests: Requests  # [S]
    table: jax.Array  # [S, M] pages, numbered within the shard
    computed: jax.Array  # [S]
    last_token: jax.Array  # [S]
    drawn: jax.Array  # [S] how many
    tokens: jax.Array  # [S, n] then -1
    logprobs: jax.Array  # [S, n]
    holder: jax.Array | None = None  # [S] of its recurrent state, numbered within the shard


class Kv(NamedTuple):
    """The two fields of a `DecodeState` that passes write to."""

    pages: tuple[Any, ...]
    recurrent: tuple[Any, ...]


class Routed(struct.PyTreeNode):
    """The experts that a pass's B tokens used."""

    sequence: jax.Array  # [B] or -1 for padding
    position: jax.Array  # [B]
    experts: jax.Array  # [B, layers x k]


class PassResult(NamedTuple):
    kv: Kv
    seats: Seats
    reads: jax.Array  # [D, 2] positions of KV that were read, and needed
    unread: jax.Array  # [D] tokens of images that the host could not give
    routed: Routed | None


class _Flat(struct.PyTreeNode):
    """A pass's B tokens, seat after seat, and then padding."""

    tokens: jax.Array  # [B]
    positions: jax.Array  # [B]
    seat: jax.Array  # [B]
    sequence: jax.Array  # [B] or -1
    prefills: jax.Array  # [B]
    page: jax.Array  # [B] where its KV goes
    count: jax.Array  # [S] tokens of each seat
    draws: jax.Array  # [S] whether they start with its last known token
    first: jax.Array  # [S] where they start
    work: dict[str, Any]  # what the attention kernel plans, by window
    reads: jax.Array  # [1, 2] positions read and needed, in all layers


@dataclasses.dataclass(frozen=True, kw_only=True)
class PassRunner:
    """Runs passes of one form."""

    form: Pass
    sizes: Sizes
    kernel: PagedKernel
    layout: Layout
    config: DecoderConfig
    eos_ids: tuple[int, ...]
    rule: SamplingRule
    stop: StopStrings | None

    def __call__(
        self,
        model: Decoder,
        kv: Kv,
        seats: Seats,
        known: jax.Array,
        lookups: Lookups,
        drafts: jax.Array | None,
    ) -> PassResult:
        """One pass. `known[Q, L]` has the tokens to prefill, and `drafts[S, width - 1]` guesses or -1."""
        per_shard = self.layout.per_shard
        flat = per_shard(self._local_batch, (_SEATS, (), _SEATS), _SEATS)(seats, known, drafts)
        with full_precision(self.kernel.dtype):
            given = self._inputs(model, flat, lookups)
            kv, hidden, experts = self._forward(model, kv, given, flat, seats)
            logits = model.logits(per_shard(self._local_rows, (_SEATS, _SEATS), _SEATS)(hidden, flat.first))
        vocab = self.layout.dividing("vocab", model.config.vocab_size)
        logits = self.layout.constrain(logits, "slots", vocab)
        extend = functools.partial(self._local_extend, self.layout.cut_over(vocab))
        inputs = _SEATS, ("slots", vocab), _SEATS, _SEATS, _SEATS, ()
        seats = per_shard(extend, inputs, _SEATS)(seats, logits, flat.count, flat.draws, drafts, known)
        unread = jnp.zeros_like(flat.tokens) if given.features is None else jnp.isnan(given.features[:, 0])
        routed = None
        if experts is not None:
            routed = Routed(flat.sequence, flat.positions, experts.reshape(len(experts), -1))
        return PassResult(kv, seats, flat.reads, unread.reshape(self.sizes.shards, -1).sum(axis=1), routed)

    @property
    def windows(self) -> list[int | None]:
        """Of the layers that have attention."""
        return [self.config.windows[layer] for layer in self.config.attention_layers]

    def _local_batch(self, seats: Seats, known: jax.Array, drafts: jax.Array | None) -> _Flat:
        drafts = _or_no_drafts(drafts, seats)
        shape, requests, page_size = self.form.shape, seats.requests, self.sizes.tuning.page_size
        guesses = jnp.cumprod(drafts >= 0, axis=1).sum(axis=1, dtype=jnp.int32)
        count = requests.running * jnp.minimum(1 + guesses, requests.end - requests.length)
        behind = requests.running * (requests.length - 1 - seats.computed)
        if shape.chunks and self.config.delta:  # a group can share the state only at its prompt's very end
            in_prompt = requests.prompt_length - 1 - seats.computed
            behind = jnp.where(in_prompt > 0, jnp.minimum(behind, in_prompt), behind)
        if shape.chunks:
            # Prefill stops short of the last token, so that a group's members all draw their first together.
            # It goes ahead of decoding, or a long prompt would get only the places that others leave.
            behind_here = jnp.where(jnp.cumsum(behind > 1) <= shape.chunks, behind, jnp.minimum(behind, 1))
            wanted = jnp.concatenate([behind_here, count * (behind == 0)])
            count = (
                jnp.clip(shape.tokens - (jnp.cumsum(wanted) - wanted), 0, wanted).reshape(2, -1).sum(axis=0)
            )
        ends, places = jnp.cumsum(count), jnp.arange(shape.tokens)
        seat = jnp.minimum((places[:, None] >= ends).sum(axis=1), len(count) - 1)
        offset, used = places - (ends - count)[seat], places < ends[-1]
        positions = used * (seats.computed[seat] + offset)

        inputs = jnp.concatenate([seats.last_token[:, None], jnp.maximum(drafts, 0)], axis=1)
        tokens = inputs.at[seat, offset].get(mode="clip")
        if shape.chunks:
            tokens = jnp.where(behind[seat] > 0, known[seats.sequence[seat], positions], tokens)
        batch = FlatBatch(table=seats.table, start=seats.computed, count=count)
        work = {str(window): self.kernel.plan(batch, shape, window) for window in set(self.windows)}
        reads = jnp.zeros(2, jnp.float32)
        for window in set(self.windows):
            visible = jnp.minimum(seats.computed + 1, window or self.sizes.max_length) + count - 1
            needed = jnp.where((count > 0) & (count <= shape.width), visible, 0).sum()
            read = self.kernel.reads(work[str(window)], shape)
            reads += self.windows.count(window) * jnp.array([read, needed], jnp.float32)
        return _Flat(
            tokens=tokens * used,
            positions=positions,
            seat=seat,
            sequence=jnp.where(used, seats.sequence[seat], -1),
            prefills=used & (behind[seat] > 0),
            page=jnp.where(used, seats.table[seat, positions // page_size], self.sizes.pages),
            count=count,
            draws=(count > 0) & (behind == 0),
            first=ends - count,
            work=work,
            reads=reads[None],
        )

    def _inputs(self, model: Decoder, flat: _Flat, lookups: Lookups) -> PassInputs:
        if not self.form.shape.chunks:  # only a prefill meets images, or tokens that were routed before
            lookups = Lookups(rope_offsets=lookups.rope_offsets)
        row, member = jnp.divmod(jnp.maximum(flat.sequence, 0), self.sizes.members)
        spread = Spread(self.layout, "slots")
        inputs = lookups.inputs(self.config, model.tower, flat.tokens, (row, member, flat.positions), spread)
        if inputs.experts is None:
            return inputs
        return inputs.replace(experts=jnp.where(flat.prefills[:, None, None], inputs.experts, -1))

    def _forward(
        self, model: Decoder, kv: Kv, inputs: PassInputs, flat: _Flat, seats: Seats
    ) -> tuple[Kv, jax.Array, jax.Array | None]:
        config, paged, per_shard = self.config, page_axes(self.kernel), self.layout.per_shard
        layers = dict(zip(config.attention_layers, kv.pages, strict=True))
        states = dict(zip(config.delta.layers if config.delta else (), kv.recurrent, strict=True))
        # Jitted, so that each is traced once and not once a layer.
        write = jax.jit(per_shard(self.kernel.write, (paged, _SEATS, _SEATS, _HEADS, _HEADS), paged))
        readers = {
            window: jax.jit(
                per_shard(functools.partial(self._local_attend, window), (_HEADS, paged, _SEATS), _HEADS)
            )
            for window in set(self.windows)
        }
        offsets = flat.positions % self.sizes.tuning.page_size

        def attend(layer: int, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            layers[layer], window = write(layers[layer], flat.page, offsets, k, v), config.windows[layer]
            return readers[window](q, layers[layer], flat.work[str(window)])

        @jax.jit
        def advanced(inputs: DeltaInputs, state: Any, stretches: Stretches) -> tuple[jax.Array, Any]:
            assert config.delta is not None
            local = functools.partial(advance, self.form.shape.chunks > 0)
            others = (state, state_axes(self.layout, config.delta)), (stretches, _SEATS)
            return inputs.on_shards(self.layout, "slots", local, *others)

        def recur(layer: int, inputs: DeltaInputs) -> jax.Array:
            assert seats.holder is not None
            stretches = Stretches(seats.holder, seats.computed == 0, flat.first, flat.count, flat.seat)
            outputs, states[layer] = advanced(inputs, states[layer], stretches)
            return outputs

        hidden, experts = model.run(inputs, attend, recur, spread=Spread(self.layout, "slots"))
        return Kv(tuple(layers.values()), tuple(states.values())), hidden, experts

    def _local_attend(self, window: int | None, q: jax.Array, pages: Any, work: Any) -> jax.Array:
        return self.kernel.attend(q, pages, work, self.form.shape, window)

    def _local_rows(self, hidden: jax.Array, first: jax.Array) -> jax.Array:
        """[S x width, hidden] The states that tokens may be drawn from."""
        return hidden.at[(first[:, None] + jnp.arange(self.form.shape.width)).ravel()].get(mode="clip")

    def _local_extend(
        self,
        vocab_axes: tuple[str, ...],
        seats: Seats,
        logits: jax.Array,
        count: jax.Array,
        draws: jax.Array,
        drafts: jax.Array | None,
        known: jax.Array,
    ) -> Seats:
        """Adds a token to each seat that `draws`, and one more for each of its drafts that it draws anyway.

        Each position is drawn with its own key, as it would be alone, so drafts never change the sequence.
        """
        drafts = _or_no_drafts(drafts, seats)
        requests, ahead = seats.requests, jnp.arange(self.form.shape.width)
        seeds, temperature = (
            jnp.repeat(x, len(ahead), axis=0) for x in (requests.seed, requests.temperature)
        )
        index = (requests.length - requests.prompt_length)[:, None] + ahead
        keys = jax.vmap(jax.random.fold_in)(
            jax.random.wrap_key_data(seeds, impl="threefry2x32"), index.ravel()
        )
        logits = tempered(logits, temperature)
        if self.rule.penalises:
            logits *= self.rule.penalty(logits, _earlier_tokens(seats, known, drafts), vocab_axes)
        logits = self.rule.truncate(logits, axes=vocab_axes)
        tokens, logprobs = (x.reshape(index.shape) for x in draw(keys, logits, temperature == 0, vocab_axes))

        stops, matched = jnp.isin(tokens, jnp.array(self.eos_ids, jnp.int32)), requests.matched
        if self.stop is not None and matched is not None:
            matched, completes = self.stop.steps(matched, tokens)
            stops |= completes
        goes_on = ~stops & (requests.length[:, None] + ahead + 1 < requests.end[:, None])
        accepted = jnp.cumprod((tokens[:, :-1] == drafts) & goes_on[:, :-1], axis=1).sum(
            axis=1, dtype=jnp.int32
        )
        grown = draws * (accepted + 1)

        def final(values: jax.Array, otherwise: Any) -> jax.Array:
            chosen = values[jnp.arange(len(values)), accepted] if len(ahead) > 1 else values[:, 0]
            return jnp.where(draws.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, otherwise)

        which = jnp.arange(seats.tokens.shape[1]) - seats.drawn[:, None]
        is_new = (which >= 0) & (which < grown[:, None])

        def appended(old: jax.Array, new: jax.Array) -> jax.Array:
            new = jnp.take_along_axis(new, which, axis=1, mode="clip") if len(ahead) > 1 else new
            return jnp.where(is_new, new, old)

        return seats.replace(
            requests=requests.replace(
                length=requests.length + grown,
                running=final(goes_on, requests.running),
                stopped=final(stops, requests.stopped),
                matched=None if matched is None else final(matched, requests.matched),
            ),
            computed=seats.computed + jnp.where(draws, grown, count),
            last_token=final(tokens, seats.last_token),
            drawn=seats.drawn + grown,
            tokens=appended(seats.tokens, tokens),
            logprobs=appended(seats.logprobs, logprobs),
        )


def _earlier_tokens(seats: Seats, known: jax.Array, drafts: jax.Array) -> jax.Array:
    """[S x width, n] All that precedes each token that may be drawn, in any order, and -1 in between."""
    before_burst = jnp.arange(known.shape[1]) < (seats.requests.length - seats.drawn)[:, None]
    tokens = jnp.concatenate([jnp.where(before_burst, known[seats.sequence], -1), seats.tokens], axis=1)
    width = drafts.shape[1] + 1
    accepted = jnp.where(jnp.tri(width, width - 1, -1, bool), drafts[:, None], -1)
    by_place = jnp.concatenate([jnp.repeat(tokens[:, None], width, axis=1), accepted], axis=-1)
    return by_place.reshape(-1, by_place.shape[-1])


def _or_no_drafts(drafts: jax.Array | None, seats: Seats) -> jax.Array:
    """Each shard makes the empty array itself. JAX 0.11.2 crashes if it is handed one."""
    return jnp.zeros((len(seats.sequence), 0), jnp.int32) if drafts is None else drafts


def page_axes(kernel: PagedKernel) -> Axes:
    """The logical axes of a layer's pages."""
    return ("slots", *[None] * (kernel.heads_axis - 1), "heads")
