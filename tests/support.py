"""Small rigs that the tests share: pools by hand, a scripted decoder, and a tiny random model."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import gfcr_jax as gfcr
from gfcr_jax import models, quickstart
from gfcr_jax.core import (
    Candidates,
    Context,
    GroupStatus,
    History,
    Host,
    Mean,
    Pool,
    PromptTable,
    Spec,
    Status,
)
from gfcr_jax.core._pool import start_members
from gfcr_jax.engine import DecodeCore, InStepScheduler, Sizes, Tuning
from gfcr_jax.engine._jetstream import Engine
from gfcr_jax.engine._sampling import SamplingRule
from gfcr_jax.step._collector import finish_groups
from gfcr_jax.step._forward import Microbatch, PackedForward
from gfcr_jax.testing import RIGHT, ScriptedRun
from gfcr_jax.testing._stand_ins import NUMERALS, ListRows

SMALL_PAGES = Tuning(page_size=4, burst=2, chunk_tokens=7, chunks=2, free_tokens=16)
NO_NEEDS = gfcr.Needs()
PLAIN_SAMPLING = SamplingRule()


def table(prompts):
    offsets = np.cumsum([0, *map(len, prompts)])
    return PromptTable(*jax.device_put((np.int32(np.concatenate(prompts)), np.int32(offsets))))


def make_spec(transform=None, *, prompts=8, groups=2, size=4, tokens=8, prompt_tokens=4):
    spec = Spec(
        steps=100,
        num_prompts=prompts,
        batch_groups=groups,
        group_size=size,
        max_prompt_tokens=prompt_tokens,
        max_new_tokens=tokens,
    )
    return spec.meeting(transform.needs) if transform else spec


def make_host(rows, tokenizer=NUMERALS, *, stop=(), **options):
    return Host(rows, gfcr.data.RolloutText(rows.format, tokenizer, stop), **options)


def make_context(spec, *, seed=0, step=1, decode=None, score=None, rows=None):
    rows = rows or [{"prompt": f"p{i}", "answer": str(i)} for i in range(spec.num_prompts)]
    return Context(
        spec=spec,
        key=jax.random.key(seed),
        step=jnp.asarray(step, jnp.int32),
        version=jnp.asarray(step - 1, jnp.int32),
        prompts=table([[i, 3] for i in range(spec.num_prompts)]),
        history=History.empty(spec.num_prompts),
        host=make_host(ListRows(rows)),
        decode=decode,
        score=score,
        embed=None,
    )


# Pools are built under `jit`, since each of their many operations would otherwise be compiled on its own.
@functools.partial(jax.jit, static_argnums=0)
def _admitted(spec, prompt_ids, temperature, columns):
    pool = Pool.empty(spec, columns)
    pool = pool.with_group_status(jnp.arange(spec.rows) < len(prompt_ids), GroupStatus.RUNNING)
    return start_members(
        pool.replace(
            prompt_id=pool.prompt_id.at[: len(prompt_ids)].set(prompt_ids),
            serial=jnp.arange(spec.rows),
            admitted=pool.running,
            wanted=pool.wanted + spec.group_size,
            temperature=pool.temperature * temperature,
        )
    )


@functools.partial(jax.jit, static_argnums=0)
def _finished(spec, prompt_ids, lengths, scores, columns):
    pool = _admitted(spec, prompt_ids, 1.0, columns)
    pool = pool.replace(admitted=jnp.zeros_like(pool.admitted))
    members = pool.status == Status.RUNNING
    length = jnp.zeros_like(pool.length).at[: len(prompt_ids), : spec.group_size].set(lengths)
    pool = pool.replace(status=jnp.where(members, Status.STOPPED, pool.status), length=length)
    if scores is not None:
        score = pool.score.at[: len(scores), : spec.group_size].set(scores)
        pool = pool.replace(scored=members, score=score, outcome=score, correct=score >= 1)
    return finish_groups(pool)


def running_pool(spec, prompt_ids, temperature=1.0, columns=None):
    """A pool whose first rows have just been admitted."""
    return _admitted(spec, np.array(prompt_ids, np.int32), temperature, columns)


def finished_pool(spec, scores=None, *, prompt_ids=None, lengths=3, columns=None):
    """Groups that finished this round: scored if `scores[groups][members]` is given (None for no score)."""
    prompt_ids = prompt_ids or range(len(scores) if scores else spec.batch_groups)
    scores = np.array(scores, np.float32) if scores else None
    return _finished(spec, np.array(prompt_ids, np.int32), np.array(lengths, np.int32), scores, columns)


def numbers(metrics):
    return {name: float(m.value if isinstance(m, Mean) else m) for name, m in metrics.items()}


@gfcr.filter.jax_reward
def scripted(completion_ids):
    return completion_ids[:, 0] == RIGHT


def coin(rate):
    """For `ScriptedRun(outcomes=...)`: each rollout is right with probability `rate(prompt_id)`."""

    def right(pool, step):
        draws = jax.vmap(jax.vmap(lambda i: jax.random.uniform(jax.random.key(i))))(pool.id)
        return draws < jnp.broadcast_to(rate(pool.prompt_id), pool.prompt_id.shape)[:, None]

    return right


def tiny_config(vocab_size=11, **options):
    sizes = {"hidden_size": 16, "mlp_size": 32, "num_layers": 2, "num_heads": 4, "num_kv_heads": 2}
    return models.DecoderConfig(
        vocab_size=vocab_size, head_size=4, max_positions=512, rope_theta=100.0, **sizes | options
    )


@functools.cache
def tiny_model(seed=0, vocab_size=11, **options):
    return models.Decoder(tiny_config(vocab_size, **options), nnx.Rngs(seed))


def packed_forward(*sizes, usual=None, rule=PLAIN_SAMPLING, **form):
    forms = tuple(Microbatch(size, **form) for size in sizes)
    return PackedForward(
        forms=forms, usual_tokens=usual or sizes[-1], logits_chunk=8, rule=rule, prompt_width=16
    )


class Sampling:
    """The real engine and scheduler over some prompts. Small pages make every sequence span several."""

    def __init__(
        self,
        prompts,
        *,
        model=None,
        size=4,
        tokens=16,
        slots=4,
        eos=(0,),
        rule=PLAIN_SAMPLING,
        draft=None,
        tuning=SMALL_PAGES,
        needs=NO_NEEDS,
        page_limit=None,
        rows=None,
    ):
        self.model, self.prompts, self.table = model or tiny_model(), prompts, table(prompts)
        longest = max(map(len, prompts))
        spec = make_spec(
            prompts=len(prompts), groups=len(prompts), size=size, tokens=tokens, prompt_tokens=longest
        )
        self.spec = dataclasses.replace(spec, needs=needs)
        sizes = Sizes(
            groups=rows or self.spec.rows,
            members=self.spec.members,
            max_prompt_tokens=longest,
            max_length=longest + tokens,
            slots=slots,
            tuning=tuning,
            page_limit=page_limit,
            reuse_kv=needs.reuse_kv,
        )
        core = DecodeCore(
            config=self.model.config,
            dtype=self.model.head().dtype,
            sizes=sizes,
            eos_ids=eos,
            rule=rule,
        )
        self.engine = Engine(core, "tiny", draft=draft)
        self.forward = packed_forward(48, rule=rule)
        self._decode = jax.jit(
            lambda model, pool, until, refill_at, seed, version: InStepScheduler(
                engine=self.engine, model=model, prompts=self.table, key=jax.random.key(seed), version=version
            )(pool, until_groups=until, refill_at=refill_at)
        )

    def start(self, temperature=1.0):
        pool = running_pool(self.spec, range(len(self.prompts)), temperature)
        return pool.replace(decode_state=self.engine.core.empty())

    def decode(self, pool=None, *, until=None, refill_at=None, seed=0, version=0, model=None):
        pool = self.start() if pool is None else pool
        return self._decode(model or self.model, pool, until, refill_at, seed, version)


_forward = jax.jit(lambda model, tokens: model(tokens))


def dense_logprobs(model, prompts, pool):
    """[R, G, T] log-probs from one plain forward pass a rollout: no cache, no packing, no chunks."""
    pool = jax.device_get(pool)
    rows, members, width = pool.tokens.shape
    padded = np.zeros((rows, members, max(map(len, prompts)) + width), np.int32)
    starts = np.array([len(prompts[i]) for i in np.asarray(pool.prompt_id)])
    for row, start in enumerate(starts):
        padded[row, :, :start] = prompts[int(pool.prompt_id[row])]
        padded[row, :, start : start + width] = pool.tokens[row]
    logits = _forward(model, padded.reshape(rows * members, -1)).reshape(*padded.shape, -1)
    logits = jnp.stack([logits[row, :, start - 1 : start - 1 + width] for row, start in enumerate(starts)])
    logprobs = jax.nn.log_softmax(logits / pool.temperature[:, None, None, None])
    return jnp.where(pool.token_mask, jnp.take_along_axis(logprobs, pool.tokens[..., None], -1)[..., 0], 0)


def skip_reuse_and_drop(config):
    """A stateful part at every stage. The committed runs were made with it, so it must not change."""
    rollouts = gfcr.chain(
        gfcr.control.greso(),
        gfcr.generate.april(),
        gfcr.filter.reward(config.reward),
        gfcr.replay.reuse_correct(capacity=config.replay.capacity),
        gfcr.control.drop_flat(),
        gfcr.filter.group_advantage(),
    )
    return gfcr.Recipe(rollouts, gfcr.objectives.dapo())


def small_config(**keys):
    """The quickstart at a size that takes a moment. `batch__groups=2` sets `batch.groups`."""
    config = gfcr.default_config()
    config.model = str(quickstart.MODEL)
    config.data.train = quickstart.problems("train", 24)
    config.reward = quickstart.reward
    config.steps = 3
    config.batch.groups = 4
    config.sampling.max_prompt_tokens = 48
    config.sampling.max_new_tokens = 24
    config.optimizer.learning_rate = 1e-3
    config.update_from_flattened_dict({key.replace("__", "."): value for key, value in keys.items()})
    return config


def applied(transform, pool, spec, state=None, **context):
    """One call of `apply`, from the first state unless one is given. Returns state, pool and numbers."""
    state = transform.init(spec) if state is None else state
    history = context.pop("history", History.empty(spec.num_prompts))
    context = dataclasses.replace(make_context(spec, **context), history=history)
    state, pool, metrics = jax.jit(lambda *args: transform.apply(*args, context))(state, pool)
    return state, jax.device_get(pool), numbers(metrics)


def with_tokens(pool, groups):
    """Gives the first groups these lists of token ids."""
    tokens, length = np.zeros_like(pool.tokens), np.zeros_like(pool.length)
    for row, group in enumerate(groups):
        for member, ids in enumerate(group):
            tokens[row, member, : len(ids)], length[row, member] = ids, len(ids)
    return pool.replace(tokens=jnp.array(tokens), length=jnp.array(length))


def known(samples, correct, lengths=0.0):
    """A `History` from a list of each prompt's successes."""
    correct = jnp.array(correct, jnp.int32)
    return History(jnp.array(samples) + 0 * correct, correct, jnp.array(lengths) + 0.0 * correct)


def candidate_pool(spec, limit=None):
    """An empty pool in the select phase, with every prompt on offer."""
    ids = jnp.arange(spec.num_prompts)
    offered = Candidates(
        ids,
        ids >= 0,
        0.0 * ids,
        spec.group_size + 0 * ids,
        jnp.int32(limit or spec.launch),
        0 * ids,
        jnp.zeros(spec.launch, int),
    )
    return Pool.empty(spec).replace(candidates=offered)


def recipe_run(name, *, group_size=8, max_new_tokens=8, keys=None, **options):
    """A `ScriptedRun` of the recipe that goes by `name`."""
    defaults = {
        "batch__group_size": group_size,
        "sampling__max_new_tokens": max_new_tokens,
        "reward": scripted,
    }
    config = small_config(**defaults | (keys or {}))
    return ScriptedRun(
        getattr(gfcr.recipes, name)(config).chain,
        group_size=group_size,
        max_new_tokens=max_new_tokens,
        **options,
    )
