"""The engine's static sizes: its page pool, and the shapes of its passes."""

import dataclasses
from typing import Any, NamedTuple

from gfcr_jax.attention import PassShape

_TAIL_RATIO = 4  # a round's last rollouts get a pass this many times narrower
_FULL = 7 / 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tuning:
    """What suits a kind of device."""

    page_size: int
    """Tokens in a page."""
    burst: int
    """Passes between two plans. A slot that frees up during a burst idles until its end."""
    chunk_tokens: int
    """The width of a pass that prefills, unless a shard has more slots than that."""
    chunks: int
    """The most sequences that such a pass prefills."""
    free_tokens: int
    """A pass of so many tokens is bound by reading the weights, and costs little more than one of a few."""


class Pass(NamedTuple):
    """One compiled form of a pass, for one shard."""

    seats: int
    shape: PassShape


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizes:
    groups: int
    members: int
    max_prompt_tokens: int
    max_length: int
    """The longest prompt plus the longest response."""
    slots: int
    """The most sequences that decode at once, on all shards together."""
    tuning: Tuning
    shards: int = 1
    page_limit: int | None = None
    """The most pages that a shard has room for."""
    holder_limit: int | None = None
    """The same for the states of a model with recurrent layers."""
    reuse_kv: bool = False
    """Whether ended sequences keep their pages, for forks and later turns."""

    @property
    def sequences(self) -> int:
        return self.groups * self.members

    @property
    def seats(self) -> int:
        """A shard's slots."""
        return self.slots // self.shards

    @property
    def table_width(self) -> int:
        """Pages in a sequence of full length, whose last token is never an input."""
        return -(-(self.max_length - 1) // self.tuning.page_size)

    @property
    def least_pages(self) -> int:
        """With these the oldest sequence always advances. One is for copying a page that it shares."""
        return self.table_width + 1

    @property
    def pages(self) -> int:
        """A shard's pages: the most that it could use, or as many as it has room for."""
        # Members that wait for a slot hold their group's prompt.
        prompts = self.groups * -(-self.max_prompt_tokens // self.tuning.page_size) if self.members > 1 else 1
        useful = self._with_kv * self.table_width + prompts
        return useful if self.page_limit is None else min(useful, self.page_limit)

    @property
    def holders(self) -> int:
        """A shard's recurrent states, likewise."""
        useful = self._with_kv + (self.groups if self.members > 1 else 1)
        return useful if self.holder_limit is None else min(useful, self.holder_limit)

    @property
    def _with_kv(self) -> int:
        """The sequences on a shard that may have KV of their own."""
        return max(-(-self.sequences // self.shards) if self.reuse_kv else 0, self.seats)

    def has_idle_slots(self, running: Any) -> Any:
        """Whether so many running sequences leave enough slots idle to be worth a new round."""
        return running < _FULL * self.slots

    def passes(self) -> list[Pass]:
        """From the narrowest to the widest. Only the last prefills."""
        longest_prompts = self.groups * self.max_prompt_tokens
        widest = max(self.seats, min(self.tuning.chunk_tokens, max(longest_prompts, self.max_length)))
        tail = self.seats // _TAIL_RATIO
        widths = [tail] * (2 * tail >= self.tuning.free_tokens) + [self.seats] * (2 * self.seats <= widest)
        narrow = [Pass(tokens, PassShape(tokens=tokens, width=1, chunks=0)) for tokens in widths]
        return [
            *narrow,
            Pass(self.seats, PassShape(tokens=widest, width=1, chunks=min(self.tuning.chunks, self.seats))),
        ]

    def drafting_pass(self, drafts: int) -> Pass:
        """The pass that checks drafts. It is no wider than one that would run anyway, so it seats only a few.

        This is TLT's rule: https://arxiv.org/abs/2511.16665
        """
        tokens = max(self.tuning.free_tokens, self.seats // _TAIL_RATIO)
        seats = min(max(tokens // (drafts + 1), 1), self.seats)
        return Pass(seats, PassShape(tokens=seats * (drafts + 1), width=drafts + 1, chunks=0))
