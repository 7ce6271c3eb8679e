"""Samples a held-out set and judges it, with the training run's engine, episodes and verifier."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax.core import (
    ENVIRONMENT_REWARD,
    GroupStatus,
    Pool,
    PromptTable,
    Spec,
    Transform,
    chain,
    start_members,
)
from gfcr_jax.data import PromptSet
from gfcr_jax.errors import require
from gfcr_jax.step import Collector, Params, Policy, Round, finish_groups
from gfcr_jax.training._job import Job
from gfcr_jax.training._problems import first_rows, problem_numbers

# Slots idle at the end of each call, so a call takes several times as many rollouts as there are slots.
_ROLLOUTS_PER_SLOT = 8
_DECODE = Transform(
    name="evaluation/decode",
    phase="generate",
    apply=lambda state, pool, context: (state, context.decode(pool), {}),
)


@dataclasses.dataclass(frozen=True)
class Results:
    correct: np.ndarray  # [prompts, samples]; a rollout that could not be scored is not correct
    unscored: np.ndarray  # [prompts, samples]
    reward: np.ndarray  # [prompts, samples]; NaN where no function gave a score
    length: np.ndarray  # [prompts, samples]
    answers: list[list[Hashable | None]] | None  # [prompts][samples], when there are several to vote on
    problem: np.ndarray | None = None  # [prompts] equal for copies of one problem; None if all differ


class Evaluator:
    """Evaluates one set: greedily, or with `samples` rollouts a prompt at the configured temperature.

    With `whole` it takes every prompt, whatever `eval.max_prompts` says.
    """

    def __init__(self, job: Job, prompts: PromptSet, samples: int | None = None, *, whole: bool = False):
        setup, pipeline = job.setup, job.recipe.chain
        limit = None if whole else job.config.eval.max_prompts
        self.count = min(len(prompts), limit or len(prompts))
        rows = min(self.count, max(_ROLLOUTS_PER_SLOT * setup.slots // (samples or 1), 1))
        episodes = _episodes(pipeline, setup.spec(prompts, _DECODE.needs, groups=rows, group_size=1))
        spec = setup.spec(prompts, episodes.needs, groups=rows, group_size=samples or 1)
        problem = problem_numbers(prompts, has_environment=ENVIRONMENT_REWARD in episodes.columns(spec))
        self.prompt_ids = first_rows(problem, self.count).astype(np.int32)
        self.problem = problem[self.prompt_ids]
        # An argument of the jitted function, so that all seeds share one cached program.
        self.key = np.asarray(jax.random.key_data(jax.random.key(job.config.seed)))
        temperature = job.config.sampling.temperature if samples else 0.0
        self.collector = Collector(episodes, spec, temperature=temperature, max_groups=rows)
        self.sampler = setup.sampler(job.host(prompts), spec, greedy=not samples)
        self.table = setup.prompt_table(prompts)
        verifier = pipeline.verifier
        assert verifier is not None and verifier.transform is not None
        self.judge = chain(verifier.transform)
        # The first task's way to find an answer says nothing of another's, such as a program.
        is_another_task = verifier.num_tasks > 1 and prompts.num_unanswered == len(prompts)
        self.final_answer = verifier.final_answer if samples and not is_another_task else None
        self._sample_rows = jax.jit(self._sample)

    def __call__(self, params: Params, policy: Policy, step: int = 0) -> Results:
        host, rows = self.sampler.host, self.sampler.spec.rows
        parts, answers = [], []
        for first in range(0, self.count, rows):
            pool, columns = jax.device_get(
                self._sample_rows(params, policy, self.table, self.key, first, step)
            )
            if pool.failed:
                raise host.failure()
            require(
                not pool.running.any(),
                "Evaluation ended with rollouts unfinished, which would count as wrong. A transform with "
                "in_evaluation=True that sends rollouts back to decode needs Needs(pause_every=...).",
            )
            parts.append([column[: self.count - first] for column in columns])
            if self.final_answer:
                sampled = np.zeros_like(pool.correct)
                sampled[: self.count - first, : self.sampler.spec.group_size] = True
                found = map(self.final_answer, host.completions(host.rollouts(pool, sampled)))
                answers += [list(itertools.islice(found, len(group))) for group in parts[-1][0]]
        correct, unscored, reward, length = (np.concatenate(column) for column in zip(*parts, strict=True))
        return Results(correct, unscored, reward, length, answers or None, self.problem)

    def close(self) -> None:
        """Closes any environments."""
        self.sampler.host.close()

    def _sample(
        self,
        params: Params,
        policy: Policy,
        table: PromptTable,
        key: jax.Array,
        first: jax.Array,
        step: jax.Array,
    ) -> tuple[Pool, tuple[jax.Array, ...]]:
        spec = self.sampler.spec
        ids = first + jnp.arange(spec.rows, dtype=jnp.int32)
        rollouts = self.collector.init(jax.random.key(0))
        pool = rollouts.pool.with_group_status(ids < self.count, GroupStatus.RUNNING)
        pool = pool.replace(
            prompt_id=jnp.take(self.prompt_ids, ids, mode="clip"),
            serial=ids,
            wanted=pool.wanted + spec.group_size,
            next_id=(first * spec.group_size).astype(jnp.uint32),
            decode_state=self.sampler.engine.core.empty(scratch=True),
        )
        context = self.sampler.context(
            policy.model(params), table, jax.random.wrap_key_data(key), step, jnp.int32(0)
        )
        opened = Round.opened(rollouts.replace(pool=start_members(pool)), {}, jnp.int32(0), rollouts.pool)
        pool = finish_groups(self.collector.generate_all(opened, context).rollouts.pool)
        _, pool, _ = self.judge.apply(self.judge.init(spec), pool, context)
        reward = jnp.where(jnp.isfinite(pool.score), pool.reward, jnp.nan)
        # A transform may have asked for further places in each group.
        columns = (each[:, : spec.group_size] for each in (pool.correct, ~pool.judged, reward, pool.length))
        return self.sampler.engine.core.layout.constrain((pool.replace(decode_state=None), tuple(columns)))


def _episodes(pipeline: Transform, spec: Spec) -> Transform:
    """The parts that ask to run in evaluation, in their order, with plain decoding for the generator."""
    parts: list[Transform] = []
    for part in pipeline.parts or ():
        if part.phase == "generate" and part.needs(spec).launch:
            parts.append(_DECODE)
        elif part.in_evaluation:
            parts.append(part)
    return chain(*(parts if _DECODE in parts else [*parts, _DECODE]))


def evaluation_metrics(by_set: dict[str, Results]) -> dict[str, float]:
    """The `eval/*` keys of a line of metrics: means over the sets and, if there are several, each set's.

    A set in which no rollout has a score has no reward.
    """
    fields = {
        "accuracy": "correct",
        "reward": "reward",
        "mean_length": "length",
        "unscored_fraction": "unscored",
    }
    metrics: dict[str, float] = {}
    for key, field in fields.items():
        means = {
            f"eval/{name}/{key}": statistics.fmean(given)
            for name, results in by_set.items()
            if (given := [value for value in getattr(results, field).flat if not math.isnan(value)])
        }
        if means:
            metrics |= {f"eval/{key}": statistics.fmean(means.values())} | (means if len(by_set) > 1 else {})
    return metrics
