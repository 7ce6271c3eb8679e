"""The step: rounds of the chain until a batch is ready, then the update. One jitted program."""

import dataclasses
import functools
import threading
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from gfcr_jax.core import (
    Context,
    FrozenModel,
    History,
    Host,
    Mean,
    Metrics,
    Pool,
    PromptTable,
    Spec,
    map_rows,
)
from gfcr_jax.engine import DecodeState, Engine, InStepScheduler, Usage
from gfcr_jax.errors import Interrupted
from gfcr_jax.step._collector import Collector, Rollouts
from gfcr_jax.step._forward import PackedForward
from gfcr_jax.step._frozen import Consulted
from gfcr_jax.step._learner import Extras, Learner
from gfcr_jax.step._policy import Params, Policy
from gfcr_jax.step._sample import take_sample
from gfcr_jax.step._warm_start import warm_start

_DATA_ORDER, _SAMPLING, _TRANSFORMS = range(3)  # independent streams from the run's key


class State(struct.PyTreeNode):
    """Everything that changes during a run. Restoring it continues the run bit for bit."""

    params: Params
    opt_state: Any
    rollouts: Rollouts
    kv: DecodeState | None  # only when the chain keeps KV during the update
    key: jax.Array  # [2] key data
    step: jax.Array  # [] steps completed
    version: jax.Array  # [] those that changed the weights
    extras: Extras = dataclasses.field(default_factory=Extras)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampler:
    """What a `Context` is made from, for one set of prompts."""

    spec: Spec
    host: Host
    engine: Engine
    forward: PackedForward
    others: dict[str, PackedForward] = dataclasses.field(default_factory=dict)
    """The forward pass of each of the chain's `models`."""
    interrupt: threading.Event = dataclasses.field(default_factory=threading.Event)
    poll_every: int = 0

    def is_interrupted(self) -> bool:
        """Whether decoding must stop. If so, that becomes the step's failure."""
        if interrupted := self.interrupt.is_set():
            self.host.errors.append(Interrupted())
        return interrupted

    def context(
        self,
        policy: Policy,
        params: Params,
        prompts: PromptTable,
        key: jax.Array,
        step: jax.Array,
        version: jax.Array,
    ) -> Context:
        model = policy.model(params)
        others = [
            Consulted(name, weights, self.others[name], self.spec, prompts)
            for name, weights in policy.others.items()
        ]

        def score(pool: Pool, members: jax.Array) -> tuple[jax.Array, jax.Array]:
            # A transform may score a pool that it has made wider than the limit on new tokens.
            forward = self.forward.holding(self.spec.max_prompt_tokens + pool.tokens.shape[-1] - 1)
            return forward(model, pool, prompts, members[..., None] & pool.token_mask)

        sampling_key = jax.random.fold_in(key, _SAMPLING)
        return Context(
            spec=self.spec,
            key=jax.random.fold_in(jax.random.fold_in(key, _TRANSFORMS), step),
            step=step,
            version=version,
            prompts=prompts,
            history=History.empty(self.spec.num_prompts),  # the collector puts in the run's
            host=self.host,
            decode=InStepScheduler(
                engine=self.engine,
                # Pinned as it is stored, or XLA would gather the float32 weights and cast them afterwards.
                model=self.engine.core.prepared(self.forward.layout.constrain_weights(model)),
                prompts=prompts,
                key=sampling_key,
                version=version,
                pause_every=self.spec.needs.pause_every,
                poll=functools.partial(self.host.in_any_process, self.is_interrupted),
                poll_every=self.poll_every,
            ),
            score=score,
            embed=functools.partial(self.forward.after_prompts, model),
            models={each.name: FrozenModel(each.score, each.classify) for each in others},
        )


class Program:
    """The pure functions of an `Algorithm`.

    `step(state, policy, prompts) -> (state, metrics)` donates its state and compiles once. `context` and
    `update` are its pieces, for a scheduler that cannot be traced.

    Args:
        keeps_kv: Whether the state holds the KV of paused rollouts between steps.
        logged_groups: How many of the batch's groups the metrics hold, as "sample".
    """

    def __init__(
        self,
        sampler: Sampler,
        collector: Collector,
        learner: Learner,
        *,
        keeps_kv: bool,
        logged_groups: int = 0,
    ):
        self.sampler, self.collector, self.learner = sampler, collector, learner
        self.keeps_kv, self.logged_groups = keeps_kv, logged_groups
        self.step = jax.jit(self._step, donate_argnums=0)

    def init(self, params: Params, seed: int) -> State:
        """The state before step 1. It reuses the memory of `params`."""
        return jax.jit(self.first_state, donate_argnums=0)(params, seed)

    def first_state(self, params: Params, seed: jax.Array) -> State:
        """What `init` compiles."""
        key = jax.random.key(seed)
        state = State(
            params=params,
            opt_state=self.learner.optimizer.init(params),
            rollouts=self.collector.init(jax.random.fold_in(key, _DATA_ORDER)),
            kv=self.sampler.engine.core.empty() if self.keeps_kv else None,
            key=jax.random.key_data(key),
            step=jnp.zeros((), jnp.int32),
            version=jnp.zeros((), jnp.int32),
            extras=self.learner.first_extras(params, self.sampler.engine.core.dtype),
        )
        # A weak type would become a strong one in the first step, and the second would compile again.
        return self._place(jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state))

    def warm(self, state: State, policy: Policy, prompts: PromptTable, history: History) -> State:
        """The first state, once its transforms have seen `history`. It reuses the memory of `state`."""

        def warmed(state: State, policy: Policy, prompts: PromptTable, history: History) -> State:
            rollouts = warm_start(
                self.collector, state.rollouts, history, self.context(state, policy, prompts)
            )
            return self._place(state.replace(rollouts=rollouts))

        return jax.jit(warmed, donate_argnums=0)(state, policy, prompts, history)

    def _step(self, state: State, policy: Policy, prompts: PromptTable) -> tuple[State, dict[str, jax.Array]]:
        kv = self.sampler.engine.core.empty(scratch=True) if state.kv is None else state.kv
        kv = kv.replace(usage=jax.tree.map(jnp.zeros_like, kv.usage))
        rollouts = state.rollouts.replace(pool=state.rollouts.pool.replace(decode_state=kv))
        rollouts, batch, metrics = self.collector.collect(rollouts, self.context(state, policy, prompts))
        kv = rollouts.pool.decode_state
        state = state.replace(
            rollouts=rollouts.replace(pool=rollouts.pool.replace(decode_state=None)),
            kv=None if state.kv is None else kv,
        )
        return self.update(state, policy, prompts, batch, metrics, kv.usage)

    def context(self, state: State, policy: Policy, prompts: PromptTable) -> Context:
        """What the transforms see during the next step."""
        key = jax.random.wrap_key_data(state.key)
        return self.sampler.context(policy, state.params, prompts, key, state.step + 1, state.version)

    def update(
        self, state: State, policy: Policy, prompts: PromptTable, batch: Pool, metrics: Metrics, usage: Usage
    ) -> tuple[State, dict[str, jax.Array]]:
        """The step's second half: learns from the batch, counts the step, and completes its metrics."""
        params, opt_state, learned, extras = self.learner.learn(
            state.params, state.opt_state, policy, batch, prompts, state.version, state.extras
        )
        has_ended = ~state.rollouts.pool.failed
        engine = self.sampler.engine
        metrics = (
            metrics
            | learned
            | usage.metrics(
                metrics["tokens/generated"],
                slots=engine.core.sizes.slots,
                drafts=engine.draft is not None,
                reuse_kv=self.sampler.spec.needs.reuse_kv,
            )
        )
        state = state.replace(
            params=params,
            opt_state=opt_state,
            extras=self.learner.with_due_reference(extras, params, state.step + 1, has_ended),
            step=state.step + has_ended,
            version=state.version + (learned["updates"] > 0),
        )
        values: dict[str, Any] = {
            name: m.value if isinstance(m, Mean) else jnp.asarray(m) for name, m in metrics.items()
        }
        if self.logged_groups:
            values["sample"] = take_sample(batch, self.logged_groups)
        return self._place(state), engine.core.layout.constrain(values)

    def _place(self, state: State) -> State:
        """Pins the state to the mesh, so that it leaves each step as it came in."""
        layout, learner_layout = self.sampler.engine.core.layout, self.sampler.forward.layout
        rest = layout.constrain(state.replace(params=None, opt_state=None, kv=None, extras=None))
        # Most generators need an odd number of rows. The shards then share out each group's members.
        axes = (None, "groups") if self.sampler.spec.rows % layout.ways("groups") else ("groups",)
        pool = map_rows(
            lambda _, column: layout.constrain(column, *axes[: column.ndim]),
            rest.rollouts.pool,
            state.rollouts.pool,
        )
        return rest.replace(
            params=learner_layout.constrain_weights(state.params),
            opt_state=learner_layout.constrain_weights(state.opt_state),
            rollouts=rest.rollouts.replace(pool=pool),
            extras=Extras(
                layout.constrain(state.extras.objective),
                learner_layout.constrain_weights(state.extras.reference),
            ),
            kv=None if state.kv is None else self.sampler.engine.core.place(state.kv),
        )
