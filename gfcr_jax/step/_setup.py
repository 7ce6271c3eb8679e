"""Works out a step's sizes and its sampler from the settings, the model's config and the devices."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.attention import choose_implementation
from gfcr_jax.core import Drafter, Host, Needs, PromptTable, Spec
from gfcr_jax.data import PromptSet, RolloutText
from gfcr_jax.engine import DecodeCore, Engine, Sizes, Truncation, stop_strings
from gfcr_jax.errors import require
from gfcr_jax.models import ONE_DEVICE, DecoderConfig, Layout, make_layout, place
from gfcr_jax.step._forward import Memory, Microbatch, PackedForward, microbatch_sizes, power_of_two, round_up
from gfcr_jax.step._program import Sampler
from gfcr_jax.step._settings import Settings
from gfcr_jax.step._target import Target

_DEFAULT_MAX_SLOTS = 256
_DEFAULT_PROMPT_ROOM = 512
_SMALL_TENSOR = 4
_KERNEL_PLATFORMS = {"ragged": "tpu", "splash": "tpu", "triton": "cuda", "cudnn": "cuda"}


class Setup:
    """What training and evaluation share. It needs no weights, so that mistakes are found before they load.

    Args:
        poll_every: Forward passes of decoding between checks of `interrupt`; 0 for none.
        frozen: Whether only adapters learn, which leaves more room for KV.

    Attributes:
        layout: The sampler's.
        learner_layout: The learner's, and that of stored weights.
        interrupt: While it is set, decoding stops at its next check and the step fails.
    """

    def __init__(
        self,
        settings: Settings,
        model: DecoderConfig,
        target: Target,
        poll_every: int = 0,
        *,
        frozen: bool = False,
    ):
        self.settings, self.model, self.target = settings, model, target
        self.poll_every, self.interrupt = poll_every, threading.Event()
        self._frozen = frozen
        self.dtype = jnp.dtype(target.defaults.dtype if settings.dtype == "auto" else settings.dtype)
        self._require_room(settings.max_prompt_tokens or 1, "sampling.max_prompt_tokens")
        sizes = {"data": settings.mesh_data, "fsdp": settings.mesh_fsdp, "tensor": settings.mesh_tensor}
        layout = make_layout(target.devices, model, sizes, settings.mesh_rules or {})
        layouts = layout.split(self._learner_tensor(layout))
        self.layout, self.learner_layout = (ONE_DEVICE, ONE_DEVICE) if target.is_default_device else layouts
        shards = self.layout.ways("slots")
        default_slots = min(settings.groups * settings.group_size, _DEFAULT_MAX_SLOTS)
        self.slots = settings.slots or round_up(default_slots, shards)
        require(
            self.slots % shards == 0,
            f"sampling.slots ({self.slots}) must be a multiple of {shards}, to be shared out evenly.",
        )

    def check_tokens(self, prompts: PromptSet) -> None:
        """Raises `UserError` if the model cannot read these prompts."""
        require(len(prompts.tokens) < 2**31, "The prompts hold more than 2**31 tokens. Use part of the data.")
        require(
            prompts.tokens.max() < self.model.vocab_size,
            f"The tokenizer gave the id {prompts.tokens.max()}, but the model has only "
            f"{self.model.vocab_size} embeddings. Use a model whose tokenizer and weights belong together.",
        )

    def host(self, prompts: PromptSet, **other_sets: Any) -> Host:
        """The host for these prompts. `other_sets` are `Host`'s `held_out` and `prompt_sets`."""
        text = RolloutText(prompts.format, prompts.format.tokenizer, self.settings.stop)
        other_sets.setdefault("prompt_sets", lambda: [prompts])
        host = Host(prompts, text, self.layout.mesh, **other_sets)
        return host if self.target.calls_python else dataclasses.replace(host, callback=_no_callback)

    def prompt_table(self, prompts: PromptSet) -> PromptTable:
        """The prompts, whole on every device."""
        tokens, offsets = (
            place(column.astype(np.int32), self.layout.sharding())
            for column in (prompts.tokens, prompts.offsets)
        )
        return PromptTable(tokens, offsets)

    def spec(
        self, prompts: PromptSet, needs: Callable[[Spec], Needs], *, groups: int, group_size: int
    ) -> Spec:
        """Sizes for these prompts. Caches are cut to the longest one, unless transforms write prompts."""
        settings, longest = self.settings, int(np.diff(prompts.offsets).max())
        self._require_room(longest, "The longest prompt")
        room = min(_DEFAULT_PROMPT_ROOM, self.model.max_positions - settings.max_new_tokens)
        limit = settings.max_prompt_tokens or max(room, longest)
        require(
            longest <= limit, f"max_prompt_tokens is {limit}, but a prompt has {longest} tokens. Raise it."
        )
        spec = Spec(
            steps=settings.steps,
            num_prompts=len(prompts),
            batch_groups=groups,
            group_size=group_size,
            max_prompt_tokens=longest,
            max_new_tokens=settings.max_new_tokens,
        ).meeting(needs)
        return dataclasses.replace(spec, max_prompt_tokens=limit) if spec.needs.own_prompts else spec

    def sampler(
        self, host: Host, spec: Spec, *, draft: Drafter | None = None, greedy: bool = False
    ) -> Sampler:
        truncation = Truncation() if greedy else Truncation(self.settings.top_k, self.settings.top_p)
        core = self._core(host, spec, truncation)
        return Sampler(
            spec=spec,
            host=host,
            engine=Engine(core, draft=draft),
            forward=self._forward(spec, core),
            interrupt=self.interrupt,
            poll_every=self.poll_every,
        )

    def _core(self, host: Host, spec: Spec, truncation: Truncation) -> DecodeCore:
        settings, shards = self.settings, self.layout.ways("slots")
        self._require_kernel("sampling.attention", settings.sampling_attention)
        sizes = Sizes(
            groups=spec.rows,
            members=spec.members,
            max_prompt_tokens=spec.max_prompt_tokens,
            max_length=spec.max_prompt_tokens + spec.max_new_tokens,
            slots=min(self.slots, round_up(spec.rows * spec.members, shards)),
            tuning=self.target.defaults.decoding,
            shards=shards,
            reuse_kv=spec.needs.reuse_kv,
        )
        core = DecodeCore(
            config=self.model,
            dtype=self.dtype,
            sizes=sizes,
            eos_ids=host.tokenizer.eos_ids,
            stop=stop_strings(host.text.stop, host.tokenizer, self.model.vocab_size),
            truncation=truncation,
            platform=self.target.kernels,
            attention=settings.sampling_attention,
            layout=self.layout,
        )
        if settings.kv_bytes is None:
            return core.within(self.target.kv_bytes(self._resident_bytes()))
        least = sizes.least_pages * core.page_bytes
        require(
            settings.kv_bytes >= least,
            f"sampling.kv_bytes is {settings.kv_bytes:,.0f}, but one sequence of {sizes.max_length:,} tokens "
            f"needs {least:,}. Raise it to that, or leave it unset.",
        )
        return core.within(int(settings.kv_bytes))

    def _resident_bytes(self) -> int:
        """Roughly what a device holds while it decodes, beside KV and activations."""
        computing = self._memory(self.layout).gathered // self.layout.ways("compute_embed")
        return computing + self._memory(self.learner_layout).state

    def _memory(self, layout: Layout) -> Memory:
        return Memory(
            model=self.model,
            layout=layout,
            itemsize=self.dtype.itemsize,
            frozen=self._frozen,
            has_reference=self.settings.kl_weight > 0,
            limit=self.target.memory,
        )

    def _learner_tensor(self, layout: Layout) -> int:
        """Summing activations over `tensor` is slow, so the learner cuts no more ways than memory needs."""
        _, fsdp, tensor = layout.sizes.values()
        if given := self.settings.mesh_learner_tensor:
            require(
                tensor % given == 0,
                f"mesh.learner_tensor ({given}) must divide mesh.tensor ({tensor}). Change one of them.",
            )
            return given
        # Stored weights would stay whole along an `fsdp` axis that does not divide their hidden size.
        usable = [
            ways
            for ways in range(1, tensor)
            if tensor % ways == self.model.hidden_size % (fsdp * tensor // ways) == 0
        ] + [tensor]
        small = [ways for ways in usable if ways <= max(_SMALL_TENSOR, usable[0])]
        return next((ways for ways in small if self._memory(layout.split(ways)[1]).can_gather), small[-1])

    def _forward(self, spec: Spec, core: DecodeCore) -> PackedForward:
        settings, defaults, memory = self.settings, self.target.defaults, self._memory(self.learner_layout)
        gather = memory.can_gather and self.layout.ways("compute_embed") == 1
        room = memory.room(gather=gather, kv=core.sizes.pages * core.page_bytes * spec.needs.keep_kv)
        without_remat = room // memory.token(remat=False)

        def remat(tokens: int) -> bool:
            return tokens > without_remat if settings.remat is None else settings.remat

        # Recomputing costs a third more, which is more than all but very small microbatches lose.
        needs_remat = remat(defaults.microbatch_tokens // 8)
        usual, sizes = microbatch_sizes(
            spec,
            weights=self.model.weight_count,
            shards=self.learner_layout.ways("tokens"),
            best=defaults.microbatch_tokens,
            fitting=room // memory.token(remat=True) if needs_remat else without_remat,
        )
        if settings.microbatch_tokens:
            usual, sizes = settings.microbatch_tokens, [settings.microbatch_tokens]
        return PackedForward(
            forms=tuple(Microbatch(size, remat(size), self._attention(size)) for size in sizes),
            usual_tokens=usual,
            logits_chunk=power_of_two(memory.logits(defaults.logits_at_once) // self.model.vocab_size),
            truncation=core.truncation,
            layout=self.learner_layout,
            gather=gather,
        )

    def _attention(self, tokens: int) -> str:
        attention, model = self.settings.attention, self.model
        if attention == "auto":
            attention = choose_implementation(
                self.target.kernels,
                tokens=tokens,
                head_size=model.head_size,
                dtype=self.dtype,
                windows=model.windows,
            )
        self._require_kernel("learner.attention", attention)
        return attention

    def _require_kernel(self, key: str, kernel: str) -> None:
        target, needed = self.target, _KERNEL_PLATFORMS.get(kernel)
        found = "a GPU from before Ampere" if target.before_ampere else target.platform
        require(
            needed in (None, target.kernels), f"{key}={kernel!r} needs {needed}, not {found}. Use 'auto'."
        )

    def _require_room(self, prompt_tokens: int, name: str) -> None:
        new_tokens, context = self.settings.max_new_tokens, self.model.max_positions
        require(
            prompt_tokens + new_tokens <= context,
            f"{name} ({prompt_tokens}) plus sampling.max_new_tokens ({new_tokens}) is more than the model's "
            f"context of {context}. Lower one of them.",
        )


def _no_callback(function: Callable[..., Any], like: Any, *arguments: Any) -> Any:
    """Zeros that the compiler cannot see through, so that it still compiles all that depends on them."""
    return jax.lax.optimization_barrier((jax.tree.map(jnp.zeros_like, like), arguments))[0]
