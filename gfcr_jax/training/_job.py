"""Turns a config into the parts of a run. Everything cheap to check is checked before the weights load."""

import dataclasses
import datetime
import threading
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from gfcr_jax import cluster, data, models
from gfcr_jax.attention import choose_implementation
from gfcr_jax.cluster.agreement import agreed_time
from gfcr_jax.configuration import check_config
from gfcr_jax.core import Host, Needs, PromptTable, Spec
from gfcr_jax.data import content_digest
from gfcr_jax.engine import DecodeCore, Engine, Truncation, stop_strings
from gfcr_jax.errors import require
from gfcr_jax.filter._reward import verifier_of
from gfcr_jax.generate._interact import interaction_of
from gfcr_jax.models import place
from gfcr_jax.step import (
    Collector,
    Learner,
    Lora,
    Mix,
    PackedForward,
    Params,
    Policy,
    Sampler,
    Trainer,
    load_policy,
)
from gfcr_jax.training._datasets import Datasets
from gfcr_jax.training._learning_rate import applied_rate
from gfcr_jax.training._method import build_optimizer, resolve_recipe
from gfcr_jax.training._target import Target

_DEFAULT_MAX_BATCHES = 10
_DEFAULT_MAX_SLOTS = 256
_NO_TOKENIZER = types.SimpleNamespace(eos_ids=(0,), encode=lambda text: [0])  # enough to compile with


class Job:
    """A checked config, with its method, tokenizer and devices.

    Args:
        config: The run.
        target: The devices to build for, if not this job's own.
        stand_in: Model sizes to use in place of `config.model`, which is then never read.
        began: When the run first started, if it resumes. A chat template writes this date.
    """

    def __init__(
        self,
        config: ConfigDict,
        target: Target | None = None,
        stand_in: models.DecoderConfig | None = None,
        *,
        began: datetime.datetime | None = None,
    ):
        check_config(config)
        if target is None:
            cluster.initialize(config.platform, config.devices)
            target, began = Target.local(), agreed_time(began)
        self.config, self.target, self.began = config, target, began
        self.interrupt = threading.Event()
        self.recipe = resolve_recipe(config)
        self.verifier = verifier_of(self.recipe.chain)
        self.interaction = interaction_of(self.recipe.chain)
        self.optimizer = build_optimizer(config.optimizer)
        self.dtype = jnp.dtype(target.defaults.dtype if config.dtype == "auto" else config.dtype)
        folder = Path(str(config.model)).expanduser()
        self.model_name = str(folder.resolve() if folder.is_dir() else config.model)
        self.model_config = stand_in or models.read_config(self.model_name)
        sampling, context = config.sampling, self.model_config.max_positions
        require(
            sampling.max_prompt_tokens + sampling.max_new_tokens <= context,
            f"sampling.max_prompt_tokens ({sampling.max_prompt_tokens}) plus sampling.max_new_tokens "
            f"({sampling.max_new_tokens}) is more than the model's context of {context}. Lower one of them.",
        )
        self.layout, self.driver_devices = target.divide(config, self.model_config)
        self.tokenizer: Any = _NO_TOKENIZER
        self.stop = None
        if not stand_in:
            self.tokenizer = data.load_tokenizer(
                self.model_name, chat_template_kwargs=self.chat_template_kwargs, now=began
            )
            self.stop = stop_strings(sampling.stop, self.tokenizer, self.model_config.vocab_size)
        tools = self.interaction.tools if self.interaction else ()
        self.datasets = Datasets(config, self.tokenizer, self.model_config.vocab_size, tools)
        self.verifier.functions.expect(self.datasets.readable)

        shards = self.layout.ways("slots")
        default_slots = min(config.batch.groups * config.batch.group_size, _DEFAULT_MAX_SLOTS)
        self.slots = sampling.slots or _round_up(default_slots, shards)
        require(
            self.slots % shards == 0,
            f"sampling.slots ({self.slots}) must be a multiple of {shards}, to be shared out evenly.",
        )

    @property
    def chat_template_kwargs(self) -> dict[str, Any]:
        given = self.config.data.chat_template_kwargs
        return given.to_dict() if isinstance(given, ConfigDict) else dict(given or {})

    @property
    def lora(self) -> Lora | None:
        settings = self.config.lora
        targets = settings.targets.split(",") if isinstance(settings.targets, str) else settings.targets
        if not settings.rank:
            return None
        return Lora(settings.rank, settings.alpha or 2.0 * settings.rank, targets and list(targets))

    def load_model(self, *, for_training: bool) -> tuple[Policy, Params, str]:
        """The policy, its trainable weights, and a fingerprint of the base model."""
        return load_policy(
            self.model_name,
            self.layout,
            dtype=self.dtype,
            lora=self.lora,
            seed=self.config.seed,
            keep_reference=for_training and self.config.learner.kl_weight > 0,
        )

    def training_set(self, left_out: Sequence[int] = ()) -> data.PromptSet:
        """The training prompts, less those that `Datasets.leaked` gave."""
        prompts, groups = self.datasets.training.without(left_out), self.config.batch.groups
        weights = self.datasets.weights or dict.fromkeys(prompts.sources, 1)
        for name, count in prompts.sources.items():
            require(
                count,
                f"Every training prompt of {name!r} is in data.eval too, and so is left out of training. "
                "Evaluate on other prompts, or give the same source for both to train on them anyway.",
            )
        usable = sum(count for name, count in prompts.sources.items() if weights[name])
        less = f" once {len(left_out)} that data.eval holds are left out" if left_out else ""
        require(
            usable >= groups,
            f"batch.groups is {groups}, but the data has only {usable} usable prompts{less}. Lower it.",
        )
        self.recipe.chain.check(Host(prompts, data.RolloutText(prompts.format, self.tokenizer)))
        return prompts

    @property
    def data_fingerprint(self) -> str:
        """Of the training prompts as the model sees them, before any are left out."""
        content, arguments = self.datasets.training.fingerprint, self.chat_template_kwargs
        return f"{content}+{content_digest(arguments, {}).hex()}" if arguments else content

    def evaluation_sets(self) -> dict[str, data.PromptSet]:
        """`data.eval` by name."""
        for prompts in self.datasets.evaluation.values():
            self.verifier.functions.check_held_out(
                Host(prompts, data.RolloutText(prompts.format, self.tokenizer))
            )
        return self.datasets.evaluation

    def prompt_table(self, prompts: data.PromptSet) -> PromptTable:
        """The prompts, whole on every device."""
        columns = prompts.tokens, prompts.offsets
        return PromptTable(*(place(column.astype(np.int32), self.layout.sharding()) for column in columns))

    def sampler(self, prompts: data.PromptSet, spec: Spec, truncation: Truncation | None = None) -> Sampler:
        sampling = self.config.sampling
        truncation = truncation or Truncation(sampling.top_k, sampling.top_p)
        longest = spec.max_prompt_tokens + spec.max_new_tokens
        core = DecodeCore(
            config=self.model_config,
            dtype=self.dtype,
            num_slots=min(self.slots, _round_up(spec.rows * spec.members, self.layout.ways("slots"))),
            max_length=longest,
            block_size=min(self.target.defaults.kv_block, _round_up(longest, 8)),
            eos_ids=self.tokenizer.eos_ids,
            stop=self.stop,
            truncation=truncation,
            layout=self.layout,
        )
        whole_batch = spec.batch_groups * (spec.max_prompt_tokens + spec.members * spec.max_new_tokens)
        one_share = whole_batch // self.layout.ways("tokens")
        microbatch = self.config.learner.microbatch_tokens or _round_up(
            max(min(self.target.defaults.microbatch_tokens, one_share), longest + spec.needs.scored_tokens),
            16,
        )
        attention = self.config.learner.attention
        if attention == "auto":
            model = self.model_config
            attention = choose_implementation(
                self.target.platform,
                tokens=microbatch,
                head_size=model.head_size,
                dtype=self.dtype,
                windows=model.windows,
            )
        needed = {"splash": "tpu", "cudnn": "cuda"}.get(attention, self.target.platform)
        require(
            needed == self.target.platform,
            f"learner.attention={attention!r} needs {needed}, not {self.target.platform}. Use 'auto'.",
        )
        chunk = max(self.target.defaults.logits_at_once // self.model_config.vocab_size, 16)
        forward = PackedForward(
            microbatch_tokens=microbatch,
            logits_chunk=1 << (chunk.bit_length() - 1),
            truncation=truncation,
            remat=self.config.learner.remat,
            attention=attention,
            layout=self.layout,
        )
        return Sampler(
            spec=spec,
            host=Host(
                prompts,
                data.RolloutText(getattr(prompts, "format", None), self.tokenizer, sampling.stop),
                self.layout.mesh,
                self.datasets.held_out_prompts,
                self.interrupt,
            ),
            engine=Engine(
                core, self.model_name, reuse_kv=spec.needs.reuse_kv, draft_tokens=spec.needs.draft_tokens
            ),
            forward=forward,
            poll_every=self.config.checkpoint.poll_every,
        )

    def spec(
        self, prompts: data.PromptSet, needs: Callable[[Spec], Needs], *, groups: int, group_size: int
    ) -> Spec:
        """Sizes for these prompts. Caches are cut to the longest one, unless the run makes its own."""
        spec = Spec(
            steps=self.config.steps,
            num_prompts=len(prompts),
            batch_groups=groups,
            group_size=group_size,
            max_prompt_tokens=int(np.diff(prompts.offsets).max()),
            max_new_tokens=self.config.sampling.max_new_tokens,
        ).meeting(needs)
        limit = self.config.sampling.max_prompt_tokens
        return dataclasses.replace(spec, max_prompt_tokens=limit) if spec.needs.own_prompts else spec

    def trainer(self, prompts: data.PromptSet) -> Trainer:
        config, chain = self.config, self.recipe.chain
        spec = self.spec(prompts, chain.needs, groups=config.batch.groups, group_size=config.batch.group_size)
        require(
            spec.members > 1 or all(part.name != "group_advantage" for part in chain.parts or ()),
            "batch.group_size is 1, and a rollout alone in its group has no advantage. Use 2 or more.",
        )
        generators = [part.name for part in chain.parts or () if part.needs(spec).launch]
        require(len(generators) < 2, f"The pipeline has the generators {' and '.join(generators)}. Keep one.")
        sampler = self.sampler(prompts, spec)
        longest = spec.max_prompt_tokens + spec.max_new_tokens + spec.needs.scored_tokens - 1
        require(
            sampler.forward.microbatch_tokens >= longest,
            f"learner.microbatch_tokens is {sampler.forward.microbatch_tokens}, but the longest prompt with "
            f"a full response takes {longest}. Raise it, or leave it unset.",
        )
        max_groups = config.batch.max_groups or max(_DEFAULT_MAX_BATCHES * spec.batch_groups, spec.launch)
        require(
            max_groups >= spec.launch,
            f"batch.max_groups is {max_groups}, but a round launches {spec.launch} groups at once. Raise it.",
        )
        mix = Mix.of(prompts.sources, self.datasets.weights) if len(prompts.sources) > 1 else None
        collector = Collector(
            chain, spec, temperature=config.sampling.temperature, max_groups=max_groups, mix=mix
        )
        learner = Learner(
            objective=self.recipe.objective,
            optimizer=self.optimizer,
            applied_rate=applied_rate(config.optimizer),
            forward=sampler.forward,
            minibatches=self.recipe.minibatches,
            kl_weight=config.learner.kl_weight,
            correction=config.learner.correction,
            correction_cap=config.learner.correction_cap,
            skip_zero_advantage=config.learner.skip_zero_advantage,
        )
        if config.sampling.scheduler == "driver":
            from gfcr_jax.training._driver_step import DriverTrainer  # it imports gRPC

            return DriverTrainer(
                sampler, collector, learner, devices=self.driver_devices, run_ahead=config.driver.run_ahead
            )
        return Trainer(sampler, collector, learner)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
