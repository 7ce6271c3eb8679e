"""Guidance as a further turn: plan first, or reflect and retry."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from gfcr_jax.core import (
    Context,
    Metrics,
    Needs,
    Origin,
    Pool,
    Rollout,
    Spec,
    Status,
    Strength,
    Transform,
    chooser,
    help_in_prompt,
    recorded,
)
from gfcr_jax.errors import require
from gfcr_jax.generate._ranks import PLAN, REFLECT, TURN_PAUSE
from gfcr_jax.rewards import Scorer

_UNDECIDED, _UNGUIDED, _GUIDED = range(3)


@recorded
def plan_first(
    ask: str = "First write a short plan, and do not solve the task yet.",
    then: str = "Now follow your plan, and give the answer.",
    *,
    strength: Strength = "adaptive",
) -> Transform:
    """Asks the model for a plan in one turn, and for the answer in a second.

    Both of the model's turns are trained, and only the last is verified.

    Paper: This library's own design.

    Args:
        ask: Text added to the end of the prompt.
        then: The user's reply to the plan.
        strength: As for `few_shot`.

    In a scripted run, the token 7 stands for the reply:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> plan = gfcr.generate.plan_first("Plan first.", strength=1.0)
    >>> run = ScriptedRun(plan, outcomes=[[1]], lengths=2)
    >>> batch, _ = run.step()
    >>> (rollout,) = run.host.rollouts(batch, batch.fresh)
    >>> rollout.prompt, rollout.turns
    ('p0 Plan first.', [('model', [1, 1]), ('guidance', [7]), ('model', [1])])
    """
    require(isinstance(ask, str) and ask, f"generate.plan_first: ask must be some text, not {ask!r}.")
    return _follow_up("plan_first", PLAN, strength, then, ask=ask)


@recorded
def reflect(
    text: str = "Look for mistakes in your answer, and then answer again.",
    *,
    unless: Any = None,
    strength: Strength = "adaptive",
) -> Transform:
    """Replies once to the model's answer, so that it can try again.

    Both attempts are trained, and only the last is verified.

    Paper: This library's own design.

    Args:
        text: The user's reply.
        unless: A reward, such as "math". An answer that earns 1 or more from it gets no reply.
        strength: As for `few_shot`.

    Only the wrong answer gets the reply, which is the token 7 in a scripted run:

    >>> import gfcr_jax as gfcr
    >>> from gfcr_jax.testing import ScriptedRun
    >>> def is_right(completions, **columns):
    ...     return [float(text == "1 1") for text in completions]
    >>> run = ScriptedRun(gfcr.generate.reflect(unless=is_right, strength=1.0), outcomes=[[1, 0]], lengths=2)
    >>> batch, _ = run.step()
    >>> [rollout.turns for rollout in run.host.rollouts(batch, batch.fresh)]
    [[('model', [1, 1])], [('model', [2, 2]), ('guidance', [7]), ('model', [2])]]
    """
    scorer = None if unless is None else Scorer(unless)
    transform = _follow_up("reflect", REFLECT, strength, text, unless=scorer)
    if scorer is None:
        return transform
    return dataclasses.replace(transform, check=lambda host: scorer.check(host.data.column_names, ()))


def _follow_up(
    name: str, rank: int, strength: Strength, text: str, *, ask: str = "", unless: Scorer | None = None
) -> Transform:
    require(isinstance(text, str) and text, f"generate.{name}: the turn must be some text, not {text!r}.")
    choose = chooser(f"generate.{name}", strength)
    # Two columns: whether each group is guided, and which turns were already considered for a reply.
    choice, handled = f"{name}/choice", f"{name}/handled"

    def choose_groups(pool: Pool, context: Context) -> tuple[Pool, Metrics]:
        new = pool.running & (pool.columns[choice] == _UNDECIDED)
        guided = new & choose(pool, context)
        if ask:
            with_text = context.host.data.format.with_text
            pool, guided, metrics = help_in_prompt(
                lambda groups: [with_text(group.prompt, ask) for group in groups], pool, guided, context
            )
        else:
            pool, metrics = pool.replace(assisted=pool.assisted | guided[:, None]), {"groups": guided.sum()}
        chosen = jnp.where(new & ~pool.failed, jnp.where(guided, _GUIDED, _UNGUIDED), pool.columns[choice])
        return pool.replace(columns=pool.columns | {choice: chosen}), metrics

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        host, width = context.host, context.spec.max_new_tokens

        def replies(rollouts: list[Rollout], step: np.ndarray) -> list[tuple[int, np.ndarray]]:
            """The length and the padded tokens of each reply. An answer that is good enough gets none."""
            scores = (
                unless.rollouts(host, rollouts, int(step), context.spec.steps).values[:, 0]
                if unless
                else np.zeros(len(rollouts))
            )
            message = [{"role": "user", "content": text}]
            turns: list[list[int]] = [
                []
                if score >= 1
                else host.data.format.next_turn(each.prompt, message, each.tokens[-1])[:width]
                for each, score in zip(rollouts, scores, strict=True)
            ]
            return [(len(turn), np.pad(turn, (0, width - len(turn)))) for turn in turns]

        pool, metrics = choose_groups(pool, context)
        guided = pool.running & (pool.columns[choice] == _GUIDED)
        ended = (pool.status == Status.STOPPED) & (pool.length > 0)
        due = guided[:, None] & ended & ~pool.columns[handled].any(axis=-1) & ~pool.scored & ~pool.failed
        (count, tokens), pool = host.for_rollouts(
            replies, (jnp.int32(0), jnp.zeros(width, jnp.int32)), pool, due, context.step
        )
        due &= ~pool.failed
        spoken = due & (count > 0) & (pool.length + count < pool.budget)
        # The mark is on the turn's last token, so a fork inherits it only if it copies the whole turn.
        last_token = jnp.arange(width) == pool.length[..., None] - 1
        marks = pool.columns[handled] | (due[..., None] & last_token)
        pool = pool.extend(spoken, tokens, count, Origin.GUIDANCE).replace(
            status=jnp.where(spoken, Status.RUNNING, pool.status), columns=pool.columns | {handled: marks}
        )
        return state, pool, metrics | {"turns": spoken.sum(), "no_room": (due & (count > 0) & ~spoken).sum()}

    def columns(spec: Spec) -> dict[str, Any]:
        return {choice: np.int32(_UNDECIDED), handled: np.zeros((spec.members, spec.max_new_tokens), bool)}

    return Transform(
        name=name,
        phase="generate",
        rank=rank,
        needs=lambda spec: Needs(pause_every=TURN_PAUSE, reuse_kv=True, own_prompts=bool(ask)),
        columns=columns,
        apply=apply,
    )
