"""The scheduler that runs inside the jitted step: it has the engine extend a pool's rollouts."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from gfcr_jax.core import Drafter, Origin, Pool, PromptTable, Status
from gfcr_jax.engine._inputs import whole_sequences
from gfcr_jax.engine._jetstream import Engine, unpack
from gfcr_jax.engine._routing import Routing
from gfcr_jax.engine._state import SKIP_MISSING, DecodeState, Drawn, Requests
from gfcr_jax.engine._stop.turns import read_turns
from gfcr_jax.errors import describe, require
from gfcr_jax.models import Decoder

_NEVER = 2**30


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

    def __call__(
        self, pool: Pool, *, until_groups: jax.Array | int | None = None, refill_at: int | None = None
    ) -> Pool:
        pause_at = pool.decode_state.usage.steps + (self.pause_every or _NEVER)

        def more_to_do(carry: tuple[Pool, jax.Array]) -> jax.Array:
            pool, _ = carry
            unfinished = _decodable(pool).any(axis=1)
            finished = (pool.running & ~unfinished).sum()
            short = until_groups is None or finished < until_groups
            if refill_at is not None:
                short &= (finished < refill_at) | ~self.engine.core.sizes.has_idle_slots(
                    _decodable(pool).sum()
                )
            return unfinished.any() & short & (pool.decode_state.usage.steps < pause_at) & ~pool.failed

        def next_burst(carry: tuple[Pool, jax.Array]) -> tuple[Pool, jax.Array]:
            pool, has_current = carry
            steps, draft = pool.decode_state.usage.steps, self.engine.draft
            state, result = self.engine.generate(
                self.model,
                pool.decode_state,
                version=self.version,
                max_passes=pause_at - steps,
                longest_first=until_groups is None,
                draft=draft and functools.partial(self._guesses, draft, pool),
                images=self.prompts.images,
            )
            drawn = unpack(result.data[:, slice(*result.tokens_idx)])
            if self.prompts.images is not None:
                # No token that was drawn without its image may reach a reward or an environment.
                failed = state.usage.unread_images > pool.decode_state.usage.unread_images
                pool, state = pool.replace(failed=failed), state.replace(computed=state.computed * ~failed)
                drawn = drawn.replace(tokens=jnp.where(failed, -1, drawn.tokens))
            pool, has_current = self._with_tokens(pool.replace(decode_state=state), drawn, has_current)
            if self.poll is None or not self.poll_every:
                return pool, has_current
            due = state.usage.steps // self.poll_every > steps // self.poll_every
            is_told_to_stop = jax.lax.cond(due, self.poll, lambda: jnp.array(False))
            return pool.replace(failed=pool.failed | is_told_to_stop), has_current

        def burst_and_hook(before: tuple[Pool, jax.Array]) -> tuple[Pool, jax.Array]:
            pool, has_current = after = next_burst(before)
            if self.after_burst is None:
                return after
            ended = _decodable(before[0]).any(axis=1) & ~_decodable(pool).any(axis=1)
            is_due, table = ended.any() & more_to_do(after), pool.replace(decode_state=None)
            table = jax.lax.cond(is_due, self.after_burst, lambda table: table, table)
            return table.replace(decode_state=pool.decode_state), has_current

        sampled = pool.token_mask & (pool.origin == Origin.SAMPLED)
        has_current = (sampled & (pool.version == self.version)).any(axis=-1)
        decoded, _ = jax.lax.while_loop(more_to_do, burst_and_hook, (self._loaded(pool), has_current))
        # Decoding drops no group. Returning the same array tells `chain` not to report a count of drops.
        routing = decoded.decode_state.routing
        state = decoded.decode_state.replace(requests=None, routing=None)
        decoded = decoded.replace(decode_state=state, group_status=pool.group_status)
        return decoded if routing is None else routing.into(decoded)

    def _loaded(self, pool: Pool) -> Pool:
        """Takes in what transforms did since the last call: budgets, and rollouts dropped or edited."""
        core, (rows, members, width) = self.engine.core, pool.tokens.shape
        pool, matched = (pool, None) if core.stop is None else read_turns(core.stop, pool)
        budget = jnp.minimum(pool.budget, width)
        spent = _decodable(pool) & (pool.length >= budget)
        pool = pool.replace(budget=budget, status=jnp.where(spent, Status.TRUNCATED, pool.status))

        prompt_length = pool.prompts(self.prompts).lengths(jnp.arange(rows))
        tokens = whole_sequences(pool, self.prompts, core.sizes.max_prompt_tokens)

        def each(by_group: jax.Array) -> jax.Array:
            return jnp.repeat(by_group, members)

        requests = Requests(
            prompt_length=each(prompt_length),
            length=each(prompt_length) + pool.length.ravel(),
            end=each(prompt_length) + budget.ravel(),
            running=_decodable(pool).ravel(),
            stopped=jnp.zeros(pool.length.size, bool),
            seed=rollout_seeds(self.key, pool.id.ravel()),
            temperature=each(pool.temperature),
            parent=pool.parent.ravel(),
            matched=None if matched is None else matched.reshape(rows * members, -1),
        )
        serial = each(jnp.where(pool.running, pool.serial, -1))
        state = core.load(
            pool.decode_state.replace(routing=Routing.of(pool)),
            tokens.reshape(rows * members, -1),
            serial,
            requests,
        )
        return pool.replace(decode_state=core.place(state))

    def _with_tokens(self, pool: Pool, drawn: Drawn, has_current: jax.Array) -> tuple[Pool, jax.Array]:
        """Appends a burst's tokens. `has_current[R, G]` marks the rollouts with tokens of these weights."""
        state: DecodeState = pool.decode_state
        assert state.requests is not None
        drawn, running, stopped = jax.tree.map(
            lambda x: x.reshape(*pool.length.shape, *x.shape[1:]),
            (drawn, state.requests.running, state.requests.stopped),
        )
        row, member, ahead = jnp.indices(drawn.tokens.shape, sparse=True)
        token = row, member, jnp.where(drawn.tokens >= 0, pool.length[..., None] + ahead, -1)
        count = (drawn.tokens >= 0).sum(axis=-1)
        status = jnp.where(stopped, Status.STOPPED, Status.TRUNCATED).astype(pool.status.dtype)
        # A rollout that was prefilled again may already have tokens of these weights, sampled over older KV.
        oldest = jnp.where(has_current, jnp.minimum(drawn.kv_version, pool.kv_version), drawn.kv_version)
        return pool.replace(
            tokens=pool.tokens.at[token].set(drawn.tokens, **SKIP_MISSING),
            behaviour_logprobs=pool.behaviour_logprobs.at[token].set(drawn.logprobs, **SKIP_MISSING),
            version=pool.version.at[token].set(self.version, **SKIP_MISSING),
            origin=pool.origin.at[token].set(Origin.SAMPLED, **SKIP_MISSING),
            length=pool.length + count,
            status=jnp.where((count > 0) & ~running, status, pool.status),
            kv_version=jnp.where(count > 0, oldest, pool.kv_version),
        ), has_current | (count > 0)

    def _guesses(self, draft: Drafter, pool: Pool, sequences: jax.Array) -> jax.Array:
        """[n, K] The drafter's guesses, with -1 for any that is not a token of the vocabulary."""
        drafts = draft(pool, *jnp.divmod(sequences, pool.length.shape[1]))
        require(
            getattr(drafts, "ndim", 0) == 2 and len(drafts) == len(sequences) and drafts.dtype.kind == "i",
            f"A transform's draft function must return token ids for each slot, int32[{len(sequences)},n], "
            f"not {describe(drafts)}.",
        )
        return jnp.where(drafts < self.engine.core.config.vocab_size, drafts, -1).astype(jnp.int32)


@jax.jit
def rollout_seeds(key: jax.Array, ids: jax.Array) -> jax.Array:
    """[n, 2] The key data of the rollouts with these `[n]` ids."""
    return jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, ids))


def _decodable(pool: Pool) -> jax.Array:
    return pool.running[:, None] & (pool.status == Status.RUNNING)
