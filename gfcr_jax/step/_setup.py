"""Works out a step's sizes and its sampler from the settings, the model's config and the devices."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from gfcr_jax.core import Drafter, Host, Needs, PromptTable, Spec
from gfcr_jax.data import FIRST_IMAGE_TOKEN, PromptSet, RolloutText
from gfcr_jax.engine import DecodeCore, Engine, SamplingRule, Sizes, stop_strings
from gfcr_jax.errors import require
from gfcr_jax.models import ONE_DEVICE, DecoderConfig, Layout, StoredClassifier, make_layout, place
from gfcr_jax.step._forward import LearnerDefaults, PackedForward, round_up
from gfcr_jax.step._frozen import FrozenWeights, Source, check_vocabulary, load_frozen
from gfcr_jax.step._program import Sampler
from gfcr_jax.step._settings import Settings
from gfcr_jax.step._target import Target
from gfcr_jax.vision import FeatureCache, Images

_DEFAULT_MAX_SLOTS = 256
_DEFAULT_PROMPT_ROOM = 512


class Setup:
    """What training and evaluation share. It needs no weights, so that mistakes are found before they load.

    Args:
        poll_every: Forward passes of decoding between checks of `interrupt`; 0 for none.
        adapters: The numbers in LoRA's adapters; 0 if all weights learn.
        others: The chain's `models`, opened.
        beside_driver: Whether a Driver samples on the learner's device.

    Attributes:
        layout: The sampler's.
        learner_layout: The learner's, and that of stored weights.
        interrupt: While it is set, decoding stops at its next check and the step fails.
        image_cache: The features of images, for all of the run's sets.
    """

    def __init__(
        self,
        settings: Settings,
        model: DecoderConfig,
        target: Target,
        poll_every: int = 0,
        *,
        adapters: int = 0,
        others: Mapping[str, Source] | None = None,
        beside_driver: bool = False,
    ):
        self.settings, self.model, self.target = settings, model, target
        self.poll_every, self.interrupt = poll_every, threading.Event()
        self.image_cache = FeatureCache(int(settings.image_cache_bytes), errors=[])
        self.others, self._beside_driver = dict(others or {}), beside_driver
        self.dtype = jnp.dtype(target.defaults.dtype if settings.dtype == "auto" else settings.dtype)
        self._require_room(settings.max_prompt_tokens or 1, "sampling.max_prompt_tokens")
        sizes = {"data": settings.mesh_data, "fsdp": settings.mesh_fsdp, "tensor": settings.mesh_tensor}
        layout = make_layout(target.devices, model, sizes, settings.mesh_rules or {})
        frozen = sum(each.config.weight_count for each in self.others.values())
        self._learner = LearnerDefaults(settings, model, target, self.dtype, adapters, frozen)
        layouts = layout.split(self._learner.tensor(layout, self._kv_bytes(layout)))
        self.layout, self.learner_layout = (ONE_DEVICE, ONE_DEVICE) if target.is_default_device else layouts
        for name, other in self.others.items():
            ways = self.learner_layout.ways("heads")
            require(
                other.config.num_kv_heads % ways == 0,
                f"The model {name!r} has {other.config.num_kv_heads} KV heads, which cannot be cut {ways} "
                "ways. Set mesh.learner_tensor to a divisor of that.",
            )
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
            prompts.images is None or self.model.tower,
            "The prompts have images, but the model has no vision tower. Use the model of their tokenizer.",
        )
        largest = prompts.tokens.max(where=prompts.tokens < FIRST_IMAGE_TOKEN, initial=0)
        require(
            largest < self.model.vocab_size,
            f"The tokenizer gave the id {largest}, but the model has only "
            f"{self.model.vocab_size} embeddings. Use a model whose tokenizer and weights belong together.",
        )

    def check_others(self, prompts: PromptSet) -> None:
        """Raises `UserError` if a language model among the others could not read the policy's rollouts."""
        longest = int(np.diff(prompts.offsets).max()) + self.settings.max_new_tokens
        for name, other in self.others.items():
            check_vocabulary(name, other, self.model, prompts.format.tokenizer)
            theirs, ours = other.config.tower, self.model.tower
            require(
                prompts.images is None
                or isinstance(other, StoredClassifier)
                or (theirs and ours and theirs.reads_like(ours)),
                f"The prompts have images, which the {name} cannot read as the policy does. Use a model of "
                "the policy's family, with the same patches.",
            )
            require(
                isinstance(other, StoredClassifier) or longest <= other.config.max_positions,
                f"The {name}'s context is {other.config.max_positions} tokens, but the longest prompt with a "
                f"full response has {longest}. Lower sampling.max_new_tokens or max_prompt_tokens.",
            )

    def load_others(self) -> dict[str, FrozenWeights]:
        """The chain's models, on the devices."""
        return load_frozen(self.others, self.learner_layout, self.dtype)

    def host(self, prompts: PromptSet, **other_sets: Any) -> Host:
        """The host for these prompts. `other_sets` are `Host`'s `held_out` and `prompt_sets`."""
        text = RolloutText(prompts.format, prompts.format.tokenizer, self.settings.stop)
        other_sets.setdefault("prompt_sets", lambda: [prompts])
        host = Host(
            *(prompts, text, self.layout.mesh),
            max_prompt_tokens=self.settings.max_prompt_tokens,
            max_new_tokens=self.settings.max_new_tokens,
            models=self.others,
            errors=[] if prompts.images is None else self.image_cache.errors,
            **other_sets,
        )
        return host if self.target.calls_python else dataclasses.replace(host, callback=_no_callback)

    def prompt_table(self, prompts: PromptSet) -> PromptTable:
        """The prompts, whole on every device."""
        whole = functools.partial(place, sharding=self.layout.sharding())
        tokens, offsets = (whole(column.astype(np.int32)) for column in (prompts.tokens, prompts.offsets))
        return PromptTable(tokens, offsets, images=self.images(prompts, whole))

    def images(self, prompts: PromptSet, put: Callable[[np.ndarray], Any]) -> Images | None:
        """The prompts' images, with their tables `put` on the devices."""
        callback = io_callback if self.target.calls_python else _no_callback
        return None if prompts.images is None else Images.of(prompts.images, self.image_cache, put, callback)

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
        settings = self.settings
        require(
            draft is None or self.model.delta is None,
            "This model's Gated DeltaNet layers cannot take back a wrong draft, so it cannot speculate. "
            "Leave replay.speculate out of the pipeline.",
        )
        rule = SamplingRule(settings.top_k, settings.top_p, settings.min_p, settings.repetition_penalty)
        # Of these, only the penalty can change which token is likeliest.
        core = self._core(
            host, spec, SamplingRule(repetition_penalty=rule.repetition_penalty) if greedy else rule
        )
        forward = self._forward(spec, core)
        return Sampler(
            spec=spec,
            host=host,
            engine=Engine(core, draft=draft),
            forward=forward,
            others={
                name: self._learner.frozen_forward(forward, name, each.config)
                for name, each in self.others.items()
            },
            interrupt=self.interrupt,
            poll_every=self.poll_every,
        )

    def _core(self, host: Host, spec: Spec, rule: SamplingRule) -> DecodeCore:
        settings, shards = self.settings, self.layout.ways("slots")
        self.target.require_kernel("sampling.attention", settings.sampling_attention)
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
            rule=rule,
            platform=self.target.kernels,
            attention=settings.sampling_attention,
            layout=self.layout,
        )
        if settings.kv_bytes is None:
            return core.within(self._kv_bytes(self.layout))
        least = core.least_bytes
        require(
            settings.kv_bytes >= least,
            f"sampling.kv_bytes is {settings.kv_bytes:,.0f}, but one sequence of {sizes.max_length:,} tokens "
            f"needs {least:,}. Raise it to that, or leave it unset.",
        )
        return core.within(int(settings.kv_bytes))

    def _forward(self, spec: Spec, core: DecodeCore) -> PackedForward:
        kept = core.kv_bytes if spec.needs.keep_kv else 0
        if self._beside_driver:  # which shards nothing, and keeps its weights and pages during the update
            kept = core.kv_bytes + self.model.weight_count * self.dtype.itemsize
        may_gather = self.layout.ways("compute_embed") == 1
        return self._learner.forward(spec, self.learner_layout, core.rule, beside=kept, gather=may_gather)

    def _kv_bytes(self, layout: Layout) -> int:
        """The most that a device's pages may take."""
        memory = self._learner.memory(layout)
        resident = memory.state + memory.gathered // layout.ways("compute_embed")
        return int(self.settings.kv_bytes or self.target.kv_bytes(resident))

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
