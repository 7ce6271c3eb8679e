"""The numbers and switches of an `Algorithm`, and the values that each may take."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gfcr_jax.attention import IMPLEMENTATIONS, PAGED_KERNELS
from gfcr_jax.data import checked_stop
from gfcr_jax.errors import require
from gfcr_jax.objectives import Correction

Rule = tuple[Callable[[Any], Any], str]
"""A test of a value, and the words for what passes it."""


def at_least(low: int, kind: type = numbers.Integral) -> Rule:
    whole = ", and a whole number" if kind is numbers.Integral else ""
    return (lambda value: isinstance(value, kind) and low <= value < 2**31), (  # type: ignore[operator]
        f"at least {low} and below 2**31{whole}"
    )


def above(low: int, why: str = "") -> Rule:
    return (
        lambda value: isinstance(value, numbers.Real) and low < float(value) < math.inf
    ), f"above {low}{why}"


def one_of(*choices: str) -> Rule:
    return (lambda value: value in choices), f"one of {', '.join(map(repr, choices))}"


def check_value(name: str, value: Any, rule: Rule, *, may_be_none: bool) -> None:
    allowed, wanted = rule
    require(may_be_none if value is None else allowed(value), f"{name} is {value!r}, but must be {wanted}.")


_SWITCH: Rule = (lambda value: isinstance(value, bool)), "True or False"
_TOP_K: Rule = (lambda value: value == 0 or at_least(2)[0](value)), "0 (off) or at least 2"
_SHARE: Rule = (lambda value: above(0)[0](value) and value <= 1), "above 0 and at most 1"
_MIN_P: Rule = (lambda value: at_least(0, numbers.Real)[0](value) and value < 1), "at least 0 and below 1"
_TEMPERATURE = above(0, ", or a group's rollouts would all be the same")
_STOP: Rule = (lambda value: checked_stop(value) is not None), "a list of strings"
_AXES: Rule = (lambda value: hasattr(value, "items")), "a dict from logical axes to mesh axes"


def _setting(key: str, default: Any, rule: Rule) -> Any:
    return dataclasses.field(default=default, metadata={"key": key, "rule": rule})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Each is the config key that it names here, and docs/configuration.md describes it."""

    seed: int = _setting("seed", 0, at_least(0))
    steps: int = _setting("steps", 100, at_least(0))
    dtype: str = _setting("dtype", "auto", one_of("auto", "float32", "bfloat16"))
    groups: int = _setting("batch.groups", 8, at_least(1))
    group_size: int = _setting("batch.group_size", 8, at_least(1))
    max_groups: int | None = _setting("batch.max_groups", None, at_least(1))
    max_prompt_tokens: int | None = _setting("sampling.max_prompt_tokens", None, at_least(1))
    max_new_tokens: int = _setting("sampling.max_new_tokens", 256, at_least(1))
    temperature: float = _setting("sampling.temperature", 1.0, _TEMPERATURE)
    top_k: int = _setting("sampling.top_k", 0, _TOP_K)
    top_p: float = _setting("sampling.top_p", 1.0, _SHARE)
    min_p: float = _setting("sampling.min_p", 0.0, _MIN_P)
    repetition_penalty: float = _setting("sampling.repetition_penalty", 1.0, above(0))
    stop: Sequence[str] | None = _setting("sampling.stop", None, _STOP)
    slots: int | None = _setting("sampling.slots", None, at_least(1))
    kv_bytes: float | None = _setting("sampling.kv_bytes", None, above(0))
    image_cache_bytes: float = _setting("data.image_cache_bytes", 2**31, above(0))
    sampling_attention: str = _setting("sampling.attention", "auto", one_of("auto", *PAGED_KERNELS))
    minibatches: int | None = _setting("learner.minibatches", None, at_least(1))
    num_iterations: int = _setting("learner.num_iterations", 1, at_least(1))
    microbatch_tokens: int | None = _setting("learner.microbatch_tokens", None, at_least(1))
    kl_weight: float = _setting("learner.kl_weight", 0.0, at_least(0, numbers.Real))
    reference_every: int = _setting("learner.reference_every", 0, at_least(0))
    reference_mix: float = _setting("learner.reference_mix", 1.0, _SHARE)
    correction: Correction = _setting(  # noqa: RUF009 (it is a field)
        "learner.correction", "truncate", one_of("truncate", "reject", "mask_stale", "none")
    )
    correction_cap: float = _setting("learner.correction_cap", 2.0, above(1))
    skip_zero_advantage: bool = _setting("learner.skip_zero_advantage", True, _SWITCH)
    routing_replay: bool = _setting("learner.routing_replay", True, _SWITCH)
    remat: bool | None = _setting("learner.remat", None, _SWITCH)
    attention: str = _setting("learner.attention", "auto", one_of("auto", *IMPLEMENTATIONS))
    mesh_data: int | None = _setting("mesh.data", None, at_least(1))
    mesh_fsdp: int | None = _setting("mesh.fsdp", None, at_least(1))
    mesh_tensor: int | None = _setting("mesh.tensor", None, at_least(1))
    mesh_learner_tensor: int | None = _setting("mesh.learner_tensor", None, at_least(1))
    mesh_rules: Mapping[str, Any] | None = _setting("mesh.rules", None, _AXES)

    def __post_init__(self) -> None:
        for each in dataclasses.fields(self):
            check_value(
                each.name, getattr(self, each.name), each.metadata["rule"], may_be_none=each.default is None
            )
        require(
            (self.minibatches or 1) <= self.groups,
            f"learner.minibatches ({self.minibatches}) must be at most batch.groups ({self.groups}).",
        )
        require(
            self.kl_weight or not self.reference_every,
            "learner.reference_every is set, but learner.kl_weight is 0, so there is no reference. Set both.",
        )
        require(
            self.reference_every or self.reference_mix == 1,
            "learner.reference_mix is set, but the reference never moves. Set learner.reference_every.",
        )

    @property
    def has_fixed_reference(self) -> bool:
        return self.kl_weight > 0 and not self.reference_every
