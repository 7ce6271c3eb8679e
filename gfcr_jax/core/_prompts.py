"""Prompts on the device: the data's table, and the prompts that a run makes for itself."""

import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from gfcr_jax.core._spec import Spec

# Room for a task's row and a rewritten prompt together, at about six bytes a token each.
_RECORD_WORDS_PER_TOKEN = 3
_RECORD_SPARE_WORDS = 512


class OwnPrompts(struct.PyTreeNode):
    """Prompts that are not the data's. They carry their text, so a checkpoint needs nothing from the host."""

    tokens: jax.Array  # [n, P]
    length: jax.Array  # [n] 0 where there is none
    record: jax.Array  # [n, words] JSON: a proposed task's "row", and the "prompt" once it is rewritten

    @classmethod
    def empty(cls, count: int, spec: Spec) -> "OwnPrompts":
        words = _RECORD_WORDS_PER_TOKEN * spec.max_prompt_tokens + _RECORD_SPARE_WORDS
        shapes = (count, spec.max_prompt_tokens), (count,), (count, words)
        return cls(*(jnp.zeros(shape, jnp.int32) for shape in shapes))

    def __getitem__(self, index: Any) -> "OwnPrompts":
        return jax.tree.map(lambda column: column[index], self)

    def token_at(self, index: jax.Array, position: jax.Array) -> jax.Array:
        """The token of prompt `index` at `position`, or 0 past its end. The arguments broadcast."""
        return self.tokens.at[index, position].get(mode="clip") * (position < self.length[index])


class Tasks(struct.PyTreeNode):
    """The end of the prompt table, which a run fills itself. Task k has the id `first_id` + k."""

    prompts: OwnPrompts  # [K]
    count: jax.Array  # [] filled so far; a task is never replaced, since transforms remember it by its id
    first_id: int = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, spec: Spec) -> "Tasks":
        return cls(OwnPrompts.empty(spec.needs.tasks, spec), jnp.zeros((), jnp.int32), spec.data_prompts)

    def row(self, prompt_id: int) -> dict[str, Any]:
        """Outside the step, a task's row of data."""
        return read_record(self.prompts.record[prompt_id - self.first_id])["row"]


class PromptTable(struct.PyTreeNode):
    """The data's tokenised prompts, end to end, so that memory follows their tokens and not the longest."""

    tokens: jax.Array  # [total]
    offsets: jax.Array  # [N + 1]
    tasks: Tasks | None = None  # the prompts that follow the data's, if the run makes any
    images: Any = None  # what the ids of images stand for, if the prompts have any

    def lengths(self, prompt_id: jax.Array) -> jax.Array:
        """The number of tokens in each prompt."""
        length = self.offsets[prompt_id + 1] - self.offsets[prompt_id]
        if self.tasks is None:
            return length
        task = prompt_id - self.tasks.first_id
        return jnp.where(task >= 0, self.tasks.prompts.length[task], length)

    def token_at(self, prompt_id: jax.Array, position: jax.Array) -> jax.Array:
        """Each prompt's token at `position`, or 0 past its end. The arguments broadcast."""
        token = self.tokens.at[self.offsets[prompt_id] + position].get(mode="clip")
        if self.tasks is not None:
            task = prompt_id - self.tasks.first_id
            token = jnp.where(task >= 0, self.tasks.prompts.token_at(task, position), token)
        return jnp.where(position < self.lengths(prompt_id), token, 0)


class RowPrompts(struct.PyTreeNode):
    """The prompt that the model sees in each row of a pool: its own if it has one, or else the data's."""

    table: PromptTable
    prompt_id: jax.Array  # [R]
    own: OwnPrompts | None

    def lengths(self, row: jax.Array) -> jax.Array:
        """The number of tokens in each row's prompt."""
        length = self.table.lengths(self.prompt_id[row])
        return length if self.own is None else jnp.where(self.own.length[row], self.own.length[row], length)

    def token_at(self, row: jax.Array, position: jax.Array) -> jax.Array:
        """Each row's prompt token at `position`, or 0 past its end. The arguments broadcast."""
        token = self.table.token_at(self.prompt_id[row], position)
        if self.own is None:
            return token
        return jnp.where(self.own.length[row], self.own.token_at(row, position), token)


def write_record(content: dict[str, Any], words: int) -> np.ndarray | None:
    """`content` as one row of `OwnPrompts.record`, or None if it does not fit."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    data = json.dumps(content, ensure_ascii=False, default=plain).encode(errors="surrogatepass")
    return np.frombuffer(data.ljust(4 * words, b"\0"), "<i4") if len(data) <= 4 * words else None


def read_record(words: Any) -> dict[str, Any]:
    """The inverse of `write_record`. A blank row reads as {}."""
    return json.loads(np.asarray(words, "<i4").tobytes().rstrip(b"\0") or b"{}")
