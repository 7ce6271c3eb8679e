"""Turns what a user wrote for a reward into a `Reward`."""

from typing import Any

from gfcr_jax.errors import UserError, require
from gfcr_jax.rewards._code.reward import code
from gfcr_jax.rewards._function import DEFAULT_TIMEOUT, FunctionReward
from gfcr_jax.rewards._math.reward import math
from gfcr_jax.rewards._relative import relative_accuracy
from gfcr_jax.rewards._reward import Reward
from gfcr_jax.rewards._sql.reward import sql
from gfcr_jax.rewards._steps import key_steps, structure

_NEED_AN_ARGUMENT = {
    "format_gate": 'rewards.format_gate("math")',
    "judge": "rewards.judge(my_judge)",
    "map_bonus": "rewards.map_bonus(rewards.relative_accuracy())",
}
_FACTORIES = (math, code, sql, key_steps, structure, relative_accuracy)


def environment(environment_rewards: list[float | None]) -> list[float | None]:
    """The sum of the rewards that the environment gave in each episode."""
    require(
        None not in environment_rewards,
        "The reward 'environment' needs an environment, whose rewards it adds up. Set config.environment.",
    )
    return environment_rewards


def as_reward(reward: Any, timeout: float | None = DEFAULT_TIMEOUT) -> Reward:
    """Accepts a built-in's name, its factory (called or not), or a function with TRL's signature."""
    if isinstance(reward, Reward):
        return reward if timeout == DEFAULT_TIMEOUT else reward.with_timeout(timeout)
    by_name = {"math": math, "code": code, "sql": sql, "environment": environment}
    reward = by_name.get(reward, reward) if isinstance(reward, str) else reward
    if not callable(reward):
        raise UserError(f"{reward!r:.80} is not a reward. Give a function, or one of: {', '.join(by_name)}.")
    if any(reward is factory for factory in _FACTORIES):
        return reward()
    if isinstance(reward, type):
        raise UserError(f"The reward {reward.__name__} is a class. Give an instance: {reward.__name__}().")
    name = getattr(reward, "__name__", "")
    if name in _NEED_AN_ARGUMENT and reward.__module__.startswith("gfcr_jax.rewards."):
        raise UserError(f"rewards.{name} builds a reward, so call it first: {_NEED_AN_ARGUMENT[name]}.")
    return FunctionReward(reward, timeout)
