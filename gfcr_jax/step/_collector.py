"""The round loop: runs the chain until a batch of groups is ready. It knows nothing of the model."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.core import (
    Context,
    GroupStatus,
    History,
    Metrics,
    Origin,
    Pool,
    Spec,
    Status,
    Tasks,
    Transform,
    map_rows,
    overwrite_rows,
    select_phases,
    start_members,
)
from gfcr_jax.errors import require
from gfcr_jax.step._admission import Cursor, admit, offer
from gfcr_jax.step._closed_groups import describe_closed, describe_sources
from gfcr_jax.step._host_work import EarlyScoring, must_wait, past_waiting_groups, without_waiting
from gfcr_jax.step._live_tokens import over_live_tokens
from gfcr_jax.step._lost_images import undone_if_failed, with_images_checked
from gfcr_jax.step._mix import Mix
from gfcr_jax.step._probes import Probes


class Rollouts(struct.PyTreeNode):
    """The state of everything that happens before the update."""

    pool: Pool
    transforms: dict[str, Any]  # each transform's state, by name
    cursor: Cursor
    history: History


class Progress(struct.PyTreeNode):
    """A step between two of its rounds."""

    rollouts: Rollouts
    metrics: Metrics  # totals so far
    round: jax.Array  # [] rounds completed
    spent: jax.Array  # [] groups admitted, plus a charge for each round that admitted none


class Round(struct.PyTreeNode):
    """A round between two of its pieces."""

    rollouts: Rollouts
    metrics: Metrics
    index: jax.Array  # [] within the step
    start: Pool  # as the round found it, to put ready rows back
    sampled: jax.Array  # [R, G] sampled tokens before the generate phase
    passes: jax.Array  # [] times that the generate phase has run
    again: jax.Array  # [] whether it must run once more

    @classmethod
    def opened(cls, rollouts: Rollouts, metrics: Metrics, index: jax.Array, start: Pool) -> "Round":
        """A round whose groups are ready to decode."""
        sampled = _count_sampled(rollouts.pool)
        return cls(rollouts, metrics, index, start, sampled, jnp.int32(0), jnp.array(True))


class Collector:
    """Runs one chain over one pool.

    `collect` is a step's rounds as one traced loop. A scheduler that cannot be traced runs the same pieces
    from Python: `begin`; while `unfilled`: `open_round`, `generate` while `again`, `close_round`,
    `advance`; then `end`.

    Args:
        chain: The pipeline, as `chain` returns it.
        spec: The sizes, with the chain's needs filled in.
        temperature: What a newly admitted group starts with.
        max_groups: The most groups that a step admits.
        mix: The data's sources, if it has several.
    """

    def __init__(
        self, chain: Transform, spec: Spec, *, temperature: float, max_groups: int, mix: Mix | None = None
    ):
        self.chain, self.spec, self.mix = chain, spec, mix
        self.temperature, self.max_groups = temperature, max_groups
        self._probes, self._early = Probes(chain, spec), EarlyScoring(chain, spec)

    def blank(self) -> Pool:
        pool = Pool.empty(self.spec, self.chain.columns(self.spec))
        return pool.replace(temperature=pool.temperature * self.temperature)

    def init(self, key: jax.Array) -> Rollouts:
        history = History.empty(self.spec.num_prompts)
        pool = self.blank().replace(tasks=Tasks.empty(self.spec) if self.spec.needs.tasks else None)
        return Rollouts(pool, self.chain.init(self.spec), Cursor.start(key), history)

    def collect(self, rollouts: Rollouts, context: Context) -> tuple[Rollouts, Pool, Metrics]:
        """One step's rounds. Returns the new state, the batch (`batch_groups` rows) and metrics."""

        @jax.jit  # so that asking for the metrics' shapes and running the loop share one trace
        def run_round(progress: Progress) -> tuple[Rollouts, Metrics]:
            return self.close_round(self.generate_all(self.open_round(progress, context), context), context)

        def next_round(progress: Progress) -> Progress:
            rollouts, metrics = run_round(progress.replace(metrics={}))
            return self.advance(progress, rollouts, metrics, context)

        with must_decode(self.chain, self._early.between_bursts(context)) as context:  # `run_round` reads it
            first = self.begin(rollouts, run_round.eval_shape(self.begin(rollouts, {}))[1])
        return self.end(jax.lax.while_loop(self.unfilled, next_round, first), context)

    def begin(self, rollouts: Rollouts, metrics: Metrics) -> Progress:
        """A step before its first round. `metrics` gives the shapes of what a round reports."""
        zero = jnp.zeros((), jnp.int32)
        rollouts = rollouts.replace(pool=rollouts.pool.replace(failed=jnp.zeros((), bool)))
        return Progress(rollouts, jax.tree.map(jnp.zeros_like, metrics), zero, zero)

    def unfilled(self, progress: Progress) -> jax.Array:
        """Whether another round follows."""
        pool = progress.rollouts.pool
        # Groups admitted last may need more rounds, if they are reopened.
        may_go_on = progress.spent < self.max_groups * jnp.where(pool.running.any(), 2, 1)
        return (pool.ready.sum() < self.spec.batch_groups) & may_go_on & ~pool.failed

    def open_round(self, progress: Progress, context: Context) -> Round:
        """Selects prompts, admits them and prepares their groups."""
        rollouts, start = progress.rollouts, progress.rollouts.pool
        context = _of_round(context, rollouts, progress.round)
        limit = jnp.maximum(jnp.minimum(self._vacancies(start), self.max_groups - progress.spent), 0)
        offered = offer(rollouts.cursor, self._probes.hidden(start), self.spec, limit=limit, mix=self.mix)
        states, pool, metrics = self._apply(
            rollouts.transforms, start.replace(candidates=offered.candidates), context, "select"
        )
        cursor, pool, admission = admit(rollouts.cursor, pool, self.spec, offered, self.blank())
        status = pool.group_status
        states, pool, prepared = self._apply(states, pool, context, "prepare")
        changes_status = pool.group_status is not status
        pool, metrics = pool.replace(admitted=jnp.zeros_like(pool.admitted)), metrics | admission | prepared
        if changes_status:  # a group that a transform has made ready is frozen from here on
            start = overwrite_rows(start, pool.ready & ~start.ready, pool)
        return Round.opened(
            rollouts.replace(pool=pool, transforms=states, cursor=cursor), metrics, progress.round, start
        )

    def generate(self, opened: Round, context: Context) -> Round:
        """Runs the generate phase once."""
        rollouts, before = opened.rollouts, opened.rollouts.pool
        context = _of_round(context, rollouts, opened.index).fold_in(opened.passes)
        context = past_waiting_groups(context)
        states, pool, metrics = self._apply(rollouts.transforms, before, context, "generate")
        moved = ((pool.length != before.length) | (pool.status != before.status)).any(axis=1)
        pool = self._early.at_pause(pool, moved, context)
        has_work = moved.any() | must_wait(pool, self.spec)
        # A pass for every token is the most that real work can need, even through one slot.
        bounded = opened.passes < min(2 * pool.tokens.size, 2**30)
        earlier = {
            name: opened.metrics.get(name, jax.tree.map(jnp.zeros_like, m)) for name, m in metrics.items()
        }
        return opened.replace(
            rollouts=rollouts.replace(pool=pool, transforms=states),
            metrics=opened.metrics | jax.tree.map(jnp.add, earlier, metrics),
            passes=opened.passes + 1,
            again=bool(self.spec.needs.pause_every) & has_work & bounded & ~pool.failed,
        )

    def generate_all(self, opened: Round, context: Context) -> Round:
        """Runs the generate phase until it has nothing more to do."""
        if not self.spec.needs.pause_every:
            return self.generate(opened, context)
        once = jax.jit(lambda each: self.generate(each, context))

        def next_pass(last: Round) -> Round:
            new = once(last.replace(metrics={}))
            return new.replace(metrics=jax.tree.map(jnp.add, last.metrics, new.metrics))

        zeros = jax.tree.map(jnp.zeros_like, once.eval_shape(opened.replace(metrics={})).metrics)
        generated = jax.lax.while_loop(lambda last: last.again, next_pass, opened.replace(metrics=zeros))
        return generated.replace(metrics=opened.metrics | generated.metrics)

    def close_round(self, generated: Round, context: Context) -> tuple[Rollouts, Metrics]:
        """Runs the later phases on the groups that finished. Returns the new state and metrics."""
        rollouts, start = generated.rollouts, generated.start
        context = _of_round(context, rollouts, generated.index)
        states, metrics = rollouts.transforms, dict(generated.metrics)

        def run(pool: Pool, *phases: Any) -> Pool:
            nonlocal states
            states, pool, reported = self._apply(states, pool, context, *phases)
            metrics.update(reported)
            return pool

        before, after = generated.sampled, _count_sampled(rollouts.pool)
        pool = run(finish_groups(rollouts.pool), "score")
        pool = start_members(run(pool.drop(self.spec.is_probe & ~pool.failed), "reopen"))
        # After a failure the finished groups go back, so that a resumed run scores them again.
        pool = pool.with_group_status(pool.ended, GroupStatus.FINISHED)
        pool = pool.with_group_status(pool.finished & pool.failed, GroupStatus.RUNNING)
        pool = run(pool, "reuse", "drop", "advantage")
        pool = overwrite_rows(pool, start.ready & pool.ready, start)

        states, admitted = self._probes.observe(states, pool, context), self._probes.hidden(pool)
        history = rollouts.history.update(admitted)
        metrics |= describe_closed(admitted) | (describe_sources(admitted, self.mix) if self.mix else {})
        pool = pool.with_group_status(pool.finished, GroupStatus.READY)
        pool, dropped = self._clear_dropped(pool, _count_sampled(pool))
        metrics |= dropped | {
            "tokens/generated": (after - before).sum(),
            "rollouts/generated": ((before == 0) & (after > 0)).sum(),
        }
        return Rollouts(pool.replace(candidates=None), states, rollouts.cursor, history), metrics

    def advance(self, progress: Progress, rollouts: Rollouts, metrics: Metrics, context: Context) -> Progress:
        """Takes in what `close_round` returned."""
        rollouts = undone_if_failed(progress.rollouts, rollouts, context)
        idle = (metrics["tokens/generated"] == 0) & (metrics["groups/closed"] == 0)
        charge = jnp.maximum(metrics["groups/admitted"], jnp.where(idle, self.spec.batch_groups, 1))
        total = jax.tree.map(jnp.add, progress.metrics, metrics)
        return Progress(rollouts, total, progress.round + 1, progress.spent + charge)

    def end(self, progress: Progress, context: Context) -> tuple[Rollouts, Pool, Metrics]:
        """Takes the batch after the last round. Returns what `collect` does."""
        rollouts, metrics = progress.rollouts, dict(progress.metrics)
        sampled = _count_sampled(rollouts.pool)
        pool, batch = self._take(with_images_checked(rollouts.pool, context))
        if not self.spec.needs.carry_over:
            pool, surplus = self._clear_dropped(pool.abandon(~pool.failed), sampled)
            metrics |= {name: metrics[name] + count for name, count in surplus.items()}
            metrics["groups/dropped/surplus"] = surplus["groups/dropped"]
        in_flight = (pool.group_status != GroupStatus.EMPTY) & ~self.spec.is_probe
        metrics |= {
            "rounds": progress.round,
            "prompts/epoch": rollouts.cursor.epoch + rollouts.cursor.offset / self.spec.num_prompts,
            "groups/trained": batch.ready.sum(),
            "groups/in_flight": in_flight.sum(),
            "tokens/in_flight": sampled.sum(where=pool.length > 0),  # the rows that left are blank now
        }
        transforms = self.chain.end_step(rollouts.transforms, _of_round(context, rollouts, -1))
        # A failed step is taken again, and must not end twice.
        transforms = jax.tree.map(functools.partial(jnp.where, pool.failed), rollouts.transforms, transforms)
        pool = without_waiting(pool).replace(age=pool.age + (in_flight & ~pool.failed))
        return rollouts.replace(pool=pool, transforms=transforms), batch, metrics

    def _apply(self, states: Any, pool: Pool, context: Context, *phases: Any) -> tuple[Any, Pool, Metrics]:
        return self._probes.apply(select_phases(self.chain, *phases), states, pool, context)

    def _vacancies(self, pool: Pool) -> jax.Array:
        # Admission fills the first free rows, so leaving the probes' out here keeps it from reaching them.
        ordinary = ~self.spec.is_probe
        free, running = (pool.group_status == GroupStatus.EMPTY) & ordinary, pool.running & ordinary
        vacancies = jnp.minimum(free.sum(), self.spec.launch - running.sum())
        if self.spec.needs.carry_over:
            return vacancies
        # Surplus would be thrown away, so launch nothing while reopened groups may yet fill the batch.
        return jnp.where((pool.ready | running).sum() < self.spec.batch_groups, vacancies, 0)

    def _take(self, pool: Pool) -> tuple[Pool, Pool]:
        """Moves the oldest ready groups to the batch. A short batch ends in blank rows."""
        available = pool.ready & ~pool.failed
        order = jnp.lexsort((pool.serial, ~available))[: self.spec.batch_groups]
        taken = jnp.zeros_like(available).at[order].set(available[order])
        blank = self.blank()
        batch = map_rows(lambda column: column[order], overwrite_rows(blank, taken, pool))
        return overwrite_rows(pool, taken, blank), batch

    def _clear_dropped(self, pool: Pool, sampled: jax.Array) -> tuple[Pool, dict[str, jax.Array]]:
        rows = pool.discarded
        return overwrite_rows(pool, rows, self.blank()), {
            "groups/dropped": (rows & ~self.spec.is_probe).sum(),
            "tokens/dropped": sampled.sum(where=rows[:, None]),
        }


@contextlib.contextmanager
def must_decode(chain: Transform, context: Context) -> Iterator[Context]:
    """A context to trace a round with. Raises `UserError` afterwards if nothing called its `decode`."""
    is_called = False

    def decode(pool: Pool, **limits: Any) -> Pool:
        nonlocal is_called
        is_called = True
        return context.decode(pool, **limits)

    yield dataclasses.replace(context, decode=decode)
    require(
        is_called or chain.stands_alone,
        "No transform of the pipeline calls context.decode, so nothing would be sampled. Add "
        "gfcr.generate.sync() or gfcr.generate.april().",
    )


def sampled_tokens(pool: Pool) -> jax.Array:
    """[R, G, T] The tokens that the sampler produced for these groups."""
    return pool.token_mask & (pool.origin == Origin.SAMPLED)


def finish_groups(pool: Pool) -> Pool:
    """Marks the groups whose members have all ended, and starts their rewards afresh from their scores.

    A reopened group finishes more than once, and must not keep the penalties of the last time.
    """
    rows = pool.ended & ~pool.failed  # after a failure, an episode may still await its next turn
    members = rows[:, None] & (pool.status != Status.EMPTY)
    has_score = jnp.isfinite(pool.score)
    valid = has_score | ~pool.scored
    return pool.with_group_status(rows, GroupStatus.FINISHED).replace(
        valid=jnp.where(members, valid, pool.valid),
        weight=jnp.where(members, valid, pool.weight),
        reward=jnp.where(members, jnp.where(has_score, pool.score, 0), pool.reward),
        advantage=jnp.where(members[..., None], 0, pool.advantage),
    )


def _count_sampled(pool: Pool) -> jax.Array:
    """[R, G] How many of each rollout's tokens the sampler produced."""
    return over_live_tokens(lambda pool: sampled_tokens(pool).sum(axis=-1), pool)


def _of_round(context: Context, rollouts: Rollouts, index: jax.Array | int) -> Context:
    """The context of a round, or at -1 of `end_step`."""
    prompts = context.prompts.replace(tasks=rollouts.pool.tasks)
    return dataclasses.replace(context.fold_in(index + 1), history=rollouts.history, prompts=prompts)
