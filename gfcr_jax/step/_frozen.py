"""The models that a chain consults and never trains: teachers and reward models."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

from gfcr_jax import data
from gfcr_jax.core import Pool, PromptTable, Spec
from gfcr_jax.data import vocabulary_of
from gfcr_jax.errors import UserError, describe, require
from gfcr_jax.models import Decoder, DecoderConfig, Layout, StoredClassifier, StoredModel, open_frozen, place
from gfcr_jax.step._forward import PackedForward, Tables
from gfcr_jax.step._policy import sharded_copy

Source = Decoder | StoredModel


class FrozenWeights(struct.PyTreeNode):
    """One model on the devices, in the compute dtype."""

    decoder: Decoder
    head: jax.Array | None = None  # [hidden] a reward model's


def opened(name: str, source: Any) -> Source:
    """The model that a chain's `models` has under this name, with its config read."""
    require(
        isinstance(source, str | Source),
        f"The model {name!r} must be a Hugging Face name, a folder or a Decoder, not {describe(source)}.",
    )
    return open_frozen(source) if isinstance(source, str) else source


def load_frozen(models: Mapping[str, Source], layout: Layout, dtype: DTypeLike) -> dict[str, FrozenWeights]:
    def load(model: Source) -> FrozenWeights:
        head = place(model.head(), layout.sharding()) if isinstance(model, StoredClassifier) else None
        return FrozenWeights(sharded_copy(model, layout, dtype), head)

    return {name: load(model) for name, model in models.items()}


def check_vocabulary(name: str, model: Source, policy: DecoderConfig, tokenizer: data.Tokenizer) -> None:
    """A language model reads the policy's ids, so each must be the same token for both."""
    advice = "Use a model of the policy's family, which shares its tokenizer."
    if isinstance(model, StoredClassifier):
        return
    if isinstance(model, StoredModel):
        theirs, ours = vocabulary_of(data.load_tokenizer(model.name)), vocabulary_of(tokenizer)
        if differing := sorted((index, token) for token, index in ours.items() if theirs.get(token) != index):
            index, token = differing[0]
            there = f"has the id {theirs[token]}" if token in theirs else "is missing"
            raise UserError(
                f"The {name}, {model.name}, has another vocabulary than the policy: {len(differing):,} of "
                f"{len(ours):,} tokens differ, such as {token!r} (id {index}), which {there} there. {advice}"
            )
    needed = min(tokenizer.vocab_size, policy.vocab_size)
    require(
        model.config.vocab_size >= needed,
        f"The {name} has a vocabulary of {model.config.vocab_size:,} tokens, and the policy "
        f"{needed:,}. {advice}",
    )


@dataclasses.dataclass(frozen=True)
class Consulted:
    """What `Context.models` has for one model."""

    name: str
    weights: FrozenWeights
    forward: PackedForward
    spec: Spec
    prompts: PromptTable

    def score(self, pool: Pool, members: jax.Array) -> Tables:
        require(self.weights.head is None, f"{self.name} is a reward model, so it has classify and no score.")
        decoder = self.weights.decoder
        # The policy's embedding may have more spare rows than this one's. No tokenizer has their ids.
        pool = pool.replace(tokens=jnp.minimum(pool.tokens, decoder.config.vocab_size - 1))
        forward = self.forward.holding(self.spec.max_prompt_tokens + pool.tokens.shape[-1] - 1)
        return forward(decoder, pool, self.prompts, members[..., None] & pool.token_mask)

    def classify(self, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
        require(
            self.weights.head is not None,
            f"{self.name} is a language model, so it has score and no classify.",
        )
        (count, width), forward = tokens.shape, self.forward.holding(tokens.shape[1])
        # As a table of prompts, in which every second one is the padding after a sequence.
        starts = width * jnp.arange(count)
        table = PromptTable(tokens.ravel(), jnp.stack([starts, starts + lengths], axis=1).ravel())
        hidden = forward.after_prompts(self.weights.decoder, table, 2 * jnp.arange(count), lengths > 0)
        return (hidden * jnp.asarray(self.weights.head)).sum(axis=-1)
