"""`Algorithm`: a model, prompts, a chain, an objective and an optimiser, as `init` and `step`."""

import dataclasses
import difflib
import functools
import logging
import math
import weakref
from collections.abc import Callable
from typing import Any, Protocol, Self

import jax
import numpy as np
import optax
from flax import nnx

from gfcr_jax import allocator, core
from gfcr_jax.core import History, Host, PromptTable, Transform
from gfcr_jax.data import PromptSet
from gfcr_jax.engine import Routing
from gfcr_jax.errors import StepFailed, UserError, describe, require
from gfcr_jax.models import Decoder, StoredModel
from gfcr_jax.objectives import Objective
from gfcr_jax.step._collector import Collector
from gfcr_jax.step._frozen import opened
from gfcr_jax.step._learner import AppliedRate, Learner
from gfcr_jax.step._mix import Mix
from gfcr_jax.step._policy import Lora, Params, Policy, load_policy
from gfcr_jax.step._program import Program, State
from gfcr_jax.step._sample import describe_sample
from gfcr_jax.step._settings import Settings
from gfcr_jax.step._setup import Setup
from gfcr_jax.step._target import Target

_log = logging.getLogger("gfcr_jax")

_DEFAULT_MAX_BATCHES = 10
_ESSENTIAL_PHASES = {
    "generate": "gfcr.generate.sync() or gfcr.generate.april()",
    "advantage": "gfcr.filter.group_advantage()",
}


class Runner(Protocol):
    """Takes a `Program`'s step in another way than as one jitted call. It holds the KV itself."""

    def step(self, state: State, policy: Policy, prompts: PromptTable) -> tuple[State, dict[str, Any]]: ...

    def forget(self) -> None:
        """Says that the next state is not the one that the last step returned."""

    def close(self) -> None: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Application:
    """What a run has beyond its parts. `gfcr.build` fills this in from a config."""

    setup: Setup
    host: Host
    """Its data has passed the chain's `check`."""
    lora: Lora | None = None
    source_weights: dict[str, float] | None = None
    warm_start: History | None = None
    applied_rate: AppliedRate = lambda opt_state: None
    logged_groups: int = 1
    runner: Callable[[Program], Runner] | None = None


class Algorithm:
    """RL on a language model, as a state and a step. You own the loop.

        state = algorithm.init()
        state, metrics = algorithm.step(state)

    Args:
        model: From `gfcr.models.load`. It is copied, never changed. If it has LoRA adapters, only they learn.
        prompts: From `gfcr.data.load_prompts`.
        chain: The rollout strategy, from `gfcr.chain` or a recipe's `.chain`.
        objective: The loss, such as `gfcr.objectives.grpo()`.
        optimizer: Any optax optimiser.
        **settings: Config keys without their section, such as `groups`, `group_size`, `max_new_tokens`,
            `temperature`, `minibatches`, `kl_weight` and `seed`. `gfcr.step.Settings` lists them all.

    Attributes:
        program: The pure functions inside. `program.step(state, policy, prompts)` is the jitted step.
    """

    def __init__(
        self,
        model: Decoder | StoredModel,
        prompts: PromptSet,
        chain: Transform,
        objective: Objective,
        optimizer: optax.GradientTransformation,
        *,
        application: Application | None = None,
        **settings: Any,
    ):
        chain = learnable_chain(chain)
        require(not (application and settings), "An application brings its own settings. Leave these out.")
        app = self._app = application or _from_parts(model, prompts, chain, objective, settings)
        self._model, self._prompts, self.settings = model, prompts, app.setup.settings
        self.program = _program(app, prompts, chain, objective, with_extra_arguments(optimizer))
        self._runner = app.runner(self.program) if app.runner else None
        self._policy: Policy | None = None
        self._compiled = False
        self._shardings: Any = None
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._latest: Callable[[], State | None] = lambda: None

    def init(self, seed: int | None = None) -> State:
        """The state before step 1, a pytree of arrays. Each call starts from the model's own weights."""
        seed = self.settings.seed if seed is None else dataclasses.replace(self.settings, seed=seed).seed
        self._policy = None  # or the devices would hold the frozen weights twice
        self._policy, params = self._load(seed)
        state = self.program.init(params, seed)
        if self._app.warm_start is not None:
            state = self.program.warm(state, self.policy, self.prompts, self._app.warm_start)
        self._shardings, self._shapes = jax.tree.map(lambda leaf: leaf.sharding, state), _shapes(state)
        return self._committed(state)

    def step(
        self, state: State, on_rollouts: Callable[[list[dict[str, Any]]], Any] | None = None
    ) -> tuple[State, dict[str, float]]:
        """Collects a batch and learns from it. It reuses the memory of `state`, so keep only the new one.

        Args:
            on_rollouts: Gets the rollouts of the batch's first `log.groups` groups (one by default),
                as `rollouts.jsonl` has them.

        Returns:
            The next state, and the step's line of `metrics.jsonl` without timings, totals or evaluation.

        Raises:
            StepFailed: If host code, such as a reward or `on_rollouts`, raised. Go on from its `state`.
        """
        host = self.program.sampler.host
        if state is None or state is not self._latest():
            state = self._adopt(state)
        self._latest = lambda: None
        host.errors.clear()
        host.logged.clear()
        if self._app.setup.target.platform == "cpu":
            self._prepare_memory(state)
        state, metrics = (self._runner or self.program).step(state, self.policy, self.prompts)
        self._latest = weakref.ref(state)
        metrics, step, failed = jax.device_get((metrics, state.step, state.rollouts.pool.failed))
        if failed:
            cause = host.failure()
            raise StepFailed(cause, state) from cause
        images = self.prompts.images
        if images is not None and host.errors:  # it went between the check and the update
            _log.warning("Step %d skipped the updates that needed an image. %s", step, host.failure())
            host.errors.clear()
        sample = metrics.pop("sample", None)
        if on_rollouts and sample:
            rollouts = [{"step": int(step)} | each for each in describe_sample(sample, host)]
            try:
                on_rollouts(rollouts)
            except Exception as error:
                raise StepFailed(error, state) from error
        if images is not None:
            metrics["images/encoded"] = np.int32(images.host.cache.take_counts()[0])
        metrics = {"step": step} | metrics | {name: np.mean(values) for name, values in host.logged.items()}
        return state, {name: value.item() for name, value in metrics.items() if math.isfinite(value)}

    def model(self, state: State) -> Decoder:
        """The trained model in float32, for `gfcr.models.save`. Later steps leave this copy alone."""
        params = jax.tree.map(lambda weight: weight.copy(), state.params)
        frozen = jax.tree.map(lambda weight: weight.astype(np.float32), self.policy.frozen)
        return self.policy.replace(dtype=np.float32, frozen=frozen).model(params)

    @property
    def policy(self) -> Policy:
        """The weights that do not learn. They are an argument of the jitted step, and no constant in it."""
        if self._policy is None:
            self._policy = self._load(self.settings.seed)[0]
        return self._policy

    @functools.cached_property
    def prompts(self) -> PromptTable:
        """The prompts on the devices, which are an argument too."""
        return self._app.setup.prompt_table(self._prompts)

    def close(self) -> None:
        """Ends whatever runs beside the step, such as environments. A later step starts them again."""
        allocator.release_freed_memory()
        self.program.sampler.host.close()
        self._app.setup.image_cache.close()
        if self._runner:
            self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare_memory(self, state: State) -> None:
        """Compiling a real model's step leaves a GiB of freed memory, which the step could not reuse."""
        if not (self._compiled or self._runner):
            self.program.step.lower(state, self.policy, self.prompts).compile()
            allocator.trim()
            self._compiled = True
        allocator.keep_freed_memory()

    def _load(self, seed: int) -> tuple[Policy, Params]:
        setup = self._app.setup
        policy, params = load_policy(
            self._model,
            setup.learner_layout,
            dtype=setup.dtype,
            lora=self._app.lora,
            seed=seed,
            keep_reference=self.settings.has_fixed_reference,
        )
        return policy.replace(others=setup.load_others()), params

    def _adopt(self, state: State) -> State:
        """Takes in a state that the last step did not return: a first, an edited or a restored one."""
        require(isinstance(state, State), f"step takes a state from init or step, not {describe(state)}.")
        leaves = jax.tree.leaves(state)
        require(
            not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves),
            "algorithm.step is compiled already, so call it from Python and not under jax.jit or a scan. "
            "The function to trace is algorithm.program.step(state, algorithm.policy, algorithm.prompts).",
        )
        require(
            not any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves),
            "An earlier step has reused this state's memory. Go on with the state that step returned. To "
            "keep one for later, copy it first: jax.device_get(state).",
        )
        self._shapes = self._shapes or _shapes(jax.eval_shape(self.program.first_state, state.params, 0))
        shapes = _shapes(state)
        for name in self._shapes | shapes:
            require(
                shapes.get(name) == self._shapes.get(name),
                f"state{name} has shape {shapes.get(name)}, where this algorithm's has "
                f"{self._shapes.get(name)}. Make the algorithm with the parts and settings that the state "
                "came from, or start from init.",
            )
        if self._runner:
            self._runner.forget()
        return self._committed(state)

    def _committed(self, state: State) -> State:
        """A step's result is committed to its devices. If its input were not, it would compile again."""
        state = jax.device_put(state, self._shardings)
        return jax.tree.map(lambda leaf: jax.device_put(leaf, leaf.sharding), state)


def learnable_chain(transform: Transform) -> Transform:
    """The transform as a chain, once it is certain that something could learn from it."""
    chain = core.chain(transform)
    require(
        chain.verifier,
        "The pipeline needs one gfcr.filter.reward(...), which decides what is correct, and has 0. "
        "A reward of your own is a function to pass to it; see gfcr.filter.jax_reward.",
    )
    phases = {part.phase for part in chain.parts or () if part.rank is None}
    for phase, example in _ESSENTIAL_PHASES.items():
        is_missing = phase not in phases and not chain.stands_alone
        require(not is_missing, f"The pipeline has no {phase} phase, so nothing could learn. Add {example}.")
    return chain


def with_extra_arguments(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """An optax optimiser that also accepts the loss, as the learner passes it."""
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optimizer.gradient_transformation()
    require(
        isinstance(optimizer, optax.GradientTransformation),
        f"The optimiser must be one from optax, such as optax.adam(1e-6), not {optimizer!r}.",
    )
    return optax.with_extra_args_support(optimizer)


def _shapes(state: State) -> dict[str, tuple[int, ...]]:
    return {jax.tree_util.keystr(path): np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(state)}


def _from_parts(
    model: Any, prompts: Any, chain: Transform, objective: Any, given: dict[str, Any]
) -> Application:
    for name, part, kind, source in (
        ("model", model, Decoder | StoredModel, "gfcr.models.load(name)"),
        ("prompts", prompts, PromptSet, "gfcr.data.load_prompts(rows, tokenizer, max_prompt_tokens=...)"),
        ("objective", objective, Objective, "gfcr.objectives, as gfcr.objectives.grpo() does"),
    ):
        require(
            isinstance(part, kind), f"Algorithm's {name} must come from {source}. It is {describe(part)}."
        )
    known = [each.name for each in dataclasses.fields(Settings)]
    for name in given.keys() - known:
        nearest = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, known, n=1))
        raise UserError(f"Algorithm has no setting {name!r}.{nearest} It has {', '.join(known)}.")
    adapters = optax.tree.size(nnx.state(model, nnx.LoRAParam)) if isinstance(model, Decoder) else 0
    others = {name: opened(name, source) for name, source in (chain.models or {}).items()}
    setup = Setup(Settings(**given), model.config, Target.local(), adapters=adapters, others=others)
    require(
        len(prompts) >= setup.settings.groups,
        f"groups is {setup.settings.groups}, but there are only {len(prompts)} prompts. Lower it.",
    )
    require(
        prompts.format.tools or not chain.tools,
        "The chain has tools that the prompts do not show. Give load_prompts tools=chain.tools.",
    )
    setup.check_tokens(prompts)
    host = setup.host(prompts)
    chain.check(host)
    setup.check_others(prompts)
    return Application(setup=setup, host=host)


def _program(
    app: Application, prompts: PromptSet, chain: Transform, objective: Objective, optimizer: Any
) -> Program:
    settings = app.setup.settings
    spec = app.setup.spec(
        prompts,
        chain.needs,
        groups=settings.groups,
        group_size=1 if chain.stands_alone else settings.group_size,
    )
    require(
        not (chain.stands_alone and settings.kl_weight),
        "learner.kl_weight is set, but this pipeline has no samples to take the KL on. Set it to 0.",
    )
    generators = [part.name for part in chain.parts or () if part.needs(spec).launch]
    require(len(generators) < 2, f"The pipeline has the generators {' and '.join(generators)}. Keep one.")
    jax.eval_shape(lambda: chain.init(spec))  # a transform may refuse these sizes
    sampler = app.setup.sampler(app.host, spec, draft=chain.draft)
    longest = spec.max_prompt_tokens + spec.max_new_tokens - 1
    require(
        (settings.microbatch_tokens or longest) >= longest,
        f"learner.microbatch_tokens is {settings.microbatch_tokens}, but the longest prompt with "
        f"a full response takes {longest}. Raise it, or leave it unset.",
    )
    max_groups = settings.max_groups or max(_DEFAULT_MAX_BATCHES * spec.batch_groups, spec.launch)
    require(
        max_groups >= spec.launch,
        f"batch.max_groups is {max_groups}, but a round launches {spec.launch} groups at once. Raise it.",
    )
    mix = Mix.of(prompts.sources, app.source_weights) if len(prompts.sources) > 1 else None
    learner = Learner(
        objective=objective,
        optimizer=optimizer,
        applied_rate=app.applied_rate,
        forward=sampler.forward,
        minibatches=settings.minibatches or 1,
        num_iterations=settings.num_iterations,
        kl_weight=settings.kl_weight,
        reference_every=settings.reference_every,
        reference_mix=settings.reference_mix,
        correction=settings.correction,
        correction_cap=settings.correction_cap,
        skip_zero_advantage=settings.skip_zero_advantage,
    )
    if app.setup.model.num_experts and settings.routing_replay and not chain.stands_alone:
        own, model = chain.columns, app.setup.model
        chain = dataclasses.replace(chain, columns=lambda spec: {**own(spec), **Routing.columns(model, spec)})
    collector = Collector(chain, spec, temperature=settings.temperature, max_groups=max_groups, mix=mix)
    keeps_kv = spec.needs.keep_kv and app.runner is None
    return Program(sampler, collector, learner, keeps_kv=keeps_kv, logged_groups=app.logged_groups)
