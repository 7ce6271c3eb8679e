"""The device's own rates, and the error and time of each attention kernel in one layer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from hardware.workload import Workload, seconds

from gfcr_jax import attention, models
from gfcr_jax.errors import UserError
from gfcr_jax.step import Target

PAGED = {"cuda": ("triton", "bucketed"), "tpu": ("ragged", "list"), "cpu": ("list",)}
PACKED = {"cuda": ("triton", "cudnn"), "tpu": ("splash",)}
_REPEATS = 16  # in one program, so that the time to call it does not count


def rates(workload: Workload) -> dict:
    matrix = jax.random.normal(jax.random.key(0), (workload.matrix,) * 2, Target.local().defaults.dtype)
    large = jnp.tile(matrix, (8, 1))
    return {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "bytes_a_second": 2 * large.nbytes / seconds(jax.jit(jnp.negative), large),
        "flops_a_second": 2 * workload.matrix**3 / seconds(jax.jit(jnp.matmul), matrix, matrix),
    }


def paged(workload: Workload) -> dict:
    """A pass in which every rollout decodes its last token."""
    target, model = Target.local(), workload.model
    heads = {"heads": model.num_heads, "kv_heads": model.num_kv_heads, "head_size": model.head_size}
    heads |= {"page_size": target.defaults.decoding.page_size, "dtype": target.defaults.dtype}
    lengths = workload.prompt_tokens + workload.lengths(workload.groups * workload.group_size)
    return {
        name: _or_refusal(lambda name=name: time_paged(attention.paged_kernel(name, **heads), lengths))
        for name in PAGED.get(target.kernels, ("bucketed",))
    }


def time_paged(kernel: attention.PagedKernel, lengths: np.ndarray) -> dict:
    size, shape = kernel.page_size, attention.PassShape(tokens=len(lengths), width=1, chunks=0)
    counts = -(-lengths // size)
    table = np.zeros((len(lengths), counts.max()), np.int32)
    table[np.arange(counts.max()) < counts[:, None]] = np.random.default_rng(0).permutation(counts.sum())
    batch = jax.device_put(attention.FlatBatch(table, lengths - 1, np.ones_like(lengths)))
    q, k, v = _random_qkv(len(lengths), counts.sum() * size, kernel.heads, kernel.kv_heads, kernel.head_size)
    places = np.divmod(np.arange(len(k)), size)
    pages = jax.jit(kernel.write)(kernel.empty(counts.sum(), kernel.kv_heads), *places, k, v)

    @jax.jit
    def attend(q, pages, batch):
        work, output = kernel.plan(batch, shape, None), q
        for _ in range(_REPEATS):
            output = kernel.attend(q + 0 * output, pages, work, shape, None)
        return output

    @jax.jit
    def reference(q, k, v, table, lengths):
        def one(sequence):
            q, row, length = sequence
            keys = (row[:, None] * size + jnp.arange(size)).ravel()
            return _exact(q[None], k[keys], v[keys], jnp.arange(len(keys))[None] < length)[0]

        return jax.lax.map(one, (q, table, lengths))

    time = seconds(attend, q, pages, batch, calls=3) / _REPEATS
    return {
        "error": _error(attend(q, pages, batch), reference(q, k, v, table, lengths)),
        "seconds": time,
        "bytes_a_second": 2 * k[0].nbytes * int(lengths.sum()) / time,
    }


def packed(workload: Workload) -> dict:
    """The forward and backward pass over a microbatch as long as the limit."""
    model, tokens, prompt = workload.model, workload.limit, workload.prompt_tokens
    columns = []
    for row, lengths in enumerate(workload.lengths(workload.groups, workload.group_size)):
        columns += [(row, 0, position - prompt, position) for position in range(prompt)]
        columns += [(row, member, i, prompt + i) for member, n in enumerate(lengths) for i in range(n)]
    packing = jax.device_put(attention.Packing(*np.array(columns[:tokens], np.int32).T))
    qkv = _random_qkv(tokens, tokens, model.num_heads, model.num_kv_heads, model.head_size)

    @functools.partial(jax.jit, static_argnums=0)
    def with_gradients(name, qkv, packing):
        def attend(*qkv):
            if name is None:
                return _exact(*qkv, packing.visible(None)).astype(qkv[0].dtype)
            return attention.packed_attention(*qkv, packing, window=None, implementation=name)

        output, backward = jax.vjp(attend, *qkv)
        return output, *backward(qkv[0])

    def measure(name):
        errors = map(_error, with_gradients(name, qkv, packing), with_gradients(None, qkv, packing))
        return {"error": max(errors), "seconds": seconds(with_gradients, name, qkv, packing)}

    names = (*PACKED.get(Target.local().kernels, ()), "blockwise", "dense")
    return {name: _or_refusal(functools.partial(measure, name)) for name in names}


def _random_qkv(queries: int, keys: int, heads: int, kv_heads: int, size: int) -> tuple[jax.Array, ...]:
    shapes = (queries, heads, size), (keys, kv_heads, size), (keys, kv_heads, size)
    dtype = Target.local().defaults.dtype
    q, k, v = (jax.random.normal(jax.random.key(seed), shape, dtype) for seed, shape in enumerate(shapes))
    return q * 2 * size**-0.5, k, v


def _exact(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return models.attention(*(x.astype(jnp.float32) for x in (q, k, v)), mask)


def _error(result: jax.Array, expected: jax.Array) -> float:
    result, expected = np.asarray(result, np.float32), np.asarray(expected, np.float32)
    return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))


def _or_refusal(measure) -> dict:
    try:
        return measure()
    except UserError as error:
        return {"refused": str(error)}
