"""Counters of the engine's work, and the metrics that a step makes of them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

# Summed over passes, these outgrow an int32 within one step of a large run.
_LARGE = ("kv_held", "kv_live", "kv_read", "kv_needed")


class Usage(struct.PyTreeNode):
    """The work done since the counters were last reset. Only `expert_load` is no scalar."""

    steps: jax.Array  # passes that drew a token
    places: jax.Array  # tokens that all passes had room for
    prefills: jax.Array  # sequences that had to be prefilled
    prompt_tokens: jax.Array  # tokens of prompts that were prefilled
    new_prompt_tokens: jax.Array  # those that had to be: each new group's prompt, once
    prefilled_tokens: jax.Array  # tokens of responses that were prefilled
    copied_tokens: jax.Array  # tokens of responses whose KV a fork had from its parent
    preemptions: jax.Array  # running sequences that lost their pages
    preempted_tokens: jax.Array  # the tokens in those
    drafted: jax.Array
    accepted: jax.Array
    kv_held: jax.Array  # positions in the pages that are in use
    kv_live: jax.Array  # those that hold a token
    kv_read: jax.Array  # positions that attention read in order to draw tokens
    kv_needed: jax.Array  # those that the tokens could see
    unread_images: jax.Array  # tokens of images that the host could not give
    expert_load: jax.Array | None = None  # [layers, E] tokens that went to each

    @classmethod
    def zeros(cls) -> "Usage":
        names = [field.name for field in dataclasses.fields(cls) if field.name != "expert_load"]
        return cls(**{name: jnp.zeros((), jnp.float32 if name in _LARGE else jnp.int32) for name in names})

    def add(self, **counts: Any) -> "Usage":
        """Adds the sum of each array to its counter."""
        totals = {name: getattr(self, name) for name in counts}
        return self.replace(
            **{name: total + jnp.sum(counts[name], dtype=total.dtype) for name, total in totals.items()}
        )

    def metrics(self, generated: Any, *, slots: int, drafts: bool, reuse_kv: bool) -> dict[str, Any]:
        """The `decode/*` metrics of a step that `generated` so many tokens."""
        values = {
            "steps": self.steps,
            "places": self.places,
            "tokens": generated - self.accepted + self.drafted + self.prompt_tokens + self.prefilled_tokens,
            "kv_tokens": self.kv_needed,
            "prefills": self.prefills,
            "slots": slots,
            "occupancy": (generated - self.accepted) / self.steps / slots,
            "kv_held": self.kv_held / self.kv_live,
            "kv_read": self.kv_read / self.kv_needed,
            "prefill_ratio": self.prompt_tokens / self.new_prompt_tokens,
            "preemptions": self.preemptions,
            "preempted_tokens": self.preempted_tokens,
        }
        if drafts:
            values |= {"drafted_tokens": self.drafted, "acceptance": self.accepted / self.drafted}
        if reuse_kv:
            values |= {"copied_tokens": self.copied_tokens, "prefilled_tokens": self.prefilled_tokens}
        metrics = {f"decode/{name}": value for name, value in values.items()}
        if (load := self.expert_load) is not None:
            share = load / load.sum(axis=1, keepdims=True)
            metrics["experts/max_load"] = share.max(axis=1).mean() * load.shape[1]
            metrics["experts/unused"] = jnp.where(load.any(), (load == 0).mean(), jnp.nan)
        return metrics
