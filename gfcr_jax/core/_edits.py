"""Checks the arguments of the pool's edits, and notes which edits a transform makes while it is traced."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from gfcr_jax.errors import UserError


@dataclasses.dataclass
class Edits:
    """What one call of a transform's `apply` did to the pool."""

    part: str
    methods: set[str] = dataclasses.field(default_factory=set)
    lacks_logprobs: bool = False
    """Whether it wrote tokens to train on, and gave no behaviour log-probs for them."""
    lacks_score: bool = False
    """Whether it appended rollouts, and gave no score for them."""
    gives_weights: bool = False
    """Whether it appended rollouts with a `weight` or a `valid` of their own."""


_current: contextvars.ContextVar[Edits] = contextvars.ContextVar("edits")


@contextlib.contextmanager
def recording(part: str) -> Iterator[Edits]:
    """Collects the edits that are made inside the block."""
    token = _current.set(Edits(part))
    try:
        yield _current.get()
    finally:
        _current.reset(token)


def note(method: str, **flags: bool) -> None:
    """Records the call, and raises those flags of `Edits` that are true."""
    edits = _current.get(Edits(""))
    edits.methods.add(method)
    vars(edits).update({name: True for name, is_raised in flags.items() if is_raised})


def misuse(method: str, problem: str) -> UserError:
    """An error that names the transform which is calling `method`."""
    edits = _current.get(None)
    return UserError(f"{f'In {edits.part}.apply, ' if edits else ''}{method}(...) {problem}")


def broadcast(method: str, name: str, value: Any, shape: tuple[int, ...], dtype: Any = None) -> jax.Array:
    """The argument `name` of `method` at its full shape: groups, then rollouts, then tokens."""
    try:
        return jnp.broadcast_to(jnp.asarray(value, dtype), shape)
    except (TypeError, ValueError):
        axes = " x ".join(("groups", "rollouts", "tokens")[: len(shape)])
        found = f"has the shape {value.shape}" if hasattr(value, "shape") else f"is {value!r:.60}"
        raise misuse(
            method, f"needs {name} of the shape {shape} ({axes}), but it {found}. Add or reduce an axis."
        ) from None
