"""What an environment is, and what it answers."""

import dataclasses
import functools
from typing import Any, Protocol

from gfcr_jax.errors import is_positive_number, require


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
    """A reply that says how much went wrong on the way to it, for the run's metrics."""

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
        """Lets go of whatever the episode holds."""


def declared(make: Any, name: str, default: Any) -> Any:
    """A factory's `schemas` or `stateless`, which `functools.partial` would hide."""
    while isinstance(make, functools.partial) and not hasattr(make, name):
        make = make.func
    return getattr(make, name, default)


def error_text(error: BaseException) -> str:
    """The observation for an exception."""
    return f"Error: {type(error).__name__}: {error}".removesuffix(": ")


def timeout_text(seconds: float) -> str:
    """The observation for a call that did not return."""
    return f"Error: no result within {seconds:g} s"


def require_positive(owner: str, **options: Any) -> None:
    """Checks that each named argument of `owner` is a finite number above zero."""
    for name, value in options.items():
        require(is_positive_number(value), f"{owner}: {name} must be a number above 0, not {value!r}.")
