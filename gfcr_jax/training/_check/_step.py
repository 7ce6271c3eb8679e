"""Builds a config's step from shapes, compiles it, and says whether it fits."""

import dataclasses
import functools
import math
import re
import types
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from gfcr_jax import models
from gfcr_jax.cluster import Hardware
from gfcr_jax.core import PromptTable
from gfcr_jax.errors import UserError, require
from gfcr_jax.step import FrozenWeights, Policy, Program, State, Target, split_model
from gfcr_jax.training._check._counters import Counters
from gfcr_jax.training._check_config import check_config
from gfcr_jax.training._job import Job, divide_devices
from gfcr_jax.training._learning_rate import check_schedule
from gfcr_jax.training._method import build_optimizer, resolve_recipe, updates_a_step

_GIB = 2**30
_ADVICE = {
    "weights": "use more devices or a larger mesh.fsdp",
    "optimiser": "set lora.rank, or use more devices or optimizer.algorithm='adafactor'",
    "KV": "lower sampling.kv_bytes or sampling.max_new_tokens",
    "pool": "lower batch.groups, or set mesh.rules={'groups': ('data', 'fsdp')}",
    "temporaries": "set learner.remat=True, or lower learner.microbatch_tokens",
}


@dataclasses.dataclass(frozen=True)
class MemoryReport:
    notes: list[str]
    memory: dict[str, int]
    """Bytes on each device, by part."""
    limit: int | None

    def __str__(self) -> str:
        parts = self.memory | {"total": sum(self.memory.values())}
        table = [f"  {name:<12}{size / _GIB:9.3f} GiB" for name, size in parts.items()]
        limit = f" of {self.limit / _GIB:.2f}" if self.limit else ""
        return "\n".join([*self.notes, "Memory per device:", *table]) + limit

    def refusal(self, compiler_says: str = "") -> UserError:
        largest = sorted(self.memory, key=self.memory.__getitem__, reverse=True)[:3]
        advice = "".join(f"\n  for the {part}, {_ADVICE[part]}" for part in largest)
        return UserError(f"The run does not fit.{compiler_says}\n{self}\nTo make room:{advice}")


class StandInPrompts:
    """The sizes of a data set that the user has not named yet: every prompt is as long as allowed."""

    column_names = ("prompt", "answer")
    images = None

    def __init__(self, count: int, length: int, tokenizer: Any):
        self.format = types.SimpleNamespace(tokenizer=tokenizer)
        self.offsets, self.sources = np.arange(count + 1) * length, {"train": count}

    def __len__(self) -> int:
        return len(self.offsets) - 1


def check(config: ConfigDict, target: Target | None = None) -> MemoryReport:
    """Raises `UserError` if the run cannot start, or does not fit on `target` (by default, this machine)."""
    job, program, inputs, notes = abstract_step(config, target)
    state, policy, prompts = inputs
    kv = state.kv or _shapes_of(program.sampler.engine.core.empty)
    if job.setup.target.platform in ("cuda", "rocm"):
        notes.append("JAX takes 75% of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.")
    if config.sampling.scheduler == "driver":
        notes.append(_check_driver(job, (state.params, policy.frozen), kv))
    parts = {
        "weights": (state.params, state.extras, policy),
        "optimiser": state.opt_state,
        "KV": kv,
        "pool": (state.rollouts, prompts),
    }
    report = MemoryReport(
        notes, {name: _bytes_per_device(tree) for name, tree in parts.items()}, job.setup.target.memory
    )
    known = sum(report.memory.values())
    if report.limit and known > report.limit:
        raise report.refusal()
    try:
        compiled = program.step.lower(*inputs).compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        excess = re.search(r"Used \S+ of \S+ \w+", str(error))
        reason = excess[0] if excess else str(error).splitlines()[0]
        report.memory["temporaries"] = max((report.limit or 0) - known, 0)
        raise report.refusal(f" The compiler says: {reason}. Temporaries need more than shown.") from None
    used, hlo = compiled.memory_analysis(), compiled.as_text()
    assert used is not None and hlo is not None
    if job.setup.target.platform != "cpu":
        notes.append(str(Counters.of(hlo, program.sampler.engine.core)))
    total = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    report.memory["temporaries"] = max(total + used.temp_size_in_bytes - known, 0)
    if report.limit and sum(report.memory.values()) > report.limit:
        raise report.refusal()
    return report


def abstract_step(
    config: ConfigDict, target: Target | None
) -> tuple[Job, Program, tuple[State, Policy, PromptTable], list[str]]:
    """The program, the sharded shapes of its step's arguments, and what was found or assumed."""
    notes, has_data = [], config.data.train is not None
    stand_in = None if has_data else config.check.model
    require(
        stand_in is None or isinstance(stand_in, models.DecoderConfig),
        f"check.model must be a gfcr.models.DecoderConfig, not {stand_in!r}.",
    )
    if target:  # for this machine's own devices, `Job` checks the same
        check_config(config)
        Hardware(target.platform, len(target.devices), target.processes).check(config)
    job = Job(config, target, stand_in)
    prompts: Any = StandInPrompts(config.check.prompts, config.sampling.max_prompt_tokens, job.tokenizer)
    if has_data:
        prompts = job.training_set(job.datasets.leaked())
        job.evaluation_sets()
    else:
        model = f", and the sizes in check.model for {config.model}" if stand_in else ""
        notes.append(
            f"data.train is unset, so this assumes {len(prompts):,} prompts of the longest size{model}."
        )
    if has_data or not config.epochs:
        check_schedule(job.config, job.updates_a_step)
    program, setup, layout = job.algorithm(prompts).program, job.setup, job.setup.learner_layout
    # The Driver's step is a Python loop, which cannot be compiled, so the jitted step stands in for it.
    program.keeps_kv = program.sampler.spec.needs.keep_kv

    def load() -> tuple[Policy, Any]:
        model = models.Decoder(job.model.config, nnx.Rngs(0))
        with_reference = setup.settings.has_fixed_reference
        policy, params = split_model(model, dtype=setup.dtype, lora=job.lora, keep_reference=with_reference)
        return policy.replace(others={name: frozen(each) for name, each in setup.others.items()}), params

    def frozen(other: Any) -> FrozenWeights:
        decoder = jax.tree.map(lambda weight: weight.astype(setup.dtype), models.Decoder(other.config))
        has_head = isinstance(other, models.StoredClassifier)
        return FrozenWeights(decoder, jnp.zeros(other.config.hidden_size) if has_head else None)

    policy, params = jax.tree.map_with_path(
        lambda path, x: x.update(sharding=layout.weight_sharding(jax.tree_util.keystr(path), x.shape)),
        jax.eval_shape(load),
    )
    sizes = int(prompts.offsets[-1]), len(prompts.offsets)
    whole = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.int32, sharding=layout.sharding())
    columns: Any = [whole((size,)) for size in sizes]
    table = PromptTable(*columns).replace(images=setup.images(prompts, lambda array: whole(array.shape)))
    state = _shapes_of(program.first_state, params, config.seed)
    notes += _describe_sizes(job, program)
    return job, program, (state, policy, table), notes


def _describe_sizes(job: Job, program: Program) -> list[str]:
    def mesh(layout: models.Layout) -> str:
        return ", ".join(f"{axis}={n}" for axis, n in layout.sizes.items()) if layout.mesh else "no mesh"

    devices, core, forward = job.setup.target.devices, program.sampler.engine.core, program.learner.forward
    forms = (
        f"{form.tokens:,} tokens ({form.attention} attention{', remat' * form.remat})"
        for form in forward.forms
    )
    return [
        f"{len(devices)} x {devices[0].device_kind} ({mesh(core.layout)}), {job.setup.dtype}, "
        f"{job.setup.slots} slots.",
        f"The learner ({mesh(forward.layout)}) takes microbatches of {' or '.join(forms)}.",
    ]


def _check_driver(job: Job, weights: Any, kv: Any) -> str:
    """A Driver shards nothing: its device holds all the weights, and the KV of its share of the slots."""
    count, limit = len(job.driver_devices), job.setup.target.memory
    needed = sum(leaf.size for leaf in jax.tree.leaves(weights)) * job.setup.dtype.itemsize
    needed += sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(kv)) // max(count, 1)
    where = f"each of its {count} device(s)" if count else "the learner's first device"
    found = f"The Driver needs about {needed / _GIB:.3f} GiB for weights and KV on {where}"
    require(
        not limit or needed <= limit,
        f"The run does not fit. {found}, which has {(limit or 0) / _GIB:.2f}. Raise driver.devices, "
        f"{_ADVICE['KV']}, or use sampling.scheduler='in_step'.",
    )
    return f"{found}. The figures below are for the in_step scheduler on the learner's devices."


def _shapes_of(function: Any, *args: Any) -> Any:
    """The result's shapes with their shardings, which only the compiler can tell."""
    try:
        return jax.jit(function).lower(*args).compile().out_info
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(
            f"The run does not fit, even at its start. The compiler says: {str(error).splitlines()[0]} "
            f"For the KV, {_ADVICE['KV']}. For the optimiser, {_ADVICE['optimiser']}."
        ) from None


def _bytes_per_device(tree: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape) if leaf.sharding else leaf.shape)
        * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(tree)
    )


def check_plan(config: ConfigDict, hardware: Hardware, model: models.DecoderConfig | None) -> None:
    """Raises `UserError` for what would stop a run on this hardware, with no data, weights or compiler."""
    devices = hardware.devices or config.devices
    target = Target.planned(hardware.platform, devices) if devices else None
    if target and model:
        job = Job(config, target, model, others_of=lambda part: False)
        # The shortest prompts, so that nothing is refused that the real ones might pass.
        prompts: Any = StandInPrompts(config.check.prompts, 1, job.tokenizer)
        job.algorithm(prompts).close()
    else:
        build_optimizer(config.optimizer)
        if target:
            sizes = {axis: config.mesh[axis] for axis in models.MESH_AXES}
            models.check_mesh(len(divide_devices(target, config)[0].devices), sizes, config.mesh.rules or {})
    recipe = resolve_recipe(config)
    if not config.epochs:  # or the run's length is not known yet
        check_schedule(config, updates_a_step(config, recipe))
