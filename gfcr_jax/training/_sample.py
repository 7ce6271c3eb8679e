"""`gfcr.sample`."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax import data
from gfcr_jax.checkpoint import TrainedModel, open_model
from gfcr_jax.core import Needs, Pool, PromptTable
from gfcr_jax.data import Prompt
from gfcr_jax.errors import require
from gfcr_jax.step import Policy, Settings, Setup, Target, load_fixed_policy
from gfcr_jax.training._evaluator import ROLLOUTS_PER_SLOT, started_pool

_DEFAULT_NEW_TOKENS = 256
_MOST_SLOTS = 64


def sample(
    model: str | os.PathLike[str],
    prompts: Iterable[Prompt] | str,
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    *,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    seed: int = 0,
    stop: Sequence[str] | None = None,
    system_prompt: str | None = None,
    chat: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    image_options: Mapping[str, Any] | None = None,
    dtype: str = "auto",
) -> list[str]:
    """Answers each prompt. The arguments are the config's keys of the same names.

    A run is asked as it was trained: `stop`, `system_prompt`, `chat`, `chat_template_kwargs` and
    `image_options` default to its own. Its `data.template`, tools and transforms are code, and do not apply.

    Args:
        model: A Hugging Face name or folder, a run's workdir, or one of its checkpoints.
        prompts: Each is text or a list of messages. A message's content may be a list of parts, with images
            as `{"type": "image", "image": picture_or_path}`.
        max_new_tokens: By default the run's, or else 256, or what the model's context leaves.
        temperature: 0 is greedy. Otherwise repeats of a prompt get independent answers.

    Returns:
        One string for each prompt, in their order, without the EOS.
    """
    require(
        isinstance(temperature, int | float) and 0 <= temperature < math.inf,
        f"temperature is {temperature!r}, but must be 0 or more.",
    )
    listed = [prompts] if isinstance(prompts, str) else list(prompts)
    require(
        not any(isinstance(each, Mapping) for each in listed),
        "Each prompt must be text or a list of messages. For one conversation, give [messages].",
    )
    stored = open_model(model)
    own = _settings_of(stored) if isinstance(stored, TrainedModel) else {}
    if not listed:
        return []

    def chosen(name: str, given: Any) -> Any:
        return own.get(name) if given is None else given

    require(
        "<redacted>" not in (chosen("system_prompt", system_prompt) or "") or system_prompt,
        "The run's config.json hides a part of its system prompt that looked secret. Give it here.",
    )
    context = stored.config.max_positions
    tokenizer = data.load_tokenizer(
        stored.name,
        chat_template_kwargs=chosen("chat_template_kwargs", chat_template_kwargs),
        image_options=chosen("image_options", image_options),
    )
    asked = data.load_prompts(
        [{"prompt": each, "number": number} for number, each in enumerate(listed)],
        tokenizer,
        max_prompt_tokens=context - 1,
        system_prompt=chosen("system_prompt", system_prompt),
        chat=chosen("chat", chat) or "auto",
        overlong="error",
    )
    longest = int(np.diff(asked.offsets).max())
    if max_new_tokens is None:
        max_new_tokens = min(own.get("max_new_tokens") or _DEFAULT_NEW_TOKENS, context - longest)
    settings = Settings(
        groups=min(len(asked), _MOST_SLOTS),
        group_size=1,
        max_prompt_tokens=longest,
        max_new_tokens=max_new_tokens,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        stop=chosen("stop", stop),
        seed=seed,
        dtype=dtype,
    )
    # As under the smallest adapter, no room is set aside for training the weights.
    setup = Setup(settings, stored.config, Target.local(), adapters=1)
    setup.check_tokens(asked)
    return _decoded(setup, load_fixed_policy(stored, setup.learner_layout, setup.dtype), asked, temperature)


def _settings_of(model: TrainedModel) -> dict[str, Any]:
    config = model.folder.read_config() or {}
    return (
        config.get("data", {})
        | config.get("sampling", {})
        | {"chat_template_kwargs": model.identity.chat_template_kwargs}
    )


def _decoded(setup: Setup, policy: Policy, prompts: data.PromptSet, temperature: float) -> list[str]:
    rows = min(len(prompts), ROLLOUTS_PER_SLOT * setup.slots)
    spec = setup.spec(prompts, lambda spec: Needs(), groups=rows, group_size=1)
    sampler, table = (
        setup.sampler(setup.host(prompts), spec, greedy=not temperature),
        setup.prompt_table(prompts),
    )

    @jax.jit
    def decode(
        policy: Policy, table: PromptTable, seed: jax.Array, first: jax.Array
    ) -> tuple[jax.Array, ...]:
        blank = Pool.empty(spec).replace(temperature=jnp.full(rows, temperature, jnp.float32))
        context = sampler.context(policy, {}, table, jax.random.key(seed), jnp.int32(0), jnp.int32(0))
        pool = context.decode(started_pool(blank, sampler, np.arange(len(prompts), dtype=np.int32), first))
        return setup.layout.constrain((pool.tokens[:, 0], pool.length[:, 0], pool.failed))

    texts: list[str] = []
    for first in range(0, len(prompts), rows):
        tokens, lengths, failed = jax.device_get(decode(policy, table, setup.settings.seed, first))
        if failed:
            raise sampler.host.failure()
        texts += sampler.host.texts([ids[:length] for ids, length in zip(tokens, lengths, strict=True)])
    return texts[: len(prompts)]
