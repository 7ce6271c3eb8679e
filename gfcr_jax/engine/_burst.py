"""A burst: plan who decodes and where its KV goes, then run a few passes with no further coordination."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gfcr_jax.engine._allocation import Allocation, allocate, share_and_release
from gfcr_jax.engine._core import DecodeCore
from gfcr_jax.engine._passes import Seats, page_axes
from gfcr_jax.engine._seating import seat
from gfcr_jax.engine._sizes import Pass
from gfcr_jax.engine._state import SKIP_MISSING, DecodeState, Drawn
from gfcr_jax.models import Decoder

_COPIES_AT_ONCE = 8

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
) -> tuple[DecodeState, Drawn]:
    """Extends the running sequences by a few tokens, or prefills them. The oldest always advances.

    Args:
        version: The policy version of `model`.
        max_passes: Cuts the burst short.
        longest_first: Whether waiting sequences start in Seer's order, which ends the last one soonest.
            Otherwise the oldest start first, which ends the first groups soonest.
        draft: Asked for guesses before each pass in which only a few sequences decode.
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
    before = state = state.replace(
        pages=_copy_pages(core, state, allocation, occupant.ravel()),
        version=jnp.where(state.computed > 0, state.version, version),
    )

    behind = allocation.working & (state.computed < requests.length - 1)
    fullest = (occupant >= 0).sum(axis=1).max()
    too_narrow = jnp.array([form.seats for form in forms]) < fullest
    chosen = jnp.where(behind.any(), len(forms) - 1, too_narrow.argmin())
    # After a pass that prefills, others may be waiting to share its pages.
    passes = jnp.where(behind.any(), 1, sizes.tuning.burst)
    passes = (passes if max_passes is None else jnp.minimum(passes, max_passes)) * (fullest > 0)

    # One loop for each form, of which only one runs. Across a `switch`, XLA would copy the pages.
    seats, pages, usage = _seated(core, state, occupant.ravel(), ahead), state.pages, state.usage
    for index, form in enumerate(forms):
        count = passes * (chosen == index)
        if form.shape.width > 1:  # a guess needs the tokens so far
            count = jnp.minimum(count, 1)
        pages, seats, counts = _run(core, form, model, pages, seats, state.tokens, count, draft)
        usage = usage.add(**counts)
    state, drawn = _merged(core, state.replace(pages=pages, usage=usage), seats, occupant.ravel())
    drafting = (chosen == 0) & (forms[0].shape.width > 1)
    return _counted(before, state, allocation, behind, drafting), drawn


def _copy_pages(
    core: DecodeCore, state: DecodeState, allocation: Allocation, occupant: jax.Array
) -> tuple[Any, ...]:
    """Fills the new pages that stand in for shared ones, or for ones on another shard."""
    layout, pages_a_shard = core.layout, core.sizes.pages
    copies = jnp.where(occupant >= 0, allocation.copies[occupant], 0)
    ends, data_axes = jnp.cumsum(copies), layout.cut_over("slots")

    def local_copy(pages: jax.Array, source: jax.Array, target: jax.Array) -> jax.Array:
        source, target = (index - layout.shard_index("slots") * pages_a_shard for index in (source, target))
        contents = pages.at[source].get(mode="clip")
        if data_axes:
            is_here = ((source >= 0) & (source < pages_a_shard)).reshape(-1, *[1] * (pages.ndim - 1))
            contents = jax.lax.psum(jnp.where(is_here, contents, 0), data_axes)
        # Fused with the write, the read would make XLA keep a second copy of all the pages.
        return pages.at[target].set(jax.lax.optimization_barrier(contents), **SKIP_MISSING)

    axes = page_axes(core.kernel)
    copy = jax.jit(layout.per_shard(local_copy, (axes, (), ()), axes))

    def copy_some(trip: jax.Array, pages: tuple[Any, ...]) -> tuple[Any, ...]:
        which = trip * _COPIES_AT_ONCE + jnp.arange(_COPIES_AT_ONCE)
        place = jnp.minimum((which[:, None] >= ends).sum(axis=1), len(ends) - 1)
        sequence = occupant[place]
        entry = sequence, allocation.first_copy[sequence] + which - (ends - copies)[place]
        source = allocation.source.at[entry].get(mode="clip")
        target = jnp.where(which < ends[-1], state.table.at[entry].get(mode="clip"), -1)
        return jax.tree.map(lambda leaf: copy(leaf, source, target), pages)

    return jax.lax.fori_loop(0, -(-ends[-1] // _COPIES_AT_ONCE), copy_some, state.pages)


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
    )
    return core.layout.constrain(seats, "slots")


def _run(
    core: DecodeCore,
    form: Pass,
    model: Decoder,
    pages: tuple[Any, ...],
    seats: Seats,
    known: jax.Array,
    count: jax.Array,
    draft: Draft | None,
) -> tuple[tuple[Any, ...], Seats, dict[str, jax.Array]]:
    """`count` passes over the first seats of each shard. Also returns what `Usage` counts of them."""
    layout, shards, run_pass = core.layout, core.sizes.shards, core.pass_runner(form)
    each_shard = functools.partial(layout.per_shard, output=("slots",))
    front = each_shard(lambda all_: jax.tree.map(lambda x: x[: form.seats], all_), (("slots",),))(seats)

    def goes_on(carry: tuple[Any, ...]) -> jax.Array:
        # With several shards, to ask whether any still has work would take a collective in every pass.
        done, _, front, _, _ = carry
        return (done < count) & (shards > 1 or front.requests.running.any())

    def next_pass(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        done, pages, front, reads, drafted = carry
        guesses = None
        if draft is not None and form.shape.width > 1:
            guesses = layout.constrain(draft(front.sequence), "slots")
            drafted += (guesses >= 0).sum(axis=1) * front.requests.running
        pages, front, read = run_pass(model, pages, front, known, guesses)
        return done + 1, pages, front, reads + read, drafted

    reads = layout.constrain(jnp.zeros((shards, 2), jnp.float32), "slots")
    start = jnp.int32(0), pages, front, reads, jnp.zeros_like(front.drawn)
    with jax.named_scope("passes"):
        done, pages, front, reads, drafted = jax.lax.while_loop(goes_on, next_pass, start)

    def put_back(all_: Seats, front: Seats) -> Seats:
        return jax.tree.map(lambda old, new: jnp.concatenate([new, old[len(new) :]]), all_, front)

    counts = {"kv_read": reads[:, 0], "kv_needed": reads[:, 1], "drafted": drafted}
    counts["places"] = done * shards * form.shape.tokens
    return pages, each_shard(put_back, (("slots",), ("slots",)))(seats, front), counts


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
