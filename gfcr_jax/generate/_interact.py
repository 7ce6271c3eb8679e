"""Multi-turn episodes: an environment answers each of the model's turns."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from gfcr_jax import environments
from gfcr_jax.core import (
    ENVIRONMENT_REWARD,
    Context,
    Group,
    Host,
    Mean,
    Metrics,
    Needs,
    Origin,
    Pool,
    Rollout,
    Spec,
    Status,
    Transform,
    recorded,
)
from gfcr_jax.environments import Episode, Episodes, Permits, declared
from gfcr_jax.errors import require
from gfcr_jax.generate._ranks import INTERACT, TURN_PAUSE

_OPENED = "interact/opened"  # [R] whether the text from the environment's reset is in the prompt
_ANSWERED = "interact/answered"  # [R, G] the rollout's length when the environment last answered it
_WAITED = "interact/waited"  # [R, G] tokens that others have gained since its turn was submitted, or -1
_SAMPLED = "interact/sampled"  # [R, G] the rollout's sampled tokens at the last pause
_FLAGS = ("done", "lost", "errors", "timeouts", "at_turn_limit")
# Two pauses' calls then run at once, which halves the wait for them however fast the device is.
_DEFAULT_LAG = 2 * TURN_PAUSE


@recorded
def interact(
    environment: Callable[[], environments.Environment] | Sequence[Callable[..., Any]],
    *,
    max_turns: int = 5,
    timeout: float = 30.0,
    max_observation_tokens: int = 512,
    concurrency: int = 32,
    replayable: bool = True,
    collect: int | Literal["auto", "ready"] = "auto",
) -> Transform:
    """Gives each of the model's turns to an environment, and appends its observation, until it is done.

    Observations get no loss, and count against `sampling.max_new_tokens`. Rewards see the last turn.
    A rollout that awaits its observation holds no slot, and the others decode meanwhile.

    Paper: This library's own design.

    Args:
        environment: A function that makes an `Environment` for one episode, or a list of tools. The result
            of another `interact` is returned unchanged, so `config.environment` can hold one.
        max_turns: The most turns that the model takes.
        timeout: Seconds for one step. A step that takes longer, or raises, becomes an observation.
        max_observation_tokens: Longer observations are cut.
        concurrency: The most steps that run at once in a process.
        replayable: Whether an environment may be rebuilt by replaying its actions, after a resume or for a
            fork. If not, or if it then answers differently, the group is dropped and counted.
        collect: When an observation is appended. With a number, it is once other rollouts have gained so
            many tokens, or have none to decode. The step then waits for it, so runs repeat exactly. With
            "ready" it is at the first pause after it arrives, so runs depend on timing. "auto" is 128, or
            "ready" if the environment is not `replayable`.

    The tools that every prompt will show, and the observation that follows a call:

    >>> import gfcr_jax as gfcr
    >>> tools = gfcr.environments.tools([gfcr.environments.calculator])
    >>> [schema["function"]["name"] for schema in gfcr.generate.interact(tools).tools]
    ['calculator']
    >>> episode = tools()
    >>> episode.reset({"prompt": "What is 6 times 7?"})
    >>> turn = '<tool_call>{"name": "calculator", "arguments": {"expression": "6 * 7"}}</tool_call>'
    >>> episode.step(turn).observation[0]["content"]
    '42'
    >>> episode.close()
    """
    if isinstance(environment, Transform) and environment.phase == "generate":
        return environment
    make: Any = environments.tools(environment) if isinstance(environment, list | tuple) else environment
    require(
        callable(make),
        "An environment is given as a list of tools, or as a class or function that makes one for each "
        f"episode, not as {make!r}.",
    )
    require(
        min(max_turns, max_observation_tokens, concurrency) >= 1 and timeout > 0,
        "generate.interact: max_turns, max_observation_tokens and concurrency must be at least 1, and "
        "timeout above 0.",
    )
    require(
        collect in ("auto", "ready") or (type(collect) is int and collect >= 0),
        f"generate.interact: collect must be a number of tokens, 'ready' or 'auto', not {collect!r}.",
    )
    takes_ready = collect == "ready" or (collect == "auto" and not replayable)
    lag = collect if isinstance(collect, int) else _DEFAULT_LAG
    permits = Permits(concurrency)  # shared with evaluation, which may start while a step's calls still run
    has_openings = not declared(make, "stateless", False)

    def new_episodes(host: Host) -> Episodes:
        return Episodes(
            make,
            host.data.format,
            host.tokenizer,
            max_turns=max_turns,
            timeout=timeout,
            max_observation_tokens=max_observation_tokens,
            permits=permits,
            replayable=replayable,
            read_action=host.text.action,
        )

    def episodes(host: Host) -> Episodes:
        return host.keep("interact", functools.partial(new_episodes, host))

    def opened(host: Host, limit: int, groups: list[Group]) -> list[Any]:
        def with_opening(group: Group, text: str) -> Any:
            # The opening is part of the task, so a hint is left out if both do not fit.
            for base in (group.prompt, group.row["prompt"]):
                prompt = host.data.format.with_text(base, text)
                if (length := len(host.data.format.encode(prompt))) <= limit:
                    return prompt
            require(
                group.is_task,  # a proposed task that is too long is discarded, and is no error
                f"With the text from the environment's reset, a prompt has {length:,} tokens. Raise "
                "sampling.max_prompt_tokens.",
            )
            return prompt

        texts = episodes(host).openings([group.row for group in groups])
        return [
            with_opening(group, text) if text else None for group, text in zip(groups, texts, strict=True)
        ]

    def exchange(
        host: Host, width: int, rollouts: list[Rollout], live: np.ndarray, *tables: np.ndarray
    ) -> list[tuple]:
        """Submits the new turns, and collects some answers. A result starts with whether it is one."""
        ids, asked_before, due, is_idle = tables
        asked = [
            Episode(
                each.id, each.row, each.prompt, each.turns, width - len(each.tokens), asked_before[each.place]
            )
            for each in rollouts
        ]
        running = episodes(host)
        running.submit(asked, ids[live].tolist())
        keys = [each.id for each in rollouts if due[each.place]]
        if takes_ready:
            keys = running.answered(keys, at_least_one=bool(is_idle))
        results = {each.id: (0, 0, np.zeros(width), 0.0, [0] * len(_FLAGS)) for each in rollouts}
        for key, answer in zip(keys, running.collect(keys), strict=True):
            count, flags = len(answer.tokens), [getattr(answer, name) for name in _FLAGS]
            results[key] = 1, count, np.pad(answer.tokens, (0, width - count)), answer.total_reward, flags
        return list(results.values())

    def apply(state: tuple, pool: Pool, context: Context) -> tuple[tuple, Pool, Metrics]:
        host, spec, width = context.host, context.spec, context.spec.max_new_tokens
        in_progress = pool.running[:, None] & pool.fresh & ~pool.scored
        if has_openings:
            new = in_progress.any(axis=1) & ~pool.columns[_OPENED]
            pool, _, overlong = host.rewrite_prompts(
                functools.partial(opened, host, spec.max_prompt_tokens), pool, new
            )
            pool = pool.abandon(overlong).replace(
                columns=pool.columns | {_OPENED: pool.columns[_OPENED] | (new & ~pool.failed)}
            )

        in_progress &= pool.running[:, None] & ~pool.failed
        new = in_progress & (pool.status == Status.STOPPED) & (pool.length > pool.columns[_ANSWERED])
        waiting = new | (in_progress & (pool.status == Status.WAITING))
        pool = pool.replace(status=jnp.where(new, Status.WAITING, pool.status))

        sampled = (pool.token_mask & (pool.origin == Origin.SAMPLED)).sum(axis=-1)
        gained = jnp.maximum(sampled - pool.columns[_SAMPLED], 0)
        asked_before = waiting & (pool.columns[_WAITED] >= 0)
        waited = jnp.where(asked_before, pool.columns[_WAITED] + gained.max(), jnp.where(waiting, 0, -1))
        is_idle = pool.can_only_wait(spec)
        # An idle device takes only the oldest answers, so that it decodes them while the others arrive.
        due = waiting & (takes_ready | (waited >= lag) | (is_idle & (waited == waited.max())))

        number = jnp.int32(0)
        like = number, number, jnp.zeros(width, jnp.int32), jnp.float32(0), jnp.zeros(len(_FLAGS), jnp.int32)
        (collected, count, tokens, total, flags), pool = host.for_rollouts(
            functools.partial(exchange, host, width),
            *(like, pool, new | due, in_progress & pool.unfinished, pool.id, asked_before, due, is_idle),
            pinned=True,
        )
        answered = (collected > 0) & ~pool.failed
        done, lost, errors, timeouts, at_turn_limit = jnp.unstack(flags, axis=-1)
        goes_on = answered & (done + lost == 0) & (pool.length + count < pool.budget)
        earned = pool.columns[ENVIRONMENT_REWARD]
        last_token = answered[..., None] & (jnp.arange(width) == pool.length[..., None] - 1)
        columns = {
            ENVIRONMENT_REWARD: jnp.where(last_token, (total - earned.sum(axis=-1))[..., None], earned),
            _ANSWERED: jnp.where(answered, pool.length, pool.columns[_ANSWERED]),
            _WAITED: jnp.where(pool.failed, pool.columns[_WAITED], jnp.where(answered, -1, waited)),
            _SAMPLED: sampled,
        }
        status = jnp.where(goes_on, Status.RUNNING, jnp.where(answered, Status.STOPPED, pool.status))
        pool = pool.extend(goes_on, tokens, count, Origin.ENVIRONMENT).replace(
            status=status, columns=pool.columns | columns
        )
        metrics = {
            "observations": goes_on.sum(),
            "observation_tokens": Mean.of(count, where=goes_on),
            "errors": errors.sum(),
            "timeouts": timeouts.sum(),
            "at_turn_limit": at_turn_limit.sum(),
            "overlapped_tokens": jnp.where(asked_before.any(), gained.sum(), 0),
        }
        return state, pool.abandon(lost.any(axis=1)), metrics

    def columns(spec: Spec) -> dict[str, Any]:
        return {
            _OPENED: False,
            _ANSWERED: np.zeros(spec.members, np.int32),
            _WAITED: np.full(spec.members, -1, np.int32),
            _SAMPLED: np.zeros(spec.members, np.int32),
            ENVIRONMENT_REWARD: np.zeros((spec.members, spec.max_new_tokens), np.float32),
        }

    def check(host: Host) -> None:
        trial = new_episodes(host)
        try:
            trial.openings(host.data.rows([0]))
        finally:
            trial.close()

    return Transform(
        name="interact",
        phase="generate",
        rank=INTERACT,
        in_evaluation=True,
        tools=declared(make, "schemas", ()),
        needs=lambda spec: Needs(pause_every=TURN_PAUSE, reuse_kv=True, own_prompts=has_openings),
        columns=columns,
        apply=apply,
        check=check,
    )
