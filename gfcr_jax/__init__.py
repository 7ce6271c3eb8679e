"""Composable Generate, Filter, Control and Replay rollouts for RL post-training in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from gfcr_jax.errors import StepFailed, UserError
from gfcr_jax.xla_flags import allow_slow_host_calls

if TYPE_CHECKING:
    from gfcr_jax import (
        cluster,
        control,
        core,
        data,
        environments,
        filter,
        generate,
        models,
        objectives,
        recipes,
        replay,
        rewards,
        step,
        testing,
    )
    from gfcr_jax.checkpoint import export
    from gfcr_jax.configuration import default_config
    from gfcr_jax.core import Mean, Needs, Transform, chain
    from gfcr_jax.recipes import Recipe
    from gfcr_jax.reporting import report
    from gfcr_jax.step import Algorithm
    from gfcr_jax.training import build, compare, evaluate, profile, sample, stored_rollouts, train

__all__ = [
    "Algorithm",
    "Mean",
    "Needs",
    "Recipe",
    "StepFailed",
    "Transform",
    "UserError",
    "build",
    "chain",
    "cluster",
    "compare",
    "control",
    "core",
    "data",
    "default_config",
    "environments",
    "evaluate",
    "export",
    "filter",
    "generate",
    "models",
    "objectives",
    "profile",
    "recipes",
    "replay",
    "report",
    "rewards",
    "sample",
    "step",
    "stored_rollouts",
    "testing",
    "train",
]

# On import, because a program may well create an array before it builds a run.
allow_slow_host_calls()

# Names load on first use, so that `gfcr --help` and verifier processes never pay for JAX.
_HOMES = {
    "default_config": "configuration",
    "export": "checkpoint",
    "Algorithm": "step",
    "Recipe": "recipes",
    "report": "reporting",
    **dict.fromkeys(("Mean", "Needs", "Transform", "chain"), "core"),
    **dict.fromkeys(
        ("build", "compare", "evaluate", "profile", "sample", "stored_rollouts", "train"), "training"
    ),
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"gfcr_jax.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"gfcr_jax.{name}")
    raise AttributeError(f"module 'gfcr_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
