"""The device's own rates, and the error and time of each attention kernel in one layer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from hardware.workload import Workload, seconds

from gfcr_jax import attention, models
from gfcr_jax.step import Target

PAGED = {"cuda": ("triton", "bucketed"), "tpu": ("ragged", "list"), "cpu": ("list",)}
PACKED = {"cuda": ("triton", "cudnn"), "tpu": ("splash",)}
# Lengths, and tokens in the pass: of sequences that decode, idle, draft and read a prompt.
_MIXED = np.array([[38, 9, 303, 140, 564, 1], [1, 0, 3, 140, 41, 1]], np.int32)
_REPEATS = 8  # in one program, so that the time to call it does not count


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
    """Times a pass in which every rollout decodes its last token. Another has a bit of everything."""
    target, model = Target.local(), workload.model
    heads = {"heads": model.num_heads, "kv_heads": model.num_kv_heads, "head_size": model.head_size}
    heads |= {"page_size": target.defaults.decoding.page_size, "dtype": target.defaults.dtype}
    lengths = workload.prompt_tokens + workload.lengths(workload.groups * workload.group_size)

    def measure(name):
        kernel = attention.paged_kernel(name, **heads)
        decoding = paged_pass(kernel, lengths, np.ones_like(lengths), attention.PassShape(len(lengths), 1, 0))
        mixed = paged_pass(kernel, *_MIXED, attention.PassShape(tokens=200, width=3, chunks=2), window=150)
        return decoding | {"error": float(np.max([decoding["error"], mixed["error"]]))}

    names = PAGED.get(target.kernels, ("bucketed",))
    return {name: _or_failure(functools.partial(measure, name)) for name in names}


def paged_pass(kernel, lengths: np.ndarray, counts: np.ndarray, shape, window: int | None = None) -> dict:
    """Sequences of these lengths attend from their last `counts` tokens, over scattered pages."""
    size, held = kernel.page_size, -(-lengths // kernel.page_size)
    table = np.zeros((len(lengths), held.max()), np.int32)
    table[np.arange(held.max()) < held[:, None]] = np.random.default_rng(0).permutation(held.sum())
    batch = jax.device_put(attention.FlatBatch(table, lengths - counts, counts))
    q, k, v = _random_qkv(shape.tokens, held.sum() * size, kernel.heads, kernel.kv_heads, kernel.head_size)
    places = np.divmod(np.arange(len(k)), size)
    pages = jax.jit(kernel.write)(kernel.empty(held.sum(), kernel.kv_heads), *places, k, v)

    @jax.jit
    def attend(q, pages, batch):
        work, output = kernel.plan(batch, shape, window), q
        for _ in range(_REPEATS):
            output = kernel.attend(q + 0 * output, pages, work, shape, window)
        return output

    @jax.jit
    def reference(k, v, *queries):
        def one(query):
            q, row, position = query
            keys = (row[:, None] * size + jnp.arange(size)).ravel()
            distance = position - jnp.arange(len(keys))[None]
            return _exact(q[None], k[keys], v[keys], (distance >= 0) & (distance < (window or len(keys))))[0]

        return jax.lax.map(one, queries)

    positions = np.concatenate(list(map(np.arange, lengths - counts, lengths)))
    expected = reference(k, v, q[: len(positions)], table.repeat(counts, axis=0), positions)
    time = seconds(attend, q, pages, batch, calls=3) / _REPEATS
    return {
        "error": _error(attend(q, pages, batch)[: len(positions)], expected),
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
        return {"error": float(np.max(list(errors))), "seconds": seconds(with_gradients, name, qkv, packing)}

    names = (*PACKED.get(Target.local().kernels, ()), "blockwise", "dense")
    return {name: _or_failure(functools.partial(measure, name)) for name in names}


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


def _or_failure(measure) -> dict:
    try:
        return measure()
    except Exception as error:  # the other kernels' results still count
        return {"failed": repr(error)}
