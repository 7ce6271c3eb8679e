"""Supervised rows: the data's solution takes the place of a sampled group."""

import logging
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.core import (
    Context,
    GroupStatus,
    Host,
    Mean,
    Metrics,
    Needs,
    Origin,
    Pool,
    Status,
    Transform,
    chain,
    recorded,
    where_rows,
)
from gfcr_jax.errors import UserError, require
from gfcr_jax.generate._supervised_share import supervised_share

_log = logging.getLogger("gfcr_jax")


@recorded
def supervise(
    column: str | None = None,
    *,
    weight: float = 1.0,
    every_row: bool = False,
    overlong: Literal["drop", "error"] = "drop",
) -> Transform:
    """Trains on the solution of each row that has one, in place of sampling it. Other rows are left alone.

        token loss = -weight x log-prob, on the assistant's turns and their EOS

    The row becomes a group of one that is ready at once, so no reward, filter or replay store sees it. Its
    tokens are averaged with the batch's others, as the objective averages. Evaluation logs the held-out
    rows' `eval/supervise/loss`.

    Where selectors skip the sampled rows, or filters drop them, the supervised ones would take over. So they
    are skipped once they fill a fifth more of the recent batches than their share of the draws.

    Paper: "Training language models to follow instructions with human feedback",
    https://arxiv.org/abs/2203.02155

    Args:
        column: Holds text or messages. By default `completion`, or else the replies in `messages`.
        weight: Of a supervised token, beside a sampled one with an advantage of 1.
        every_row: Refuse a row with no solution. The chain then needs no generator and no advantage.
        overlong: What to do with a solution of over `sampling.max_new_tokens`. Dropped ones are counted.

    Only the first row has a solution, so the second is sampled:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun, by_prompt
    >>> rows = [{"prompt": "p", "completion": "4 5 6"}, {"prompt": "q", "completion": None}]
    >>> batch, _ = ScriptedRun(gfcr.generate.supervise(), outcomes=[[1, 0], [1, 0]], rows=rows).step()
    >>> by_prompt(batch, batch.tokens[..., 0]), by_prompt(batch, batch.advantage)
    ({0: [4], 1: [1, 2]}, {0: [1.0], 1: [0.71, -0.71]})
    """
    require(0 < weight < math.inf, f"generate.supervise: weight must be above 0, not {weight!r}.")
    require(
        overlong in ("drop", "error"), f"generate.supervise: overlong is 'drop' or 'error', not {overlong!r}."
    )

    writer = write_solutions(column, weight, every_row, overlong)
    return writer if every_row else chain(supervised_share(column), writer)


@recorded
def write_solutions(column: str | None, weight: float, every_row: bool, overlong: str) -> Transform:
    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        pool, written, too_long = _with_solutions(
            pool, pool.admitted & pool.fresh.any(axis=1), context, column
        )
        only = written[:, None] & (pool.status != Status.EMPTY)
        pool = pool.replace(
            scored=where_rows(written, only, pool.scored),
            valid=where_rows(written, only, pool.valid),
            weight=where_rows(written, weight * only, pool.weight),
            advantage=where_rows(written, 1.0 * pool.written, pool.advantage),
            admitted=pool.admitted & ~written & ~too_long,
        )
        pool = pool.with_group_status(written, GroupStatus.READY)
        # After a failure no row is known to lack a solution, so none may go on to be sampled.
        return state, pool.abandon(too_long | (pool.admitted & pool.failed)), {"rows": written.sum()}

    def measure(pool: Pool, context: Context) -> tuple[Pool, Metrics]:
        pool, written, _ = _with_solutions(pool, pool.running, context, column)
        logprobs, _ = context.score(pool, written[:, None] & pool.fresh)
        return pool, {"loss": Mean.of(-logprobs, where=pool.written)}

    return Transform(
        name="supervise",
        phase="prepare",
        apply=apply,
        needs=lambda spec: Needs(own_prompts=True),
        check=lambda host: _check(host, column, every_row, overlong),
        measure=measure,
        stands_alone=every_row,
    )


def _encoded(host: Host, row: dict[str, Any], column: str | None) -> tuple[Any, list[int], list[int]]:
    """The solution's prompt, and the tokens that follow it with their origins. No solution has no tokens."""
    solution = host.text.solution(row, column)
    if solution is None:
        return row["prompt"], [], []
    turns = host.data.format.turns(*solution)
    origins = [Origin.SUPERVISED if by_model else Origin.ENVIRONMENT for by_model, ids in turns for _ in ids]
    return solution.prompt, [token for _, ids in turns for token in ids], origins


def _with_solutions(
    pool: Pool, rows: jax.Array, context: Context, column: str | None
) -> tuple[Pool, jax.Array, jax.Array]:
    """Makes each solution its group's only rollout. Also returns the `[R]` written and too long."""
    host, (count, members, width) = context.host, pool.tokens.shape

    def read(rows: np.ndarray, prompt_id: np.ndarray, records: np.ndarray) -> tuple[np.ndarray, ...]:
        (length, moves), (tokens, origin) = np.zeros((2, count), int), np.zeros((2, count, width), int)
        for at, group in zip(np.flatnonzero(rows), host.groups(prompt_id[rows], records[rows]), strict=True):
            prompt, ids, origins = _encoded(host, group.row, column)
            length[at], moves[at] = len(ids), prompt != group.prompt
            tokens[at, : len(ids)], origin[at, : len(ids)] = ids[:width], origins[:width]
        return length, moves, tokens, origin

    like = (*[jnp.zeros(count, jnp.int32)] * 2, *[jnp.zeros((count, width), jnp.int32)] * 2)
    (length, moves, tokens, origin), failed = host.call(read, like, rows, pool.prompt_id, pool.records)
    # A conversation's earlier replies are trained too, so its prompt ends before the first.
    pool, moved, _ = host.rewrite_prompts(
        lambda groups: [host.text.solution(group.row, column).prompt for group in groups],
        pool.replace(failed=pool.failed | failed),
        (length > 0) & (moves > 0),
    )
    written = (length > 0) & (length <= width) & (moved | (moves == 0)) & ~pool.failed
    first = jnp.arange(members) == 0
    fields = {
        "wanted": 1,
        "status": jnp.where(first, Status.STOPPED, Status.EMPTY),
        "length": first * length[:, None],
        "budget": width,
        "tokens": first[:, None] * tokens[:, None],
        "origin": first[:, None] * origin[:, None],
        "behaviour_logprobs": 0,
        "version": context.version,
    }
    old = {name: getattr(pool, name) for name in fields}
    new = {name: jnp.asarray(value, old[name].dtype) for name, value in fields.items()}
    return pool.replace(**where_rows(written, new, old)), written, (length > 0) & ~written


def _check(host: Host, column: str | None, every_row: bool, overlong: str) -> None:
    lengths, where = [], f"the column {column!r}" if column else "a `completion` or `messages` column"
    for row in host.all_rows():
        named = f"The row with the prompt {row['prompt']!r:.80}"
        try:
            prompt, ids, _ = _encoded(host, row, column)
            lengths.append(len(ids))
            opening = 0 if prompt == row["prompt"] else len(host.data.format.encode(prompt))
            require(
                opening <= (host.max_prompt_tokens or math.inf),
                f"its conversation opens with {opening:,} tokens. Raise sampling.max_prompt_tokens.",
            )
        except UserError as error:
            raise UserError(f"{named}: {error}") from None
        require(
            lengths[-1] or not every_row,
            f"{named} has no solution in {where}. The columns are {', '.join(host.data.column_names)}. Name "
            "one in data.solution_column, or remove the row.",
        )
    solved, limit = np.count_nonzero(lengths), host.max_new_tokens
    require(
        solved,
        f"generate.supervise finds no solution in {where}. The columns are "
        f"{', '.join(host.data.column_names)}. Name one.",
    )
    if not every_row:
        _log.info(
            "%d of %d rows have a solution, and are trained on it without sampling.", solved, len(lengths)
        )
    if limit and (over := sum(length > limit for length in lengths)):
        problem = (
            f"{over:,} of {solved:,} solutions are longer than sampling.max_new_tokens ({limit:,}); the "
            f"longest has {max(lengths):,} tokens."
        )
        require(overlong == "drop" and 2 * over < solved, f"{problem} Raise it, or remove those rows.")
        _log.warning("%s They are dropped.", problem)
