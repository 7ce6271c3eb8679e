"""The values that a config's keys may take."""

import dataclasses
import math
import numbers
import os

from ml_collections import ConfigDict

from gfcr_jax.cluster import PLATFORMS
from gfcr_jax.configuration import default_config
from gfcr_jax.errors import require
from gfcr_jax.step import Rule, Settings, above, at_least, check_value, one_of

_RULES: dict[str, Rule] = {
    **{each.metadata["key"]: each.metadata["rule"] for each in dataclasses.fields(Settings)},
    "platform": one_of(*PLATFORMS),
    "devices": at_least(1),
    "max_idle_steps": at_least(0),
    "epochs": above(0),
    "token_budget": above(0),
    "warm_start": (lambda value: isinstance(value, str | os.PathLike), "a profile's file or a run's folder"),
    "reasoning.start": (bool, "some text"),
    "reasoning.end": (bool, "some text"),
    "reasoning.step_reward": (callable, "a function f(steps, **columns)"),
    "reasoning.has_answer": (callable, "a function f(steps, **columns)"),
    "reasoning.hint": (callable, "a function from a row to its hint"),
    "data.template": (callable, "a function from a row to its prompt"),
    "data.chat": one_of("auto", "never"),
    "data.chat_template_kwargs": (
        lambda value: hasattr(value, "items"),
        "a dict, such as {'enable_thinking': False}",
    ),
    "data.overlong": one_of("drop", "error"),
    "sampling.scheduler": one_of("in_step", "driver"),
    "tree.interval": at_least(1),
    "tree.branches": at_least(2),
    "replay.capacity": at_least(1),
    "driver.devices": at_least(0),
    "driver.run_ahead": at_least(0),
    "check.prompts": at_least(1),
    "lora.rank": at_least(0),
    "lora.alpha": above(0),
    "optimizer.learning_rate": (
        lambda value: callable(value) or (isinstance(value, int | float) and 0 <= value < math.inf),
        "a number from 0 up, or an optax schedule",
    ),
    "optimizer.schedule": one_of("constant", "linear", "cosine"),
    "optimizer.warmup_updates": at_least(0),
    "optimizer.max_grad_norm": at_least(0, numbers.Real),
    "checkpoint.every": at_least(0),
    "checkpoint.keep": at_least(1),
    "checkpoint.keep_best": at_least(0),
    "checkpoint.poll_every": at_least(0),
    "log.groups": at_least(0),
    "log.trace_step": at_least(1),
    "eval.every": at_least(0),
    "eval.max_prompts": at_least(1),
}


def check_config(config: ConfigDict) -> Settings:
    """Raises `UserError` for the first value that cannot work. Returns the keys that the step reads."""
    require(isinstance(config, ConfigDict), "The config must come from gfcr.default_config().")
    defaults = default_config()
    for key, rule in _RULES.items():
        check_value(f"config.{key}", config[key], rule, may_be_none=defaults[key] is None)
    require(config.model, "Set config.model (--config.model=...) to a Hugging Face model's name or folder.")
    require(
        config.sampling.scheduler == "driver" or not (config.driver.devices or config.driver.run_ahead),
        "driver.devices and driver.run_ahead need sampling.scheduler='driver'. Set it, or leave them at 0.",
    )
    require(
        config.lora.rank or (config.lora.alpha is None and config.lora.targets is None),
        "lora.alpha or lora.targets is set, but lora.rank is 0, which is a full fine-tune. Set lora.rank.",
    )
    require(
        config.optimizer.schedule == "constant" or not callable(config.optimizer.learning_rate),
        "optimizer.learning_rate is a schedule already, and optimizer.schedule is set too. Keep one.",
    )
    return Settings(**{each.name: config[each.metadata["key"]] for each in dataclasses.fields(Settings)})
