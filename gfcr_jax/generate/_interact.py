"""Multi-turn episodes: an environment answers each of the model's turns."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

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
from gfcr_jax.environments import Episode, Episodes, declared
from gfcr_jax.errors import require
from gfcr_jax.generate._ranks import INTERACT, TURN_PAUSE

_OPENED = "interact/opened"  # [R] whether the text from the environment's reset is in the prompt
_ANSWERED = "interact/answered"  # [R, G] the rollout's length when the environment last answered it
_FLAGS = ("done", "lost", "errors", "timeouts", "at_turn_limit")


@recorded
def interact(
    environment: Callable[[], environments.Environment] | Sequence[Callable[..., Any]],
    *,
    max_turns: int = 5,
    timeout: float = 30.0,
    max_observation_tokens: int = 512,
    concurrency: int = 32,
    replayable: bool = True,
) -> Transform:
    """Gives each of the model's turns to an environment, and appends its observation, until it is done.

    Observations get no loss, and count against `sampling.max_new_tokens`. Rewards see the last turn.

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
    has_openings = not declared(make, "stateless", False)

    def new_episodes(host: Host) -> Episodes:
        return Episodes(
            make,
            host.data.format,
            host.tokenizer,
            max_turns=max_turns,
            timeout=timeout,
            max_observation_tokens=max_observation_tokens,
            concurrency=concurrency,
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

    def answer(
        host: Host, width: int, rollouts: list[Rollout], ids: np.ndarray, room: np.ndarray
    ) -> list[tuple]:
        # `room` is the tokens left in each budget, and -1 where the episode is over.
        live = dict(zip(ids[room >= 0].tolist(), room[room >= 0].tolist(), strict=True))
        asked = [Episode(each.id, each.row, each.prompt, each.turns, live[each.id]) for each in rollouts]
        results = []
        for each in episodes(host).advance(asked, live):
            tokens = each.tokens[:width]
            flags = [getattr(each, name) for name in _FLAGS]
            results.append((len(tokens), np.pad(tokens, (0, width - len(tokens))), each.total_reward, flags))
        return results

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

        awaits_answer = (pool.status == Status.STOPPED) & (pool.length > pool.columns[_ANSWERED])
        due = in_progress & awaits_answer & ~pool.failed
        decoding = in_progress & (pool.status == Status.RUNNING)
        room = jnp.where(due | decoding, jnp.maximum(pool.budget - pool.length, 0), -1)
        like = jnp.int32(0), jnp.zeros(width, jnp.int32), jnp.float32(0), jnp.zeros(len(_FLAGS), jnp.int32)
        (count, tokens, total, flags), pool = host.for_rollouts(
            functools.partial(answer, host, width), like, pool, due, pool.id, room, pinned=True
        )
        due &= ~pool.failed
        done, lost, errors, timeouts, at_turn_limit = jnp.unstack(flags, axis=-1)
        goes_on, earned = due & (done + lost == 0), pool.columns[ENVIRONMENT_REWARD]
        last_token = due[..., None] & (jnp.arange(width) == pool.length[..., None] - 1)
        columns = {
            ENVIRONMENT_REWARD: jnp.where(last_token, (total - earned.sum(axis=-1))[..., None], earned),
            _ANSWERED: jnp.where(due, pool.length, pool.columns[_ANSWERED]),
        }
        pool = pool.extend(goes_on, tokens, count, Origin.ENVIRONMENT).replace(
            status=jnp.where(goes_on, Status.RUNNING, pool.status), columns=pool.columns | columns
        )
        metrics = {
            "observations": goes_on.sum(),
            "observation_tokens": Mean.of(count, where=goes_on),
            "errors": errors.sum(),
            "timeouts": timeouts.sum(),
            "at_turn_limit": at_turn_limit.sum(),
        }
        return state, pool.abandon(lost.any(axis=1)), metrics

    def columns(spec: Spec) -> dict[str, Any]:
        return {
            _OPENED: False,
            _ANSWERED: np.zeros(spec.members, np.int32),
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
