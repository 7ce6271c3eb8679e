"""A burst: plan who decodes and where its KV goes, then run a few passes with no further coordination."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gfcr_jax.engine._allocation import Allocation, allocate, share_and_release
from gfcr_jax.engine._copying import with_copies
from gfcr_jax.engine._core import DecodeCore
from gfcr_jax.engine._inputs import Lookups
from gfcr_jax.engine._passes import Kv, Routed, Seats
from gfcr_jax.engine._routing import prefix_hashes
from gfcr_jax.engine._seating import seat
from gfcr_jax.engine._sizes import Pass
from gfcr_jax.engine._state import SKIP_MISSING, DecodeState, Drawn
from gfcr_jax.models import Decoder
from gfcr_jax.vision import Images

Draft = Callable[[jax.Array], jax.Array]
"""From `[n]` sequences to `[n, K]` guesses at their next tokens, with -1 for no guess."""


def burst(
    core: DecodeCore,
    model: Decoder,
    state: DecodeState,
    *,
    version: jax.Array | int = 0,
    max_passes: jax.Array | int | None = None,
    longest_first: jax.Array | bool = False,
    draft: Draft | None = None,
    images: Images | None = None,
) -> tuple[DecodeState, Drawn]:
    """Extends the running sequences by a few tokens, or prefills them. The oldest always advances.

    Args:
        version: The policy version of `model`.
        max_passes: Cuts the burst short.
        longest_first: Whether waiting sequences start in Seer's order, which ends the last one soonest.
            Otherwise the oldest start first, which ends the first groups soonest.
        draft: Asked for guesses before each pass in which only a few sequences decode.
        images: What the ids of images in the prompts stand for.
    """
    sizes, requests = core.sizes, state.requests
    assert requests is not None
    forms = sizes.passes()
    if draft is not None and (drafts := jax.eval_shape(draft, jnp.zeros(1, jnp.int32)).shape[1]):
        forms.insert(0, sizes.drafting_pass(drafts))
    ahead = max(sizes.tuning.burst, forms[0].shape.width)

    state = share_and_release(state, requests, sizes)
    seating = seat(state, requests, sizes, longest_first)
    state, allocation = allocate(state, requests, seating, sizes, ahead)
    place = (
        jnp.where(allocation.working, seating.shard, -1),
        seating.queue.number(allocation.working, seating.shard),
    )
    occupant = (
        jnp.full((sizes.shards, sizes.seats), -1).at[place].set(jnp.arange(sizes.sequences), **SKIP_MISSING)
    )
    state = with_copies(core, state, allocation, occupant.ravel())
    before = state = state.replace(version=jnp.where(state.computed > 0, state.version, version))

    behind = allocation.working & (state.computed < requests.length - 1)
    fullest = (occupant >= 0).sum(axis=1).max()
    too_narrow = jnp.array([form.seats for form in forms]) < fullest
    chosen = jnp.where(behind.any(), len(forms) - 1, too_narrow.argmin())
    # After a pass that prefills, others may be waiting to share its pages.
    passes = jnp.where(behind.any(), 1, sizes.tuning.burst)
    passes = (passes if max_passes is None else jnp.minimum(passes, max_passes)) * (fullest > 0)

    # One loop for each form, of which only one runs. Across a `switch`, XLA would copy the pages.
    seats = _seated(core, state, occupant.ravel(), ahead)
    kv, usage = Kv(state.pages, state.recurrent), state.usage
    logs: list[Routed | None] = []
    by_group = state.tokens.reshape(sizes.groups, sizes.members, -1)
    lookups = Lookups.of(core.config, by_group, sizes.max_prompt_tokens, images, state.routing)
    for index, form in enumerate(forms):
        count = passes * (chosen == index)
        if form.shape.width > 1:  # a guess needs the tokens so far
            count = jnp.minimum(count, 1)
        kv, seats, counts, log = _run(core, form, model, kv, seats, (state.tokens, lookups), count, draft)
        usage, logs = usage.add(**counts), [*logs, log]
    state, drawn = _merged(core, state.replace(**kv._asdict(), usage=usage), seats, occupant.ravel())
    if core.config.num_experts:
        state = _with_routes(core, state, logs)
    drafting = (chosen == 0) & (forms[0].shape.width > 1)
    return _counted(before, state, allocation, behind, drafting), drawn


def _seated(core: DecodeCore, state: DecodeState, occupant: jax.Array, room: int) -> Seats:
    assert state.requests is not None
    sequence = jnp.maximum(occupant, 0)
    requests = jax.tree.map(
        lambda field: field[sequence], state.requests.replace(parent=None, inherited=None)
    )
    seats = Seats(
        sequence=sequence,
        requests=requests.replace(running=occupant >= 0),
        table=jnp.maximum(state.table[sequence], 0) % core.sizes.pages,
        computed=state.computed[sequence],
        last_token=state.tokens[sequence, requests.length - 1],
        drawn=jnp.zeros_like(sequence),
        tokens=jnp.full((len(sequence), room), -1, jnp.int32),
        logprobs=jnp.zeros((len(sequence), room), jnp.float32),
        holder=None if state.holder is None else jnp.maximum(state.holder[sequence], 0) % core.sizes.holders,
    )
    return core.layout.constrain(seats, "slots")


def _run(
    core: DecodeCore,
    form: Pass,
    model: Decoder,
    kv: Kv,
    seats: Seats,
    known: tuple[jax.Array, Lookups],
    count: jax.Array,
    draft: Draft | None,
) -> tuple[Kv, Seats, dict[str, jax.Array], Routed | None]:
    """`count` passes over the first seats of each shard.

    Also returns what `Usage` counts of them, and the experts that their tokens used, `[B, passes, ...]`.
    """
    layout, shards, run_pass = core.layout, core.sizes.shards, core.pass_runner(form)
    each_shard = functools.partial(layout.per_shard, output=("slots",))
    front = each_shard(lambda all_: jax.tree.map(lambda x: x[: form.seats], all_), (("slots",),))(seats)

    def goes_on(carry: tuple[Any, ...]) -> jax.Array:
        # With several shards, to ask whether any still has work would take a collective in every pass.
        done, _, front, *_ = carry
        return (done < count) & (shards > 1 or front.requests.running.any())

    def next_pass(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        done, kv, front, (reads, unread, drafted), log = carry
        guesses = None
        if draft is not None and form.shape.width > 1:
            guesses = layout.constrain(draft(front.sequence), "slots")
            drafted += (guesses >= 0).sum(axis=1) * front.requests.running
        result = run_pass(model, kv, front, *known, guesses)
        log = jax.tree.map(lambda all_, new: all_.at[:, done].set(new.astype(all_.dtype)), log, result.routed)
        return done + 1, result.kv, result.seats, (reads + result.reads, unread + result.unread, drafted), log

    config, log = core.config, None
    if config.num_experts:
        none = jnp.full((shards * form.shape.tokens, core.sizes.tuning.burst), -1)
        log = Routed(
            none, none, jnp.zeros((*none.shape, config.num_layers * config.active_experts), jnp.int16)
        )
    totals = jnp.zeros((shards, 2), jnp.float32), jnp.zeros(shards, jnp.int32), jnp.zeros_like(front.drawn)
    start = jnp.int32(0), kv, front, *layout.constrain((totals, log), "slots")
    with jax.named_scope("passes"):
        done, kv, front, (reads, unread, drafted), log = jax.lax.while_loop(goes_on, next_pass, start)

    def put_back(all_: Seats, front: Seats) -> Seats:
        return jax.tree.map(lambda old, new: jnp.concatenate([new, old[len(new) :]]), all_, front)

    counts = {"kv_read": reads[:, 0], "kv_needed": reads[:, 1], "drafted": drafted, "unread_images": unread}
    counts["places"] = done * shards * form.shape.tokens
    return kv, each_shard(put_back, (("slots",), ("slots",)))(seats, front), counts, log


def _with_routes(core: DecodeCore, state: DecodeState, logs: list[Routed | None]) -> DecodeState:
    """Counts the experts that the burst's tokens used, and records them if they are to be replayed."""
    by_form = [
        jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), core.layout.constrain(log)) for log in logs
    ]
    routed = jax.tree.map(lambda *each: jnp.concatenate(each), *by_form)
    is_kept = (routed.sequence >= 0) & (routed.position < state.computed[routed.sequence])  # or a wrong draft
    load, layers = state.usage.expert_load, jnp.arange(core.config.num_layers)[:, None]
    assert load is not None
    load = load.at[layers, routed.experts.reshape(len(is_kept), len(layers), -1)].add(
        is_kept[:, None, None].astype(load.dtype)
    )
    state = state.replace(usage=state.usage.replace(expert_load=load))
    if state.routing is None:
        return state
    sequence, hashes = jnp.where(is_kept, routed.sequence, -1), prefix_hashes(state.tokens)
    return state.replace(routing=state.routing.record(sequence, routed.position, hashes, routed.experts))


def _merged(
    core: DecodeCore, state: DecodeState, seats: Seats, occupant: jax.Array
) -> tuple[DecodeState, Drawn]:
    """Takes in what the shards did."""
    requests, seats = state.requests, core.layout.constrain(seats.replace(table=None))
    assert requests is not None
    place = jnp.full(core.sizes.sequences, -1).at[occupant].set(jnp.arange(len(occupant)), **SKIP_MISSING)

    def by_sequence(by_seat: jax.Array, otherwise: Any) -> jax.Array:
        return jnp.where((place >= 0).reshape(-1, *[1] * (by_seat.ndim - 1)), by_seat[place], otherwise)

    changed = {
        name: jax.tree.map(by_sequence, getattr(seats.requests, name), getattr(requests, name))
        for name in ("length", "running", "stopped", "matched")
    }
    positions = (seats.requests.length - seats.drawn)[:, None] + jnp.arange(seats.tokens.shape[1])
    written = jnp.where(seats.tokens >= 0, occupant[:, None], -1), positions
    state = state.replace(
        requests=requests.replace(**changed),
        computed=by_sequence(seats.computed, state.computed),
        tokens=state.tokens.at[written].set(seats.tokens, **SKIP_MISSING),
    )
    return state, Drawn(by_sequence(seats.tokens, -1), by_sequence(seats.logprobs, 0), state.version)


def _counted(
    before: DecodeState, after: DecodeState, allocation: Allocation, behind: jax.Array, drafting: jax.Array
) -> DecodeState:
    assert before.requests is not None and after.requests is not None
    drawn, gained = after.requests.length - before.requests.length, after.computed - before.computed
    in_prompt = jnp.clip(before.requests.prompt_length - 1 - before.computed, 0, gained)
    steps = jnp.where(drafting, drawn.max() > 0, drawn.max())
    usage = after.usage.add(
        steps=steps,
        prefills=behind & (after.computed == after.requests.length - 1),
        prompt_tokens=in_prompt,
        prefilled_tokens=behind * (gained - in_prompt),
        accepted=drafting * jnp.maximum(drawn - 1, 0),
        kv_held=steps * allocation.held.astype(jnp.float32),
        kv_live=steps * (allocation.held - allocation.unfilled + gained.sum() / 2),
    )
    return after.replace(usage=usage)
