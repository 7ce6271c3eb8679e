"""Keeps supervised rows to their share of an RL batch, since no selector or filter ever turns one away."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from gfcr_jax.core import Context, Host, Metrics, Origin, Pool, Spec, Transform, recorded

# The draws of a few batches vary by chance, and that alone should skip nothing.
_SLACK = 1.2


class Allowance(struct.PyTreeNode):
    rows: jax.Array  # [] supervised rows that may still be admitted; at most a batch
    share: jax.Array  # [] of the draws that have a solution
    next_serial: jax.Array  # [] groups from here on have not been counted


@recorded
def supervised_share(column: str | None) -> Transform:
    def has_solution(host: Host) -> np.ndarray:
        """[N] By prompt id."""
        return host.keep(
            "supervise/rows",
            lambda: np.array([bool(host.text.solution(row, column)) for row in host.all_rows()]),
        )

    def share_of_draws(host: Host) -> float:
        if not host.source_weights or len(host.source_weights) < 2:
            return has_solution(host).mean()
        sizes = host.data.sources  # type: ignore[attr-defined]
        by_source = np.split(has_solution(host), np.cumsum(list(sizes.values()))[:-1])
        weights = [host.source_weights[name] for name in sizes]
        return np.average([each.mean() for each in by_source], weights=weights)

    def apply(state: Allowance, pool: Pool, context: Context) -> tuple[Allowance, Pool, Metrics]:
        host, candidates = context.host, pool.candidates
        assert candidates is not None

        def look_up(wanted: np.ndarray, prompt_id: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            share = host.keep("supervise/share", lambda: share_of_draws(host))
            return wanted & has_solution(host).take(prompt_id, mode="clip"), wanted * share

        wanted = candidates.allowed & (candidates.prompt_id < context.spec.data_prompts)
        like = jnp.zeros(len(wanted), jnp.int32), jnp.zeros(len(wanted))
        (is_supervised, share), failed = host.call(look_up, like, wanted, candidates.prompt_id)
        is_over = (is_supervised > 0) & (jnp.cumsum(is_supervised) > state.rows)
        candidates = candidates.replace(allowed=candidates.allowed & ~is_over)
        state = state.replace(share=jnp.where(wanted.any(), share.max(), state.share))
        return state, pool.replace(candidates=candidates, failed=pool.failed | failed), {}

    def observe(state: Allowance, pool: Pool, context: Context) -> Allowance:
        is_supervised = (pool.written & (pool.origin == Origin.SUPERVISED)).any(axis=(1, 2))
        new = is_supervised & (pool.serial >= state.next_serial)
        next_serial = pool.serial.max(where=new, initial=state.next_serial - 1) + 1
        return state.replace(rows=state.rows - new.sum(), next_serial=next_serial)

    def end_step(state: Allowance, context: Context) -> Allowance:
        groups = context.spec.batch_groups
        return state.replace(rows=jnp.minimum(state.rows + _SLACK * state.share * groups, groups))

    def init(spec: Spec) -> Allowance:
        return Allowance(jnp.float32(spec.batch_groups), jnp.float32(0), jnp.int32(0))

    return Transform(
        name="supervised_share", phase="select", init=init, apply=apply, observe=observe, end_step=end_step
    )
