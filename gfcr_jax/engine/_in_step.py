"""The scheduler that runs inside the jitted step: it keeps the engine's slots filled from the pool."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.core import Origin, Pool, PromptTable, Status
from gfcr_jax.engine._core import Prefix, Request, Slots
from gfcr_jax.engine._jetstream import Engine, unpack
from gfcr_jax.engine._turns import end_at_stop_strings, matched_so_far
from gfcr_jax.errors import describe, require
from gfcr_jax.models import Decoder


class Usage(struct.PyTreeNode):
    """The work done since the counters were last reset."""

    steps: jax.Array  # [] forward passes over all slots
    prefills: jax.Array  # [] sequences that had to be prefilled
    copied_tokens: jax.Array  # [] response tokens that a rollout started with, and whose KV it was given
    prefilled_tokens: jax.Array  # [] those whose KV was computed for it
    drafts: jax.Array | None = None  # [2] tokens drafted and accepted, when the engine speculates

    @classmethod
    def zeros(cls, *, drafts: bool = False) -> "Usage":
        usage = cls(*(jnp.zeros((), jnp.int32) for _ in range(4)))
        return usage.replace(drafts=jnp.zeros(2, jnp.int32) if drafts else None)


class Held(struct.PyTreeNode):
    """The sequence whose KV each slot holds, idle ones too. It runs up to the slot's position."""

    tokens: jax.Array  # [S, L] prompt and response
    serial: jax.Array  # [S] of its group, or -1
    version: jax.Array  # [S] of the policy that computed its oldest KV


class DecodeState(struct.PyTreeNode):
    """The engine's slots, and which rollout each belongs to."""

    slots: Slots
    row: jax.Array  # [S]
    member: jax.Array  # [S]
    signature: jax.Array  # [S] of the rollout as the slot left it, to notice a replacement or an edit
    # Members start in order, so holding the latest prompt is enough for one prefill a group.
    prefix: Prefix
    prefix_serial: jax.Array  # [] that prompt's group, or -1
    prefix_version: jax.Array  # [] the policy version that prefilled it
    usage: Usage
    held: Held | None  # when the engine reuses KV


def initial_state(engine: Engine) -> DecodeState:
    """Idle slots and an empty cache."""
    count, prefix = engine.max_concurrent_decodes, engine.core.empty_prefix()
    zeros = jnp.zeros(count, jnp.int32)
    return DecodeState(
        slots=engine.init_decode_state(),
        row=jnp.zeros(count, jnp.int32),
        member=jnp.zeros(count, jnp.int32),
        signature=jnp.zeros(count, jnp.uint32),
        prefix=prefix,
        prefix_serial=jnp.full((), -1, jnp.int32),
        prefix_version=jnp.zeros((), jnp.int32),
        usage=Usage.zeros(drafts=engine.draft is not None),
        held=Held(jnp.tile(prefix.tokens, (count, 1)), zeros - 1, zeros) if engine.reuse_kv else None,
    )


def place_state(engine: Engine, state: DecodeState) -> DecodeState:
    """Inside `jax.jit`, puts the state where it belongs on the mesh."""
    core = engine.core
    rest = core.layout.constrain(state.replace(slots=None, prefix=None))
    return rest.replace(slots=core.place_slots(state.slots), prefix=core.place_prefix(state.prefix))


@dataclasses.dataclass(frozen=True, kw_only=True)
class InStepScheduler:
    """`Context.decode` for one set of weights."""

    engine: Engine
    model: Decoder
    prompts: PromptTable
    key: jax.Array
    """The run's sampling key. A token depends on it, the rollout's id and the position, never on the slot."""
    version: jax.Array
    pause_every: int = 0
    poll: Callable[[], jax.Array] | None = None
    """Asked every `poll_every` forward passes whether to give up, which sets `Pool.failed`."""
    poll_every: int = 0
    after_burst: Callable[[Pool], Pool] | None = None
    """Runs after a burst in which some group's last running rollout ended, if decoding goes on."""

    def __call__(self, pool: Pool, *, until_groups: jax.Array | int | None = None) -> Pool:
        pause_at, stop = pool.decode_state.usage.steps + self.pause_every, self.engine.core.stop

        def has_time(pool: Pool) -> jax.Array | bool:
            return not self.pause_every or pool.decode_state.usage.steps < pause_at

        def more_to_do(pool: Pool) -> jax.Array:
            unfinished = _decodable(pool).any(axis=1)
            short = until_groups is None or (pool.running & ~unfinished).sum() < until_groups
            return unfinished.any() & short & has_time(pool) & ~pool.failed

        def fill_and_generate(pool: Pool) -> Pool:
            pool = jax.lax.while_loop(_can_start_one, self._start_oldest, pool)
            if stop is not None:
                rollouts = pool.decode_state.row, pool.decode_state.member
                pool = _with_matched(pool, matched_so_far(stop, pool, rollouts))
            # Nothing can change for the scheduler until some rollout ends.
            active, every = pool.decode_state.slots.active, self.poll_every or 2**30
            poll_at = (pool.decode_state.usage.steps // every + 1) * every

            def undisturbed(pool: Pool) -> jax.Array:
                state = pool.decode_state
                return (state.slots.active == active).all() & has_time(pool) & (state.usage.steps < poll_at)

            # The pool's tokens say what has been matched, so no checkpoint depends on the stop strings.
            pool = _with_matched(jax.lax.while_loop(undisturbed, self._generate, pool), None)
            if self.poll is None or not self.poll_every:
                return pool
            due = pool.decode_state.usage.steps == poll_at
            return pool.replace(failed=jax.lax.cond(due, self.poll, lambda: jnp.array(False)))

        def burst(before: Pool) -> Pool:
            pool = fill_and_generate(before)
            if self.after_burst is None:
                return pool
            ended = _decodable(before).any(axis=1) & ~_decodable(pool).any(axis=1)
            is_due, table = ended.any() & more_to_do(pool), pool.replace(decode_state=None)
            table = jax.lax.cond(is_due, self.after_burst, lambda table: table, table)
            return table.replace(decode_state=pool.decode_state)

        given = pool if stop is None else end_at_stop_strings(stop, pool)
        decoded = jax.lax.while_loop(more_to_do, burst, _reconcile(given))
        state = decoded.decode_state.replace(signature=_signature(decoded))
        # Decoding drops no group. Returning the same array tells `chain` not to report a count of drops.
        return decoded.replace(decode_state=state, group_status=pool.group_status)

    def _start_oldest(self, pool: Pool) -> Pool:
        state: DecodeState = pool.decode_state
        waiting = _waiting(pool)
        row = jnp.where(waiting.any(axis=1), pool.serial, jnp.iinfo(jnp.int32).max).argmin()
        member = waiting[row].argmax()

        prompts, serial, length = pool.prompts(self.prompts), pool.serial[row], pool.length[row, member]
        positions, prompt_length = jnp.arange(len(state.prefix.tokens)), prompts.lengths(row)
        sequence, total = (
            jnp.where(
                positions < prompt_length,
                prompts.token_at(row, positions),
                pool.tokens[row, member].at[positions - prompt_length].get(mode="clip"),
            ),
            prompt_length + length,
        )

        def in_common(tokens: jax.Array, count: jax.Array, owner: jax.Array) -> jax.Array:
            differs = (tokens != sequence) | (positions >= jnp.minimum(count, total)[..., None])
            return jnp.where(differs, positions, len(positions)).min(axis=-1) * (owner == serial)

        prefix, slot = state.prefix, state.slots.active.argmin()
        known = in_common(prefix.tokens, prefix.length, state.prefix_serial)
        version = jnp.where(known > 0, state.prefix_version, self.version)
        if state.held is None:
            known = jnp.minimum(known, prompt_length)
        else:
            in_slots = in_common(state.held.tokens, state.slots.position + 1, state.held.serial)
            source, better = in_slots.argmax(), in_slots.max() > known
            prefix = self.engine.core.extract(state.slots, source, prefix, in_slots[source] * better)
            known, version = (
                jnp.maximum(known, in_slots[source]),
                jnp.where(better, state.held.version[source], version),
            )
            slot = _least_useful_slot(pool, waiting, superseded=in_slots > state.slots.position)
            held = jax.tree.map(
                lambda all_, one: all_.at[slot].set(one), state.held, Held(sequence, serial, version)
            )
            state = state.replace(held=held)
        prefix = self.engine.prefill(
            params=self.model,
            existing_prefix=prefix.replace(tokens=sequence, length=known),
            padded_tokens=sequence.at[known + positions].get(mode="clip"),
            true_length=total - known,
        )
        request = Request(
            seed=jax.random.key_data(jax.random.fold_in(self.key, pool.id[row, member])),
            temperature=pool.temperature[row],
            generated=length,
            budget=pool.budget[row, member],
        )
        copied = jnp.maximum(known - prompt_length, 0)
        usage = state.usage.replace(
            prefills=state.usage.prefills + (known < total),
            copied_tokens=state.usage.copied_tokens + copied,
            prefilled_tokens=state.usage.prefilled_tokens + length - copied,
        )
        state = state.replace(
            slots=self.engine.insert(prefix.replace(request=request), state.slots, slot),
            row=state.row.at[slot].set(row),
            member=state.member.at[slot].set(member),
            prefix=prefix,
            prefix_serial=serial,
            prefix_version=version,
            usage=usage,
        )
        # A rollout that starts again may already have tokens of these weights, sampled over older KV.
        sampled = pool.token_mask[row, member] & (pool.origin[row, member] == Origin.SAMPLED)
        restarts = (sampled & (pool.version[row, member] == self.version)).any()
        version = jnp.where(restarts, jnp.minimum(version, pool.kv_version[row, member]), version)
        return pool.replace(decode_state=state, kv_version=pool.kv_version.at[row, member].set(version))

    def _generate(self, pool: Pool) -> Pool:
        state: DecodeState = pool.decode_state
        before, usage = state.slots, state.usage.replace(steps=state.usage.steps + 1)
        if usage.drafts is not None:
            drafts = _drafts(self.engine, pool)
            slots, tokens, logprobs = self.engine.core.extend(self.model, before, drafts)
            counts = (drafts >= 0).sum(axis=1), slots.position - before.position - 1
            usage = usage.replace(drafts=usage.drafts + (jnp.stack(counts) * before.active).sum(axis=1))
        else:
            slots, result = self.engine.generate(self.model, before)
            tokens, logprobs = (column[:, None] for column in unpack(result))
        ahead = jnp.arange(tokens.shape[1])
        kept = ahead < (slots.position - before.position)[:, None]
        nowhere = len(pool.serial)  # where idle slots and rejected drafts write
        rollout = jnp.where(before.active, state.row, nowhere), state.member
        index = before.request.generated[:, None] + ahead
        token = jnp.where(kept, state.row[:, None], nowhere), state.member[:, None], index
        status = jnp.select([slots.active, slots.stopped], [Status.RUNNING, Status.STOPPED], Status.TRUNCATED)
        if state.held is not None:
            slot = jnp.where(kept, jnp.arange(len(kept))[:, None], len(kept))
            held = state.held.tokens.at[slot, before.position[:, None] + 1 + ahead].set(tokens, mode="drop")
            state = state.replace(held=state.held.replace(tokens=held))
        return pool.replace(
            tokens=pool.tokens.at[token].set(tokens, mode="drop"),
            behaviour_logprobs=pool.behaviour_logprobs.at[token].set(logprobs, mode="drop"),
            version=pool.version.at[token].set(self.version, mode="drop"),
            origin=pool.origin.at[token].set(Origin.SAMPLED, mode="drop"),
            length=pool.length.at[rollout].set(slots.request.generated, mode="drop"),
            status=pool.status.at[rollout].set(status.astype(pool.status.dtype), mode="drop"),
            decode_state=state.replace(slots=slots, usage=usage),
        )


def _drafts(engine: Engine, pool: Pool) -> jax.Array:
    """[S, n] The drafter's guesses, with -1 for any that is not a token of the vocabulary."""
    assert engine.draft is not None
    state: DecodeState = pool.decode_state
    drafts = engine.draft(pool, state.row, state.member)
    require(
        getattr(drafts, "ndim", 0) == 2 and len(drafts) == len(state.row) and drafts.dtype.kind == "i",
        f"A transform's draft function must return token ids for each slot, int32[{len(state.row)},n], not "
        f"{describe(drafts)}.",
    )
    return jnp.where(drafts < engine.core.config.vocab_size, drafts, -1).astype(jnp.int32)


def _decodable(pool: Pool) -> jax.Array:
    return pool.running[:, None] & (pool.status == Status.RUNNING)


def _waiting(pool: Pool) -> jax.Array:
    state: DecodeState = pool.decode_state
    rows = jnp.where(state.slots.active, state.row, len(pool.serial))
    return _decodable(pool).at[rows, state.member].set(False, mode="drop")


def _can_start_one(pool: Pool) -> jax.Array:
    return _waiting(pool).any() & ~pool.decode_state.slots.active.all()


def _least_useful_slot(pool: Pool, waiting: jax.Array, superseded: jax.Array) -> jax.Array:
    """The idle slot whose KV is least likely to be asked for. Groups start oldest first."""
    state: DecodeState = pool.decode_state
    assert state.held is not None
    live = pool.running[state.row] & (pool.serial[state.row] == state.held.serial)
    awaited = live & waiting.any(axis=1)[state.row]
    return jnp.lexsort((-state.held.serial, awaited, live, ~superseded, state.slots.active))[0]


def _reconcile(pool: Pool) -> Pool:
    """Takes in what transforms did since the last call: budgets, and rollouts dropped, stopped or edited."""
    budget = jnp.minimum(pool.budget, pool.tokens.shape[-1])
    spent = _decodable(pool) & (pool.length >= budget)
    pool = pool.replace(budget=budget, status=jnp.where(spent, Status.TRUNCATED, pool.status))
    state: DecodeState = pool.decode_state
    rollout = state.row, state.member
    slots = state.slots.replace(
        active=state.slots.active & _decodable(pool)[rollout] & (state.signature == _signature(pool)),
        request=state.slots.request.replace(budget=budget[rollout]),
    )
    return pool.replace(decode_state=state.replace(slots=slots))


def _with_matched(pool: Pool, matched: jax.Array | None) -> Pool:
    slots = pool.decode_state.slots
    slots = slots.replace(request=slots.request.replace(matched=matched))
    return pool.replace(decode_state=pool.decode_state.replace(slots=slots))


def _signature(pool: Pool) -> jax.Array:
    """[S] A hash of the id and the tokens of each slot's rollout."""
    rollout = pool.decode_state.row, pool.decode_state.member
    tokens = pool.tokens[rollout].astype(jnp.uint32)
    multipliers = jax.random.bits(jax.random.key(0), tokens.shape[1:], jnp.uint32) | 1
    inside = jnp.arange(tokens.shape[1]) < pool.length[rollout][:, None]
    return pool.id[rollout] + jnp.where(inside, (tokens + 1) * multipliers, 0).sum(axis=1)
