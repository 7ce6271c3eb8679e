"""`config.json`: the resolved config of a run, and what has changed in it from which step."""

import dataclasses
import logging
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from gfcr_jax.checkpoint import RunFolder, describe
from gfcr_jax.configuration import default_config
from gfcr_jax.core import Transform
from gfcr_jax.data import listed_sources
from gfcr_jax.errors import require
from gfcr_jax.recipes import Recipe
from gfcr_jax.reporting import Change, in_words
from gfcr_jax.training._job import Job
from gfcr_jax.training._learning_rate import length_key
from gfcr_jax.training._method import resolve_recipe

_log = logging.getLogger("gfcr_jax")
# Keys and sections that leave what is trained as it is. The model and the data may move, because `run.json`
# knows them by their content.
_HARMLESS = (
    *("checkpoint", "log", "eval", "evaluation_sets", "data.eval", "check", "max_idle_steps"),
    "epochs",  # `steps` shows its effect
    *("platform", "devices", "mesh", "driver.devices", "sampling.slots", "model", "data.train"),
    *("learner.microbatch_tokens", "learner.remat", "learner.attention", "learner.skip_zero_advantage"),
    *("sampling.kv_bytes", "sampling.attention", "data.image_cache_bytes"),
)
# Those of them that change a compared run's accuracy, its costs, or its chances to reach a target.
_MEASURING = (
    *("evaluation_sets", "eval.max_prompts", "eval.every"),
    *("sampling.slots", "learner.skip_zero_advantage"),
)
# A stored run that lacks one of these arguments behaved as with this value.
_NEWER_ARGUMENTS: dict[str, dict[str, Any]] = {
    "april": {"round_size": 0.0},
    "cispo": {"floor": 0},
    "drop_low_variance": {"min_passing": 0},
    "keep_concise": {"whole_if_flat": False},
    "retire_solved": {"max_share": 1.0},
    "reuse_groups": {"max_reuses": None, "only_mixed": False},
    "success_buckets": {"keep_failed": True},
}
_LIMITS = ("steps", "token_budget")


@dataclasses.dataclass(frozen=True)
class ConfigRecord:
    """A job's config, by dotted key, with the chain and the objective that it resolves to."""

    values: dict[str, Any]
    changes: list[Change] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, job: Job) -> "ConfigRecord":
        sets = {name: prompts.fingerprint[:12] for name, prompts in job.datasets.evaluation.items()}
        return cls(_described(job.config) | _resolved(job.recipe) | {"evaluation_sets": sets})

    def record(self) -> dict[str, Any]:
        """The content of `config.json`."""
        nested: dict[str, Any] = {}
        for key, value in self.values.items():
            section, dot, name = key.partition(".")
            (nested.setdefault(section, {}) if dot else nested)[name or section] = value
        return nested | {"changes": self.changes}

    def after(self, record: Mapping[str, Any], step: int, config: ConfigDict) -> "ConfigRecord":
        """These settings as the next in the history of a run that has `record`, and has reached `step`."""
        defaults = _described(default_config())
        sections = {key.partition(".")[0] for key in (*self.values, *defaults) if "." in key}
        # A key that is newer than the run had its default.
        before = defaults | dict(_dotted(record, sections))
        for change in reversed(record["changes"]):
            if change["from_step"] > step:  # no checkpoint holds a step that it affected
                before[change["key"]] = change["before"]
        objective = (before.get("recipe") or {}).get("objective", {})
        _add_newer_arguments([*(before.get("chain") or []), objective])
        same = {key for key, value in self.values.items() if before.get(key) == value}
        if not same & {"steps", "chain"} and isinstance(before["steps"], int):
            # A recipe may stretch its own schedule over the run, and that is no further change.
            as_long = ConfigDict(config.to_dict() | {"steps": before["steps"]})
            same |= {"chain"} if _resolved(resolve_recipe(as_long))["chain"] == before["chain"] else set()
        if same >= {"chain", "recipe"}:  # however it is spelled
            same.add("pipeline")
        new = [
            {"from_step": step + 1, "key": key, "before": before.get(key), "after": value}
            for key, value in self.values.items()
            if key not in same
        ]
        return ConfigRecord(
            self.values, [each for each in record["changes"] if each["from_step"] <= step] + new
        )

    def review(self, folder: Any, step: int, *, is_finished: bool, may_change: bool) -> None:
        """Says what changes after `step`, or raises `UserError` if the run must not go on like that."""
        new = [change for change in self.changes if change["from_step"] > step]
        length = length_key(self.values)
        beyond = f"past step {step}" if self.values["epochs"] else f"above {step}"
        grave = [change for change in new if _changes_training(change)]
        if is_finished and self.values["steps"] >= step:  # then it did train for as long as is asked
            grave = [change for change in grave if change["key"] != "steps"]
        require(
            may_change or not grave,
            f"{folder} holds a run with other settings, at step {step}:\n{_listed(grave)}\n"
            "To start a new run, give a new folder with --workdir DIR. To continue this one under the new "
            f"settings, give --workdir {folder}{f' and a higher --{length}' if is_finished else ''}.",
        )
        require(
            not (is_finished and grave),
            f"The run in {folder} finished at step {step} with other settings, so its results are not this "
            f"config's:\n{_listed(grave)}\nTo train this config, use a new workdir (--workdir). To continue "
            f"that run under it, raise {length} {beyond}, and any token_budget.",
        )
        if is_finished and new:
            _log.warning(
                "The run is finished, so its figures do not reflect these changes:\n%s", _listed(new)
            )
        elif new:
            level = logging.WARNING if grave else logging.INFO
            _log.log(
                level, "From step %d, the run continues with other settings:\n%s", step + 1, _listed(new)
            )

    def require_comparable(self, folder: RunFolder, step: int, config: ConfigDict) -> None:
        """Raises `UserError` unless these settings trained and evaluated all of the run in `folder`."""
        record = folder.read_config()
        require(record, f"{folder.path} has no config.json, so its settings are not known. Move it away.")
        assert record
        changes = [
            change
            for change in self.after(record, step, config).changes
            if _changes_training(change) or change["key"] in _MEASURING
        ]
        require(
            not changes,
            f"{folder.path} holds a run with other settings:\n{_listed(changes)}\n"
            "Put them back, move that folder away, or use a new workdir (--workdir).",
        )


def _changes_training(change: Change) -> bool:
    key = change["key"]
    if key in _LIMITS:
        before, after = (math.inf if change[side] is None else change[side] for side in ("before", "after"))
        return after < before
    return key not in _HARMLESS and key.partition(".")[0] not in _HARMLESS


def _add_newer_arguments(parts: list[dict[str, Any]]) -> None:
    for part in parts:
        if newer := _NEWER_ARGUMENTS.get(part.get("function", "")):
            part["arguments"] = newer | part.get("arguments", {})


def _listed(changes: list[Change]) -> str:
    return "\n".join(f"  {in_words(change)}" for change in changes)


def _described(config: ConfigDict) -> dict[str, Any]:
    sections = {key for key, value in config.items() if isinstance(value, ConfigDict)}
    described = {}
    for key, value in _dotted(config, sections):
        if key in ("data.train", "data.eval"):
            value = _source(value)
        elif key == "pipeline" and isinstance(value, Transform | Recipe):  # "chain" has its parts
            value = type(value).__name__
        elif key == "pipeline" and callable(value):
            value = getattr(value, "__name__", "function")
        described[key] = describe(value, key)
    return described


def _dotted(nested: Any, sections: set[str]) -> Iterator[tuple[str, Any]]:
    for key, value in nested.items():
        if key in sections and hasattr(value, "items"):
            yield from ((f"{key}.{name}", each) for name, each in value.items())
        else:
            yield key, value


def _source(source: Any) -> Any:
    """Files by their paths. Rows are never written out."""
    if source is None or isinstance(source, str | os.PathLike):
        return source
    if isinstance(source, dict | ConfigDict) and not hasattr(source, "with_format"):
        return {name: _source(each) for name, each in source.items()}
    if (listed := listed_sources(source))[0] is not source:
        return [_source(each) for each in listed]
    return f"{len(source):,} rows" if isinstance(source, list | tuple) else type(source).__name__


def _resolved(recipe: Recipe) -> dict[str, Any]:
    parts = [
        {"name": part.name} | describe(part) | {"name": part.name, "phase": part.phase}
        for part in recipe.chain.parts or ()
    ]
    return {
        "chain": parts,
        "recipe": {"objective": describe(recipe.objective), "minibatches": recipe.minibatches},
    }
