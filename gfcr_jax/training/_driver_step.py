"""The step under the `driver` scheduler: a Python loop over jitted pieces, with the generate phase eager."""

import contextlib
import dataclasses
import functools
from typing import Any

import jax

from gfcr_jax.core import Context, FrozenModel, Pool, PromptTable
from gfcr_jax.engine import InStepScheduler, Usage
from gfcr_jax.errors import UserError, require
from gfcr_jax.models import Decoder
from gfcr_jax.serving import DriverScheduler
from gfcr_jax.step import (
    Params,
    Policy,
    Program,
    Progress,
    Rollouts,
    Round,
    State,
    must_decode,
)

_Inputs = tuple[State, Policy, PromptTable]  # of `Program.context`


class DriverStep:
    """Takes a `Program`'s step with JetStream's Driver, whose threads run from the first step until `close`.

    Args:
        devices: One Driver runs on each. With none, one shares the learner's first device.
        run_ahead: At 0 the Driver rests during the update, and samples with the learner's weights. At k it
            decodes the carried-over rollouts meanwhile, and gets new weights once it is k versions behind.
            An update counts from its start, so no token's weights are ever more than k versions behind.
    """

    def __init__(self, program: Program, *, devices: list[jax.Device], run_ahead: int):
        sampler = program.sampler
        require(
            jax.process_count() == 1,
            f"sampling.scheduler='driver' runs in one process, and this job has {jax.process_count()}. "
            "Use sampling.scheduler='in_step'.",
        )
        require(
            sampler.spec.needs.carry_over or not run_ahead,
            f"driver.run_ahead is {run_ahead}, but this pipeline carries no rollouts over an update, so "
            "there is nothing to decode ahead. Use one with generate.april(), or set driver.run_ahead=0.",
        )
        require(
            sampler.engine.draft is None,
            "JetStream's Driver does not see the pool between passes, so it cannot speculate. Leave out "
            "replay.speculate, or use sampling.scheduler='in_step'.",
        )
        slots = sampler.engine.core.sizes.slots
        require(
            len(devices) <= slots,
            f"driver.devices is {len(devices)}, but they have only {slots} slot(s) to divide. Lower it, or "
            "raise sampling.slots.",
        )
        self.program, self.sampler, self.collector = program, sampler, program.collector
        self.devices, self.run_ahead = devices, run_ahead
        self.scheduler: DriverScheduler | None = None
        self._follows_state = False  # whether the Driver's weights and rollouts are those of the next state
        self._frozen: dict[jax.Device, Params] = {}
        self._jit_begin, self._jit_score = jax.jit(self._begin), jax.jit(self._score)
        self._jit_open, self._jit_close = jax.jit(self._open), jax.jit(self._close)
        self._jit_end, self._jit_embed = jax.jit(self._end, donate_argnums=0), jax.jit(self._embed)
        self._jit_consult = jax.jit(self._consult, static_argnums=(0, 1))

    def forget(self) -> None:
        self._follows_state = False

    def close(self) -> None:
        """Stops the Driver's threads. A later step starts new ones."""
        if self.scheduler is not None:
            self.scheduler.close()
        self.scheduler, self._follows_state, self._frozen = None, False, {}

    def step(self, state: State, policy: Policy, prompts: PromptTable) -> tuple[State, dict[str, jax.Array]]:
        try:
            return self._step(state, policy, prompts)
        except BaseException:
            self.close()  # an interrupted Driver is in the middle of a step
            raise

    def _step(self, state: State, policy: Policy, prompts: PromptTable) -> tuple[State, dict[str, jax.Array]]:
        # Every piece gets its arrays committed to where they first were. Otherwise it would compile again.
        shardings = _shardings(state)
        inputs = state.replace(opt_state=None, rollouts=None, extras=None), policy, prompts
        first, unfilled, (key, sampling_key, step) = self._jit_begin(inputs, state.rollouts)
        scheduler = self._prepare(state, policy, prompts, sampling_key)

        def score(pool: Pool, members: jax.Array) -> tuple[jax.Array, jax.Array]:
            with jax.disable_jit(False):
                return self._jit_score(inputs, pool, members)

        def embed(prompts: PromptTable, prompt_id: jax.Array, wanted: jax.Array) -> jax.Array:
            with jax.disable_jit(False):
                return self._jit_embed(inputs, prompts, prompt_id, wanted)

        def consult(name: str, use: str, *arguments: Any) -> Any:
            with jax.disable_jit(False):
                return self._jit_consult(name, use, inputs, *arguments)

        context = Context(
            spec=self.sampler.spec,
            key=key,
            step=step,
            version=state.version,
            prompts=prompts,
            history=state.rollouts.history,
            host=self.sampler.host,
            decode=scheduler,
            score=score,
            embed=embed,
            models={
                name: FrozenModel(*(functools.partial(consult, name, use) for use in ("score", "classify")))
                for name in policy.others
            },
        )
        places = _shardings(first).replace(rollouts=shardings.rollouts)
        progress = jax.device_put(first, places)
        while unfilled:
            generated = self._generate(self._jit_open(inputs, progress), context, first)
            progress, unfilled = self._jit_close(inputs, progress, generated)
            progress = jax.device_put(progress, places)

        state, usage = state.replace(rollouts=progress.rollouts), scheduler.take_usage()
        with scheduler.running_ahead(state.rollouts.pool) if self.run_ahead else contextlib.nullcontext():
            ended = self._jit_end(state, policy, prompts, progress.replace(rollouts=None), usage)
            state, metrics = jax.block_until_ready(ended)
        return jax.device_put(state, shardings), metrics

    def _prepare(
        self, state: State, policy: Policy, prompts: PromptTable, sampling_key: jax.Array
    ) -> DriverScheduler:
        """The scheduler, with weights and KV fit for this step."""
        if self.scheduler is None:
            shared = min(state.step.devices(), key=lambda device: device.id)
            self.scheduler = DriverScheduler(
                self.sampler.engine,
                self.devices or [shared],
                self.sampler.spec.needs.pause_every,
                self.sampler.is_interrupted,
            )
        scheduler, version = self.scheduler, int(state.version)
        is_new, self._follows_state = not self._follows_state, True
        if is_new:
            scheduler.set_stream(prompts, sampling_key)
            # No step donates these, so they need not be copies.
            self._frozen = {device: jax.device_put(policy.frozen, device) for device in scheduler.devices}
        if not self.sampler.spec.needs.keep_kv:
            scheduler.drop_kv()
        if is_new or version - scheduler.version >= max(self.run_ahead, 1):
            scheduler.swap(functools.partial(self._copy_model, policy, state.params), version)
        return scheduler

    def _copy_model(self, policy: Policy, params: Params, device: jax.Device) -> Decoder:
        # `device_put` alone may share the learner's buffers, which the update donates.
        copies = jax.tree.map(lambda w: jax.device_put(w.astype(policy.dtype).copy(), device), params)
        return policy.replace(frozen=self._frozen[device]).model(copies)

    def _generate(self, opened: Round, context: Context, first: Progress) -> Round:
        places = _shardings(opened).replace(metrics=_shardings(first.metrics))
        if self.run_ahead:  # so that transforms see, and the round counts, what was decoded ahead
            pool = context.decode(opened.rollouts.pool, until_groups=0)
            opened = opened.replace(rollouts=opened.rollouts.replace(pool=pool))
        with jax.disable_jit():  # `lax.while_loop` and its kin then run in Python, and may call `decode`
            generated = self.collector.generate(opened, context)
            while generated.again:
                generated = self.collector.generate(generated, context)
        # Which metrics an eager phase reports can depend on the branches that it took.
        return jax.device_put(generated.replace(metrics=first.metrics | generated.metrics), places)

    def _begin(
        self, inputs: _Inputs, rollouts: Rollouts
    ) -> tuple[Progress, jax.Array, tuple[jax.Array, ...]]:
        collector, context = self.collector, self.program.context(*inputs)
        assert isinstance(context.decode, InStepScheduler)
        idle = dataclasses.replace(context, decode=lambda pool, **limits: pool)

        def run_round(progress: Progress) -> Any:
            return collector.close_round(collector.generate(collector.open_round(progress, idle), idle), idle)

        with must_decode(collector.chain, idle) as idle:
            first = collector.begin(rollouts, jax.eval_shape(run_round, collector.begin(rollouts, {}))[1])
        return first, collector.unfilled(first), (context.key, context.decode.key, context.step)

    def _open(self, inputs: _Inputs, progress: Progress) -> Round:
        return self.collector.open_round(progress, self._jitted_context(*inputs))

    def _close(self, inputs: _Inputs, progress: Progress, generated: Round) -> tuple[Progress, jax.Array]:
        context = self._jitted_context(*inputs)
        progress = self.collector.advance(progress, *self.collector.close_round(generated, context), context)
        return progress, self.collector.unfilled(progress)

    def _score(self, inputs: _Inputs, pool: Pool, members: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.program.context(*inputs).score(pool, members)

    def _embed(self, inputs: _Inputs, *arguments: Any) -> jax.Array:
        return self.program.context(*inputs).embed(*arguments)

    def _consult(self, name: str, use: str, inputs: _Inputs, *arguments: Any) -> Any:
        return getattr(self.program.context(*inputs).models[name], use)(*arguments)

    def _end(
        self, state: State, policy: Policy, prompts: PromptTable, progress: Progress, usage: Usage
    ) -> tuple[State, dict[str, jax.Array]]:
        context = self._jitted_context(state, policy, prompts)
        rollouts, batch, metrics = self.collector.end(progress.replace(rollouts=state.rollouts), context)
        return self.program.update(state.replace(rollouts=rollouts), policy, prompts, batch, metrics, usage)

    def _jitted_context(self, state: State, policy: Policy, prompts: PromptTable) -> Context:
        return dataclasses.replace(self.program.context(state, policy, prompts), decode=_refuse_to_decode)


def _refuse_to_decode(pool: Pool, **limits: Any) -> Pool:
    raise UserError(
        "Under sampling.scheduler='driver', only the apply function of a transform with phase='generate' "
        "may call context.decode. Move the call there, or use sampling.scheduler='in_step'."
    )


def _shardings(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)
