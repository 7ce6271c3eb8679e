"""Whole steps of a model with random weights, synchronous and under APRIL."""

import concurrent.futures
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from growth import spread
from hardware.workload import Workload
from throughput import stopwatch

import gfcr_jax as gfcr
from gfcr_jax import quickstart

_BATCHES = 16  # of prompts, so that none comes twice
_KEPT = (
    "tokens/generated",
    "tokens/trained",
    "microbatches",
    "decode/steps",
    "decode/occupancy",
    "decode/preempted_tokens",
    "sampling/sampling_logp_difference/mean",
    "sampling/sampling_logp_difference/max",
    "scripted/keys",
)


def scripted(workload: Workload) -> gfcr.Transform:
    """Ends each rollout at its own length. It reports the keys that all their tokens will attend to."""
    table = workload.lengths(_BATCHES * workload.groups, workload.group_size)

    def apply(state, pool, context):
        lengths = jnp.asarray(table)[pool.prompt_id]
        keys = pool.admitted[:, None] * lengths * (workload.prompt_tokens + lengths / 2)
        budget = jnp.where(pool.admitted[:, None], lengths, pool.budget)
        return state, pool.replace(budget=budget), {"keys": keys.sum()}

    return gfcr.Transform(name="scripted", phase="prepare", apply=apply)


class Run:
    """An algorithm whose step is compiled ahead, and timed in two halves."""

    def __init__(self, workload: Workload, model: gfcr.models.Decoder, generator: gfcr.Transform):
        digits = np.random.default_rng(0).integers(
            10, size=(_BATCHES * workload.groups, workload.prompt_tokens)
        )
        rows = [{"prompt": "".join(row)} for row in digits.astype(str)]
        tokenizer = gfcr.data.load_tokenizer(quickstart.MODEL)
        self.decoding: dict[int, float] = {}
        self.algorithm = gfcr.Algorithm(
            model,
            gfcr.data.load_prompts(rows, tokenizer, max_prompt_tokens=2 * workload.prompt_tokens),
            gfcr.chain(
                scripted(workload),
                stopwatch("start", -1, self.decoding),
                generator,
                stopwatch("stop", 1, self.decoding),
                gfcr.filter.reward(spread),
                gfcr.filter.group_advantage(),
            ),
            gfcr.objectives.grpo(),
            optax.adam(1e-6),
            groups=workload.groups,
            group_size=workload.group_size,
            max_new_tokens=workload.limit,
        )
        self.arguments = self.algorithm.policy, self.algorithm.prompts

    def compile(self, params) -> None:
        start, program = time.perf_counter(), self.algorithm.program
        self.step = program.step.lower(
            jax.eval_shape(program.first_state, params, 0), *self.arguments
        ).compile()
        self.compiling = time.perf_counter() - start

    def take(self, count: int) -> list[dict]:
        state, rows = jax.block_until_ready(self.algorithm.init()), []
        for step in range(1, count + 1):
            start = time.perf_counter()
            state, metrics = jax.block_until_ready(self.step(state, *self.arguments))
            rows.append({"seconds": time.perf_counter() - start, "decoding_seconds": self.decoding[step]})
            rows[-1] |= {name: metrics[name].item() for name in _KEPT}
        return rows


def random_model(workload: Workload) -> gfcr.models.Decoder:
    """On the host, so that it takes none of the device's memory."""
    return jax.device_get(gfcr.models.Decoder(workload.model))


def steps(workload: Workload, rates: dict) -> dict:
    model = random_model(workload)
    sync, april = (Run(workload, model, each) for each in (gfcr.generate.sync(), gfcr.generate.april()))
    params = nnx.to_pure_dict(nnx.state(model))
    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(lambda run: run.compile(params), (sync, april)))
    # A first step loads the kernels, and APRIL's also starts from an empty pool.
    rows = {"sync": sync.take(3), "april": april.take(5)}
    mean = {
        name: {key: np.mean([row[key] for row in taken[1:]]) for key in taken[0]}
        for name, taken in rows.items()
    }
    # As in APRIL's paper, every decoded token counts, though a later step may train it.
    decoded = {name: each["tokens/generated"] / each["decoding_seconds"] for name, each in mean.items()}
    return {
        "compiling_seconds": max(sync.compiling, april.compiling),
        "tokens_a_second": decoded,
        "april_over_sync": decoded["april"] / decoded["sync"],
        **shares(workload, mean["sync"], rates),
        "steps": rows,
    }


def shares(workload: Workload, step: dict, rates: dict) -> dict:
    """How near a synchronous step comes to the device's measured rates.

    Each pass must read the weights, and each token the keys and values that it sees. The update takes 6 FLOPs
    for each weight and token, and 12 for each feature of a query and key that it sees.
    """
    model, itemsize = workload.model, jnp.dtype(gfcr.step.Target.local().defaults.dtype).itemsize
    features = model.num_layers * model.head_size * step["scripted/keys"]
    read = itemsize * (step["decode/steps"] * model.weight_count + 2 * model.num_kv_heads * features)
    tokens = step["tokens/trained"] + workload.groups * workload.prompt_tokens
    flops = 6 * model.weight_count * tokens + 12 * model.num_heads * features
    update = flops / (step["seconds"] - step["decoding_seconds"])
    return {
        "decoding_share_of_bandwidth": read / step["decoding_seconds"] / rates["bytes_a_second"],
        "update_flops_a_second": update,
        "update_share_of_matmul_rate": update / rates["flops_a_second"],
    }
