"""Chooses the learner's layout, microbatches and rematerialisation, where the settings leave them open."""

import dataclasses

import numpy as np

from gfcr_jax.attention import choose_implementation
from gfcr_jax.core import Spec
from gfcr_jax.engine import SamplingRule
from gfcr_jax.errors import require
from gfcr_jax.models import DecoderConfig, Layout
from gfcr_jax.step._forward._logprobs import Microbatch, PackedForward
from gfcr_jax.step._forward._memory import Memory
from gfcr_jax.step._forward._sizes import microbatch_sizes, power_of_two
from gfcr_jax.step._settings import Settings
from gfcr_jax.step._target import Target

_SMALL_TENSOR = 4
_SMALL_MICROBATCH = 1 / 8  # of the device's best size. Below that, it loses more than recomputing costs.


@dataclasses.dataclass(frozen=True)
class LearnerDefaults:
    settings: Settings
    model: DecoderConfig
    target: Target
    dtype: np.dtype
    adapters: int
    """The numbers in LoRA's adapters; 0 if all weights learn."""
    frozen_weights: int = 0
    """The numbers in the other models that the chain consults."""

    def memory(self, layout: Layout) -> Memory:
        return Memory(
            model=self.model,
            layout=layout,
            itemsize=self.dtype.itemsize,
            adapters=self.adapters,
            has_reference=self.settings.kl_weight > 0,
            frozen_weights=self.frozen_weights,
            limit=self.target.memory,
        )

    def tensor(self, layout: Layout, kv: int) -> int:
        """The learner's own axis, given the sampler's layout and the most `kv` that a device may keep.

        Summing activations over `tensor` is slow, so the learner cuts no more ways than memory needs.
        """
        settings, (_, fsdp, tensor) = self.settings, layout.sizes.values()
        if given := settings.mesh_learner_tensor:
            require(
                tensor % given == 0,
                f"mesh.learner_tensor ({given}) must divide mesh.tensor ({tensor}). Change one of them.",
            )
            return given
        if not all("fsdp" in dict(layout.rules)[axis] for axis in ("embed", "tokens")):
            return tensor  # or the devices that it gave to `fsdp` would only hold copies

        def is_enough(ways: int) -> bool:
            memory = self.memory(layout.split(ways)[1])
            longest = (settings.max_prompt_tokens or 0) + settings.max_new_tokens
            return memory.can_gather and memory.tokens(remat=True, gather=False, beside=kv) >= longest

        # Stored weights would stay whole along an `fsdp` axis that does not divide their hidden size.
        divisors = [ways for ways in range(1, tensor) if tensor % ways == 0]
        usable = [
            *(ways for ways in divisors if self.model.hidden_size % (fsdp * tensor // ways) == 0),
            tensor,
        ]
        small = [ways for ways in usable if ways <= max(_SMALL_TENSOR, usable[0])]
        return next(filter(is_enough, small), small[-1])

    def forward(
        self, spec: Spec, layout: Layout, rule: SamplingRule, *, beside: int, gather: bool
    ) -> PackedForward:
        """The sampler keeps `beside` bytes during the update. Without `gather`, weights stay sharded."""
        settings, defaults, memory = self.settings, self.target.defaults, self.memory(layout)
        longest = spec.max_prompt_tokens + spec.max_new_tokens
        gather &= memory.can_gather and memory.tokens(remat=True, gather=True, beside=beside) >= longest
        plain, recomputing = (
            memory.tokens(remat=each, gather=gather, beside=beside) for each in (False, True)
        )

        small = int(defaults.microbatch_tokens * _SMALL_MICROBATCH)
        fitting = plain
        if plain < small and settings.remat is not False:
            # The longest rollout sets the peak anyway.
            fitting = max(min(recomputing, 2 * small), min(longest, small))
        usual, sizes = microbatch_sizes(
            spec,
            weights=self.model.active_weight_count,
            shards=layout.ways("tokens"),
            best=defaults.microbatch_tokens,
            fitting=fitting,
            at_most=plain if settings.remat is False else recomputing,
        )
        if settings.microbatch_tokens:
            usual, sizes = settings.microbatch_tokens, [settings.microbatch_tokens]
        forms = (
            Microbatch(
                size,
                size > plain if settings.remat is None else settings.remat,
                self._attention(size, self.model),
            )
            for size in sizes
        )
        return PackedForward(
            forms=tuple(forms),
            usual_tokens=usual,
            logits_chunk=self._logits_chunk(memory, self.model),
            rule=rule,
            prompt_width=spec.max_prompt_tokens,
            layout=layout,
            gather=gather,
        )

    def frozen_forward(self, forward: PackedForward, name: str, model: DecoderConfig) -> PackedForward:
        """The learner's forward pass, for another model that does not learn."""
        memory = dataclasses.replace(self.memory(forward.layout), model=model)
        return dataclasses.replace(
            forward,
            forms=tuple(Microbatch(size, False, self._attention(size, model)) for size, *_ in forward.forms),
            logits_chunk=self._logits_chunk(memory, model),
            gather=forward.gather and memory.can_gather,
            name=f"models/{name}",
        )

    def _logits_chunk(self, memory: Memory, model: DecoderConfig) -> int:
        return power_of_two(memory.logits(self.target.defaults.logits_at_once) // model.vocab_size)

    def _attention(self, tokens: int, model: DecoderConfig) -> str:
        attention = self.settings.attention
        if attention == "auto":
            attention = choose_implementation(
                self.target.kernels,
                tokens=tokens,
                head_size=model.head_size,
                dtype=self.dtype,
                windows=model.windows,
            )
        self.target.require_kernel("learner.attention", attention)
        return attention
