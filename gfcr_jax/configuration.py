"""The config's keys, their defaults and their allowed values. docs/configuration.md describes each."""

import math
import os
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict, FieldReference
from ml_collections.config_dict import placeholder

from gfcr_jax.cluster import PLATFORMS
from gfcr_jax.data import checked_stop
from gfcr_jax.errors import require

DEFAULT_LEARNING_RATE = 1e-6


def default_config() -> ConfigDict:
    """A full fine-tune with GRPO and no KL. Set at least `model`, `data.train` and `reward`.

    The result is locked, so that a mistyped key is an error. Add keys of your own inside
    `with config.unlocked():`.
    """

    def anything(default: Any = None) -> FieldReference:
        return FieldReference(default, field_type=object)

    config = {
        "model": anything(),
        "dtype": "auto",
        "platform": "auto",
        "devices": placeholder(int),
        "seed": 0,
        "steps": 100,
        "token_budget": placeholder(int),
        "max_idle_steps": 10,
        "warm_start": anything(),
        "pipeline": anything("grpo"),
        "objective": anything(),
        "reward": anything("math"),
        "environment": anything(),
        "data": {
            "train": anything(),
            "weights": anything(),
            "eval": anything(),
            "prompt_column": placeholder(str),
            "answer_column": placeholder(str),
            "category_column": "category",
            "solution_column": placeholder(str),
            "system_prompt": placeholder(str),
            "template": anything(),
            "chat": "auto",
            "chat_template_kwargs": anything(),
            "overlong": "drop",
        },
        "batch": {"groups": 8, "group_size": 8, "max_groups": placeholder(int)},
        "sampling": {
            "max_prompt_tokens": 512,
            "max_new_tokens": 256,
            "temperature": 1.0,
            "top_k": 0,
            "top_p": 1.0,
            "stop": anything(),
            "slots": placeholder(int),
            "scheduler": "in_step",
        },
        "reasoning": {
            "start": "Alright",
            "end": "</think>",
            "separator": "\n\n",
            "step_reward": anything(),
            "has_answer": anything(),
            "hint": anything(),
        },
        "tree": {"interval": placeholder(int), "branches": 2},
        "replay": {"capacity": 2**22},
        "driver": {"devices": 0, "run_ahead": 0},
        "learner": {
            "minibatches": placeholder(int),
            "microbatch_tokens": placeholder(int),
            "kl_weight": 0.0,
            "correction": "truncate",
            "correction_cap": 2.0,
            "skip_zero_advantage": True,
            "remat": False,
            "attention": "auto",
        },
        "mesh": {
            "data": placeholder(int),
            "fsdp": placeholder(int),
            "tensor": placeholder(int),
            "rules": anything(),
        },
        "lora": {"rank": 0, "alpha": placeholder(float), "targets": anything()},
        "optimizer": {
            "algorithm": anything("adam"),
            "learning_rate": anything(DEFAULT_LEARNING_RATE),
            "warmup_updates": 0,
            "max_grad_norm": 1.0,
        },
        "checkpoint": {"every": 50, "keep": 2, "keep_best": 0, "kv": True, "poll_every": 32},
        "log": {"groups": 1, "sinks": anything(), "trace_step": placeholder(int)},
        "eval": {"every": 50, "max_prompts": placeholder(int)},
        "check": {"model": anything(), "prompts": 20_000},
    }
    return ConfigDict(config).lock()


_Rule = tuple[Callable[[Any], bool], str]


def _at_least(low: int) -> _Rule:
    return (lambda value: low <= value < 2**31), f"at least {low} and below 2**31"


def _one_of(*choices: str) -> _Rule:
    return (lambda value: value in choices), f"one of {', '.join(map(repr, choices))}"


_POSITIVE: _Rule = (lambda value: 0 < value < math.inf), "above 0"
_RULES: dict[str, _Rule] = {
    "dtype": _one_of("auto", "float32", "bfloat16"),
    "platform": _one_of(*PLATFORMS),
    "devices": _at_least(1),
    "seed": _at_least(0),
    "steps": _at_least(0),
    "max_idle_steps": _at_least(0),
    "token_budget": _POSITIVE,
    "warm_start": (lambda value: isinstance(value, str | os.PathLike), "a profile's file or a run's folder"),
    "reasoning.start": (bool, "some text"),
    "reasoning.end": (bool, "some text"),
    "reasoning.step_reward": (callable, "a function f(steps, **columns)"),
    "reasoning.has_answer": (callable, "a function f(steps, **columns)"),
    "reasoning.hint": (callable, "a function from a row to its hint"),
    "data.template": (callable, "a function from a row to its prompt"),
    "data.chat": _one_of("auto", "never"),
    "data.chat_template_kwargs": (
        lambda value: hasattr(value, "items"),
        "a dict, such as {'enable_thinking': False}",
    ),
    "data.overlong": _one_of("drop", "error"),
    "batch.groups": _at_least(1),
    "batch.group_size": _at_least(1),
    "batch.max_groups": _at_least(1),
    "sampling.max_prompt_tokens": _at_least(1),
    "sampling.max_new_tokens": _at_least(1),
    "sampling.temperature": (_POSITIVE[0], "above 0, or a group's rollouts would all be the same"),
    "sampling.top_k": (lambda value: value == 0 or value > 1, "0 (off) or at least 2"),
    "sampling.top_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "sampling.slots": _at_least(1),
    "sampling.scheduler": _one_of("in_step", "driver"),
    "tree.interval": _at_least(1),
    "tree.branches": _at_least(2),
    "replay.capacity": _at_least(1),
    "driver.devices": _at_least(0),
    "driver.run_ahead": _at_least(0),
    "learner.minibatches": _at_least(1),
    "learner.microbatch_tokens": _at_least(1),
    "learner.kl_weight": _at_least(0),
    "learner.correction": _one_of("truncate", "reject", "mask_stale", "none"),
    "learner.correction_cap": (lambda value: value > 1, "above 1"),
    "learner.attention": _one_of("auto", "dense", "blockwise", "splash", "cudnn"),
    "mesh.data": _at_least(1),
    "mesh.fsdp": _at_least(1),
    "mesh.tensor": _at_least(1),
    "mesh.rules": (lambda value: hasattr(value, "items"), "a dict from logical axes to mesh axes"),
    "check.prompts": _at_least(1),
    "lora.rank": _at_least(0),
    "lora.alpha": _POSITIVE,
    "optimizer.learning_rate": (
        lambda value: callable(value) or (isinstance(value, int | float) and 0 <= value < math.inf),
        "a number from 0 up, or an optax schedule",
    ),
    "optimizer.warmup_updates": _at_least(0),
    "optimizer.max_grad_norm": _at_least(0),
    "checkpoint.every": _at_least(0),
    "checkpoint.keep": _at_least(1),
    "checkpoint.keep_best": _at_least(0),
    "checkpoint.poll_every": _at_least(0),
    "log.groups": _at_least(0),
    "log.trace_step": _at_least(1),
    "eval.every": _at_least(0),
    "eval.max_prompts": _at_least(1),
}


def check_config(config: ConfigDict) -> None:
    """Raises `UserError` for the first value that cannot work, before anything is loaded."""
    require(isinstance(config, ConfigDict), "The config must come from gfcr.default_config().")
    defaults = default_config()
    for key, (allowed, wanted) in _RULES.items():
        value = config[key]
        fits = defaults[key] is None if value is None else allowed(value)
        require(fits, f"config.{key} is {value!r}, but must be {wanted}.")
    require(config.model, "Set config.model (--config.model=...) to a Hugging Face model's name or folder.")
    checked_stop(config.sampling.stop)
    batch, lora = config.batch, config.lora
    require(
        (config.learner.minibatches or 1) <= batch.groups,
        f"learner.minibatches ({config.learner.minibatches}) must be at most batch.groups ({batch.groups}).",
    )
    require(
        config.sampling.scheduler == "driver" or not (config.driver.devices or config.driver.run_ahead),
        "driver.devices and driver.run_ahead need sampling.scheduler='driver'. Set it, or leave them at 0.",
    )
    require(
        lora.rank or (lora.alpha is None and lora.targets is None),
        "lora.alpha or lora.targets is set, but lora.rank is 0, which is a full fine-tune. Set lora.rank.",
    )
