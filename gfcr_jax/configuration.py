"""The config's keys and defaults, and access by dotted name. docs/configuration.md describes each key."""

import contextlib
import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict, FieldReference
from ml_collections.config_dict import placeholder

from gfcr_jax.errors import UserError

DEFAULT_LEARNING_RATE = 1e-6
# Other trainers' names for our keys, which a search for similar spellings would miss.
_USUAL_NAMES = {
    "lr": "learning_rate",
    "batch_size": "groups",
    "num_train_epochs": "epochs",
    "lr_scheduler_type": "schedule",
    "num_generations": "group_size",
    "max_completion_length": "max_new_tokens",
}


def default_config() -> ConfigDict:
    """A full fine-tune with GRPO and no KL. Set at least `model`, `data.train` and `reward`.

    The result is locked, so that a mistyped key is an error. Add keys of your own inside
    `with config.unlocked():`.
    """

    def anything(default: Any = None) -> FieldReference:
        return FieldReference(default, field_type=object)

    config = {
        "model": anything(),
        "teacher": anything(),
        "dtype": "auto",
        "platform": "auto",
        "devices": placeholder(int),
        "seed": 0,
        "steps": 100,
        "epochs": placeholder(float),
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
            "encoding": placeholder(str),
            "chat": "auto",
            "chat_template_kwargs": anything(),
            "overlong": "drop",
            "image_options": anything(),
            "image_cache_bytes": anything(2**31),
        },
        "batch": {"groups": 8, "group_size": 8, "max_groups": placeholder(int)},
        "sampling": {
            "max_prompt_tokens": 512,
            "max_new_tokens": 256,
            "temperature": 1.0,
            "top_k": 0,
            "top_p": 1.0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "stop": anything(),
            "slots": placeholder(int),
            "kv_bytes": anything(),
            "attention": "auto",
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
            "num_iterations": 1,
            "microbatch_tokens": placeholder(int),
            "kl_weight": 0.0,
            "reference_every": 0,
            "reference_mix": 1.0,
            "correction": "truncate",
            "correction_cap": 2.0,
            "skip_zero_advantage": True,
            "routing_replay": True,
            "remat": placeholder(bool),
            "attention": "auto",
        },
        "mesh": {
            "data": placeholder(int),
            "fsdp": placeholder(int),
            "tensor": placeholder(int),
            "learner_tensor": placeholder(int),
            "rules": anything(),
        },
        "lora": {"rank": 0, "alpha": placeholder(float), "targets": anything()},
        "optimizer": {
            "algorithm": anything("adam"),
            "learning_rate": anything(DEFAULT_LEARNING_RATE),
            "schedule": "constant",
            "warmup_updates": 0,
            "max_grad_norm": 1.0,
        },
        "checkpoint": {"every": 50, "keep": 2, "keep_best": 0, "kv": True, "poll_every": 32},
        "log": {"groups": 1, "sinks": anything(), "trace_step": placeholder(int)},
        "eval": {"every": 50, "max_prompts": placeholder(int)},
        "check": {"model": anything(), "prompts": 20_000},
    }
    return ConfigDict(config).lock()


def leaves(config: ConfigDict, prefix: str = "") -> Iterator[tuple[str, ConfigDict]]:
    """Each dotted key that holds a value, with the section that it is in."""
    for name, value in config.items():
        if isinstance(value, type(config)) and config.get_type(name) is not object:
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, config


@contextlib.contextmanager
def applied(config: ConfigDict, values: Mapping[str, Any]) -> Iterator[None]:
    """Sets dotted keys for the length of the block. A copy would cut the references between keys."""
    keys = dict(leaves(config))
    with contextlib.ExitStack() as undo:
        for key, value in values.items():
            if key not in keys:
                raise UserError(no_such_key(key, keys, ""))
            section, name = keys[key], key.rpartition(".")[2]
            undo.callback(section.__setitem__, name, section[name])
            try:
                section[name] = value
            except TypeError:
                kind = section.get_type(name).__name__
                raise UserError(f"config.{key} takes values of the type {kind}, not {value!r}.") from None
        yield


def no_such_key(key: str, known: Collection[str], prefix: str) -> str:
    """Suggests the nearest keys. `prefix` is how the user writes one, such as "--config."."""
    name = key.rpartition(".")[2]
    by_name = {each: each.rpartition(".")[2] for each in known}
    similar_names = difflib.get_close_matches(name, by_name.values(), n=1)
    nearest = (
        [each for each in known if each.startswith(f"{key}.")]
        or [each for each in known if by_name[each] == _USUAL_NAMES.get(name, name)]
        or difflib.get_close_matches(key, known, n=1, cutoff=0.7)
        or [each for each in known if by_name[each] in similar_names]
    )
    listed = " or ".join(prefix + each for each in nearest[:3])
    hint = f"Did you mean {listed}?" if nearest else "See docs/configuration.md."
    return f"The config has no key {key!r}. {hint}"
