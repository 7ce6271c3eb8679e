"""Stop strings as an automaton over tokens, so that a sequence ends on the device, at the very token.

Each string has a state for every number of its bytes that the turn so far ends with, and one for a turn with
no text yet. Tokens that move every state alike form a class, which keeps the tables small.
"""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.data import checked_stop
from gfcr_jax.engine._stop.token_bytes import TokenBytes, token_bytes

_log = logging.getLogger("gfcr_jax")
_TOKENS_AT_ONCE = 8192  # bounds the memory that a long string takes while the tables are built
_NO_TEXT = TokenBytes(b"", b"", hidden=True)


@dataclasses.dataclass(frozen=True, eq=False)
class StopStrings:
    """N strings with Q states in all, over V tokens in C classes. A sequence's `matched` is N states."""

    strings: tuple[str, ...]
    token_class: np.ndarray  # [V]
    next_state: np.ndarray  # [C, Q]
    completes: np.ndarray  # [C, Q] whether a string ends somewhere in the token
    blank: np.ndarray  # [N] the states of a turn with no text yet
    has_text: np.ndarray  # [V]
    window: int  # the last so many tokens with text decide the state, whatever came before them

    def step(self, matched: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`matched[..., N]` after one more of `tokens[...]`, and whether that token completes a string."""
        entry = jnp.asarray(self.token_class)[tokens][..., None], matched
        return jnp.asarray(self.next_state)[entry], jnp.asarray(self.completes)[entry].any(axis=-1)

    def steps(self, matched: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """What `step` returns after each of a few `tokens[S, K]` in turn: `[S, K, N]` and `[S, K]`."""
        states, completes = [], []
        for column in jnp.unstack(tokens, axis=1):
            matched, completed = self.step(matched, column)
            states.append(matched)
            completes.append(completed)
        return jnp.stack(states, axis=1), jnp.stack(completes, axis=1)

    def read(self, tokens: jax.Array, start: jax.Array, end: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`step` over the turns `tokens[..., start:end]`. Returns what it does for each one's last token."""
        counted = jnp.asarray(self.has_text)[tokens] & (jnp.arange(tokens.shape[-1]) < end[..., None])
        from_here_on = jax.lax.cumsum(counted.astype(jnp.int32), axis=counted.ndim - 1, reverse=True)
        start = jnp.maximum(start, (from_here_on > self.window).sum(axis=-1))

        def read_one(offset: jax.Array, last: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            at = start + offset
            token = jnp.take_along_axis(tokens, at[..., None], axis=-1, mode="clip")[..., 0]
            matched, completed = self.step(last[0], token)
            return jnp.where((at < end)[..., None], matched, last[0]), jnp.where(at < end, completed, last[1])

        blank = jnp.broadcast_to(self.blank, (*end.shape, len(self.blank))), jnp.zeros(end.shape, bool)
        return jax.lax.fori_loop(0, (end - start).max(), read_one, blank)

    def read_on_host(self, turn: np.ndarray) -> tuple[np.ndarray, bool]:
        """`read` for one turn, without JAX."""
        with_text = np.flatnonzero(self.has_text[turn])
        start = with_text[-self.window] if len(with_text) > self.window else 0
        before, matched, kind = self.blank, self.blank, None
        for kind in self.token_class[turn[start:]]:
            before, matched = matched, self.next_state[kind, matched]
        return matched, kind is not None and bool(self.completes[kind, before].any())


def stop_strings(strings: Sequence[str] | str | None, tokenizer: Any, vocab_size: int) -> StopStrings | None:
    """The automaton for `sampling.stop` over a model's `vocab_size` ids, or None if there are no strings.

    Strings are matched in the text that rewards read. That has no control tokens, so one of those counts only
    for a string that spells it out whole. Text that a transform forces into the turn can begin a string,
    but only a token of the model's completes one.
    """
    checked = checked_stop(strings)
    return _build(checked, tokenizer, vocab_size) if checked else None


@functools.lru_cache(maxsize=1)  # training and every evaluation set ask for the same one
def _build(strings: tuple[str, ...], tokenizer: Any, vocab_size: int) -> StopStrings:
    tokens = token_bytes(tokenizer)[:vocab_size]
    tokens += [_NO_TEXT] * (vocab_size - len(tokens))
    patterns = [string.encode() for string in strings]
    ends = np.cumsum([len(pattern) + 2 for pattern in patterns], dtype=np.int32)

    classes: dict[bytes, int] = {}
    token_class = []
    for first in range(0, vocab_size, _TOKENS_AT_ONCE):
        moves = [_token_moves(pattern, tokens[first : first + _TOKENS_AT_ONCE]) for pattern in patterns]
        token_class += [classes.setdefault(row.tobytes(), len(classes)) for row in np.hstack(moves)]
    table = np.frombuffer(b"".join(classes), np.int32).reshape(len(classes), -1, 2)

    for string, own in zip(strings, np.split(table, ends[:-1], axis=1), strict=True):
        if not _can_complete(own):
            _log.warning("The model's tokens cannot spell the stop string %r, so it stops nothing.", string)
    sizes = np.diff(ends, prepend=np.int32(0))
    return StopStrings(
        strings=strings,
        token_class=np.array(token_class, np.int32),
        next_state=table[..., 0] + np.repeat(ends - sizes, sizes),
        completes=table[..., 1] > 0,
        blank=ends - 1,
        has_text=np.array([not token.hidden for token in tokens]),
        window=max(map(len, patterns)) + 1,  # the first is read as a text's start, where it may lose a space
    )


def _token_moves(pattern: bytes, tokens: Sequence[TokenBytes]) -> np.ndarray:
    """[tokens, states, 2] The next state, and whether the pattern was completed. The last state is blank."""
    by_byte, states = _byte_moves(pattern), np.arange(len(pattern) + 2, dtype=np.int32)
    moves = np.hstack(
        [
            _follow(by_byte, states[:-1], [token.later for token in tokens]),
            _follow(by_byte, states[:1], [token.first for token in tokens]),
        ]
    )
    unseen = [token.hidden and not (token.first and token.first in pattern) for token in tokens]
    moves[np.array(unseen)] = np.stack([states, np.zeros_like(states)], axis=-1)
    return moves


def _byte_moves(pattern: bytes) -> np.ndarray:
    """[len + 1, 256] Knuth, Morris and Pratt's automaton: the bytes matched, after one more byte."""
    table, fallback = np.zeros((len(pattern) + 1, 256), np.int32), 0
    for state, byte in enumerate(pattern):
        table[state], fallback = table[fallback], table[fallback, byte]
        table[state, byte] = state + 1
    table[-1] = table[fallback]
    return table


def _follow(by_byte: np.ndarray, states: np.ndarray, texts: Sequence[bytes]) -> np.ndarray:
    """[texts, states, 2] Where each text leads from each state, and whether it passes the last state."""
    lengths, flat = np.array(list(map(len, texts))), np.frombuffer(b"".join(texts), np.uint8)
    starts = np.cumsum(lengths) - lengths
    reached = np.tile(states, (len(texts), 1))
    completed = np.zeros(reached.shape, bool)
    for offset in range(lengths.max()):
        longer = np.flatnonzero(lengths > offset)
        reached[longer] = by_byte[reached[longer], flat[starts[longer] + offset, None]]
        completed[longer] |= reached[longer] == len(by_byte) - 1
    return np.stack([reached, completed], axis=-1)


def _can_complete(moves: np.ndarray) -> bool:
    """Whether any tokens complete a string, given its `[C, states, 2]` moves."""
    reachable, count = np.array([moves.shape[1] - 1]), 0
    while len(reachable) > count:
        reachable, count = np.union1d(reachable, moves[:, reachable, 0]), len(reachable)
    return bool(moves[:, reachable, 1].any())
