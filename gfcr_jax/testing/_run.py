"""The real round loop, over a scripted sampler and verifier."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gfcr_jax import filter, generate
from gfcr_jax.core import (
    Context,
    FrozenModel,
    Host,
    Mean,
    Pool,
    PromptTable,
    Spec,
    Status,
    Transform,
    chain,
    insert,
)
from gfcr_jax.data import RolloutText
from gfcr_jax.errors import UserError, require
from gfcr_jax.step import Collector, Rollouts
from gfcr_jax.testing import _stand_ins
from gfcr_jax.testing._invariants import broken_invariants

# These programs are tiny, so nearly all of their time would go into optimising them.
_QUICK_COMPILE: dict[str, Any] = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
}
if jax.__version_info__ < (0, 11):  # later versions lack the older, quicker code generator
    _QUICK_COMPILE |= {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}


class ScriptedRun:
    """Steps transforms with no model, and checks the invariants after each step.

    >>> import gfcr_jax as gfcr
    >>> run = ScriptedRun(gfcr.control.drop_flat(), outcomes=[[1, 1], [1, 0], [0, 0]], groups=1)
    >>> batch, metrics = run.step()
    >>> by_prompt(batch, batch.advantage)
    {1: [0.71, -0.71]}

    A correct rollout repeats the token `RIGHT` (1), and any other `WRONG` (2), so host code reads texts such
    as "1 1 1". Step n samples with the policy version n - 1 and log-probs of -0.1 n. `context.score` gives
    log-probs of -0.5, and each token's id as its entropy, and so does any of `context.models`.
    `context.embed` gives the low 8 bits of the prompt's id.

    Args:
        *transforms: Or chains. `generate.sync()` and `filter.group_advantage()` are added if they have
            no generator, and no advantage phase.
        outcomes: A table with a row for each prompt and a value for each rollout (None for no score), which
            repeats as needed. Or one number, or a JAX function `(pool, step)` that gives `[R, G]` values.
        lengths: The same for the tokens after which each rollout stops.
        prompts: How many there are. By default, the rows of the table, or 8.
        groups: In a batch. By default, one for each prompt of the table, or 2.
        group_size: By default, the width of the table, or 4.
        rows: The data, for transforms that read columns. By default, each has a `prompt` and an `answer`.
        own_reward: Keep the chain's `filter.reward`, which then reads the tokens. By default `outcomes`
            replace it.

    Attributes:
        state: Has the `pool`, each transform's state by name in `transforms`, and the `history`.
        chain: The chain that runs, with what was added.
        host: The `Host` that transforms get.
    """

    def __init__(
        self,
        *transforms: Transform,
        outcomes: Any,
        lengths: Any = 3,
        prompts: int | None = None,
        groups: int | None = None,
        group_size: int | None = None,
        max_new_tokens: int = 8,
        max_prompt_tokens: int = 4,
        max_groups: int | None = None,
        rows: Sequence[dict[str, Any]] | None = None,
        own_reward: bool = False,
        seed: int = 0,
    ):
        self._outcomes, shape = _script("outcomes", outcomes)
        self._lengths, lengths_shape = _script("lengths", lengths)
        table_rows, width = shape or lengths_shape or (None, None)
        prompts = prompts or (len(rows) if rows else table_rows or 8)
        rows = rows or [{"prompt": f"p{i}", "answer": str(i)} for i in range(prompts)]
        spec = Spec(
            steps=100,
            num_prompts=prompts,
            batch_groups=groups or min(table_rows or 2, prompts),
            group_size=group_size or width or 4,
            max_prompt_tokens=max_prompt_tokens,
            max_new_tokens=max_new_tokens,
        )
        require(
            spec.batch_groups <= prompts <= len(rows),
            f"ScriptedRun needs groups <= prompts <= {len(rows)} rows.",
        )
        self.chain = _completed(
            chain(*transforms), spec, None if own_reward else _stand_ins.verifier(self._outcomes)
        )
        self.spec, self.steps, self._seed = spec.meeting(self.chain.needs), 0, seed
        data = _stand_ins.ListRows(rows[:prompts], self.chain.tools)
        self.host = Host(data, RolloutText(data.format, _stand_ins.NUMERALS), prompt_sets=lambda: [data])
        self.chain.check(self.host)
        max_groups = max_groups or max(10 * spec.batch_groups, self.spec.launch)
        self.collector = Collector(self.chain, self.spec, temperature=1.0, max_groups=max_groups)
        start = jax.jit(lambda: self.collector.init(jax.random.key(seed)), compiler_options=_QUICK_COMPILE)
        self.state = start()
        self.collect = jax.jit(self._collect, compiler_options=_QUICK_COMPILE)

    def step(self) -> tuple[Pool, dict[str, float]]:
        """Collects one batch. Returns it, as a pool of NumPy arrays, and the metrics that have a value.

        Raises:
            AssertionError: If the step breaks an invariant.
        """
        self.host.errors.clear()
        self.host.logged.clear()
        before = jax.device_get(self.state.pool)
        self.state, batch, reported = self.collect(self.state, self.steps + 1)
        after, batch, reported = jax.device_get((self.state.pool, batch, reported))
        if after.failed:
            raise self.host.failure()
        self.steps += 1
        reported |= {name: np.mean(values) for name, values in self.host.logged.items()}
        metrics = {name: value.item() for name, value in reported.items() if not math.isnan(value)}
        if broken := broken_invariants(self.spec, before, after, batch, metrics):
            raise AssertionError(
                f"Step {self.steps} of {self.chain.name} breaks an invariant. {' '.join(broken)}"
            )
        return batch, metrics

    def _collect(self, state: Rollouts, step: jax.Array) -> tuple[Rollouts, Pool, dict[str, jax.Array]]:
        count, step = self.spec.data_prompts, jnp.int32(step)
        tokens = jnp.stack([jnp.arange(count), jnp.full(count, 3)], axis=1)  # prompt i is the tokens i and 3
        context = Context(
            spec=self.spec,
            key=jax.random.fold_in(jax.random.key(self._seed), step),
            step=step,
            version=step - 1,
            prompts=PromptTable(tokens.ravel(), 2 * jnp.arange(count + 1)),
            history=state.history,
            host=self.host,
            decode=_stand_ins.Ticker(self._outcomes, self._lengths, step, self.spec.needs.pause_every),
            score=_stand_ins.score,
            embed=_stand_ins.embed,
            models=dict.fromkeys(self.chain.models or (), FrozenModel(_stand_ins.score, _stand_ins.classify)),
        )
        state, batch, metrics = self.collector.collect(state, context)
        return state, batch, {name: m.value if isinstance(m, Mean) else m for name, m in metrics.items()}


def by_prompt(batch: Pool, values: Any) -> dict[int, Any]:
    """A batch's `values` by prompt id, to two decimals: one for each group, or a list over its rollouts.

    Of values for each token, it gives each rollout's mean.
    """
    values, lengths = np.asarray(values), np.asarray(batch.length)
    if values.ndim == 3:
        values = values.sum(axis=-1, where=np.arange(values.shape[-1]) < lengths[..., None]) / lengths.clip(1)
    if values.dtype.kind == "f":
        values = values.astype(float).round(2) + 0.0  # which also turns -0.0 into 0.0
    members = np.asarray(batch.status) != Status.EMPTY
    return {
        int(batch.prompt_id[row]): (values[row][members[row]] if values.ndim == 2 else values[row]).tolist()
        for row in np.argsort(batch.prompt_id)
        if batch.ready[row]
    }


def _script(name: str, given: Any) -> tuple[_stand_ins.Script, tuple[int, ...]]:
    """A function for the number, table or function that was given, and the shape of a table."""
    if callable(given):
        return lambda pool, step: jnp.broadcast_to(jnp.float32(given(pool, step)), pool.length.shape), ()
    try:
        values = np.array(given, np.float32)
    except (TypeError, ValueError):
        values = np.zeros(0, np.float32)
    if values.ndim not in (0, 2) or not values.size:
        raise UserError(
            f"ScriptedRun's {name} must be a number, a function (pool, step), or a table with an equally "
            f"long row for each prompt, such as [[1, 0], [1, 1]]. It is {given!r:.80}."
        )
    table = np.atleast_2d(values)

    def look_up(pool: Pool, step: jax.Array) -> jax.Array:
        members = jnp.arange(pool.length.shape[1]) % table.shape[1]
        return jnp.asarray(table)[pool.prompt_id[:, None] % len(table), members]

    return look_up, values.shape


def _completed(given: Transform, spec: Spec, verifier: Transform | None) -> Transform:
    """The chain with a generator, an advantage and, if there is one, this verifier in place of its own."""
    if not any(_is_generator(part, spec) for part in given.parts or ()):
        given = insert(chain(generate.sync()), given)
    parts = [verifier if verifier and part.verifier else part for part in given.parts or ()]
    if verifier and not given.verifier:
        last_to_generate = max(index for index, part in enumerate(parts) if part.phase == "generate")
        parts.insert(last_to_generate + 1, verifier)
    if spec.group_size > 1 and all(part.phase != "advantage" for part in parts):
        parts.append(filter.group_advantage())
    return chain(*parts)


def _is_generator(part: Transform, spec: Spec) -> bool:
    """The generate phase's other transforms act between decodes, and so ask for pauses."""
    needs = part.needs(spec)
    return part.phase == "generate" and bool(needs.launch or not needs.pause_every)
