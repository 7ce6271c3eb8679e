"""What an environment is, and what it answers."""

import dataclasses
import functools
from typing import Any, Protocol

from gfcr_jax.errors import UserError
from gfcr_jax.sandbox import TimeLimitError


@dataclasses.dataclass(frozen=True)
class Reply:
    """An environment's answer to one turn of the model."""

    observation: str | list[dict[str, Any]]
    """What the model reads next: a user message's text, or messages with the role "user" or "tool"."""
    reward: float = 0.0
    """Added to the episode's total."""
    done: bool = False
    """Ends the episode. The observation is then not shown."""


@dataclasses.dataclass(frozen=True)
class CountedReply(Reply):
    """A reply that counts its errors and timeouts, for the run's metrics."""

    errors: int = 0
    timeouts: int = 0


class Environment(Protocol):
    """One episode's world. Each rollout gets its own from a factory, such as the class itself.

    All of its methods are called from one thread, and any of them may be `async`.
    """

    def reset(self, row: dict[str, Any]) -> str | None:
        """Starts an episode. Any text returned is added to the prompt, and must depend on the row alone."""

    def step(self, action: str) -> Reply:
        """Answers the text of one model turn."""

    def close(self) -> None:
        """Releases whatever the episode holds."""


def declared(make: Any, name: str, default: Any) -> Any:
    """A factory's `schemas` or `stateless`, which `functools.partial` would hide."""
    while isinstance(make, functools.partial) and not hasattr(make, name):
        make = make.func
    return getattr(make, name, default)


class ToolError(Exception):
    """A tool's failure. Its message is the whole of what the model reads."""

    def __init__(self, message: str, *, timed_out: bool = False):
        super().__init__(message)
        self.timed_out = timed_out


def observe(error: BaseException) -> tuple[str, bool]:
    """Returns the observation for a failed call, and whether it timed out. A UserError is raised again."""
    if isinstance(error, UserError):
        raise error
    if isinstance(error, ToolError):
        return str(error), error.timed_out
    if isinstance(error, TimeLimitError):
        return f"Error: {error}", True
    return f"Error: {type(error).__name__}: {error}".removesuffix(": "), False
