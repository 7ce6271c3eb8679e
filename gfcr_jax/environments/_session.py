"""One running environment, with a time limit on each call and a check of each result."""

import copy
import logging
import math
import numbers
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from gfcr_jax.data import media_in_message
from gfcr_jax.environments._protocol import CountedReply, Environment, Reply, error_text, timeout_text
from gfcr_jax.environments._threads import Clock, Lane, start
from gfcr_jax.errors import UserError, require

# Tools share the step's clock, and need a moment after it runs out to report the calls that did finish.
_GRACE_SECONDS = 0.25
_LOG = logging.getLogger("gfcr_jax")


class Session:
    """Makes an environment and resets it. Whoever makes a session closes it.

    Attributes:
        opening: What `reset` returned.
    """

    def __init__(
        self, make: Callable[[], Environment], row: dict[str, Any], timeout: float, failure_role: str
    ):
        self._timeout = timeout
        self._failure_role = failure_role
        self._lane = Lane()
        self._running: Future[Any] | None = None
        self._environment: Any = None
        try:
            self._environment = _checked_environment(self._set_up("factory", make))
            # A copy, so that an environment may change its row.
            self.opening: str | None = self._set_up("reset", self._environment.reset, copy.deepcopy(row))
            require(
                isinstance(self.opening, str | None),
                f"The environment's reset returned {self.opening!r:.80}. Return text or None.",
            )
        except BaseException:
            self.close()
            raise

    @property
    def has_tools(self) -> bool:
        """Whether the environment's `schemas` describe tools, and not, say, its tables."""
        schemas = getattr(self._environment, "schemas", ())
        return isinstance(schemas, list | tuple) and any(
            isinstance(each, Mapping) and "function" in each for each in schemas
        )

    def step(self, action: str) -> CountedReply:
        """Returns the reply with its observation as messages. An exception or a hang is an observation."""
        clock = Clock(self._timeout)
        future = self._call(clock, self._environment.step, action)
        error = future.exception() if future else None
        if future is None or (isinstance(error, TimeoutError) and clock.remaining() <= 0):
            return CountedReply(
                [{"role": self._failure_role, "content": timeout_text(self._timeout)}], timeouts=1
            )
        if isinstance(error, UserError):
            raise error
        if error is not None:
            return CountedReply([{"role": self._failure_role, "content": error_text(error)}], errors=1)
        return _checked_reply(future.result())

    def close(self) -> None:
        """Never raises: the episode's result stands whatever happens here."""
        environment, self._environment = self._environment, None
        if environment is not None:
            clock = Clock(self._timeout)
            # A hung call holds the lane, and closing from outside it may be what sets it free.
            is_hung = self._running is not None and not self._running.done()
            future = (start if is_hung else self._lane.submit)(clock, environment.close)
            if not clock.wait(future):
                _LOG.warning("An environment's close did not return within %g s.", self._timeout)
            elif error := future.exception():
                _LOG.warning("An environment's close raised %s: %s", type(error).__name__, error)
        self._lane.finish()

    def _call(self, clock: Clock, function: Callable[..., Any], *arguments: Any) -> Future[Any] | None:
        """Returns the finished call, or None if it is late."""
        future = self._lane.submit(clock, function, *arguments)
        if clock.wait(future, _GRACE_SECONDS):
            return future
        if not future.cancel():  # One that is still queued behind a hung call never starts.
            self._running = future
        return None

    def _set_up(self, what: str, function: Callable[..., Any], *arguments: Any) -> Any:
        future = self._call(Clock(self._timeout), function, *arguments)
        if future is None:
            raise UserError(
                f"The environment's {what} did not return within {self._timeout:g} s. Make it quicker, or "
                "raise the limit with gfcr.generate.interact(..., timeout=...)."
            )
        error = future.exception()
        if error is None:
            return future.result()
        if isinstance(error, UserError):
            raise error
        fix = "It must work for every row of the data." if arguments else "It must work with no arguments."
        raise UserError(f"The environment's {what} raised {type(error).__name__}: {error}. {fix}") from error


def _checked_environment(environment: Any) -> Environment:
    require(
        not getattr(environment, "stateless", False) or hasattr(environment, "step"),
        "The environment's factory returned another factory. Call it first, as in code_repair().",
    )
    missing = [name for name in ("reset", "step", "close") if not callable(getattr(environment, name, None))]
    require(
        not missing,
        f"The environment's factory returned {environment!r:.80}, which has no {' or '.join(missing)}. "
        "Return an object with reset(row), step(action) and close(), or give tool functions in a list.",
    )
    return environment


def _checked_reply(reply: Any) -> CountedReply:
    require(
        isinstance(reply, Reply),
        f"The environment's step returned {reply!r:.80}. "
        "Return gfcr.environments.Reply(observation, reward, done).",
    )
    reward = reply.reward.item() if getattr(reply.reward, "shape", None) == () else reply.reward
    require(
        isinstance(reward, numbers.Real) and math.isfinite(reward),
        f"The environment's step gave the reward {reward!r:.80}. Give a finite number.",
    )
    observation = "" if reply.done else reply.observation
    messages = [{"role": "user", "content": observation}] if isinstance(observation, str) else observation
    require(
        isinstance(messages, list | tuple) and messages and all(map(_is_message, messages)),
        f"The environment's step gave the observation {observation!r:.80}. Give text, or a list of messages "
        'with the "role" "user" or "tool" and text as "content".',
    )
    kind = next(filter(None, map(media_in_message, messages)), None)
    require(not kind, f"The environment's step gave {kind}, and the model reads only text. Give text alone.")
    counts = (reply.errors, reply.timeouts) if isinstance(reply, CountedReply) else ()
    return CountedReply([dict(message) for message in messages], float(reward), bool(reply.done), *counts)


def _is_message(message: Any) -> bool:
    return (
        isinstance(message, Mapping)
        and message.get("role") in ("user", "tool")
        and isinstance(message.get("content"), str)
    )
