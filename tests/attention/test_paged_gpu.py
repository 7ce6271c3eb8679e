"""What XLA's GPU compiler makes of the bucketed kernel at Qwen3-4B's sizes, and of the Triton kernels."""

import functools

import jax
import jax.numpy as jnp
import pytest

from gfcr_jax.attention import FlatBatch, Packing, PassShape, packed_attention, paged_kernel
from gfcr_jax.models import full_precision
from gfcr_jax.training._check._counters import copies, open_loops
from tests import gpu_compiler

SEQUENCES, COLUMNS, PAGES = 64, 136, 3001  # 36 such layers fill 57 GB


def compile_a_layer(tokens, width, chunks):
    kernel = paged_kernel("bucketed", page_size=128, heads=32, kv_heads=8, head_size=128, dtype=jnp.bfloat16)
    shape = PassShape(tokens, width, chunks)

    @functools.partial(jax.jit, donate_argnums=0)
    def layer(pages, batch, page, offset, q, k, v):
        pages = kernel.write(pages, page, offset, k, v)
        return pages, kernel.attend(q, pages, kernel.plan(batch, shape, None), shape, None)

    pages = jax.eval_shape(lambda: kernel.empty(PAGES, 8))
    table, column, row = (
        jax.ShapeDtypeStruct(size, jnp.int32) for size in ((SEQUENCES, COLUMNS), (SEQUENCES,), (tokens,))
    )
    q, k = (jax.ShapeDtypeStruct((tokens, heads, 128), jnp.bfloat16) for heads in (32, 8))
    compiled = gpu_compiler.compile_for(
        "h100", layer, pages, FlatBatch(table, column, column), row, row, q, k, k
    )
    text = compiled.as_text()
    return {
        "loops": text.count(" while("),
        "open loops": open_loops(text.splitlines()),
        "copies": copies(text.splitlines(), pages[0].size),
        "scatters": text.count(" scatter("),
        "temporaries": compiled.memory_analysis().temp_size_in_bytes / (2 * pages[0].size * 2),
    }


@pytest.mark.full
@gpu_compiler.needs_gpu_compiler
@pytest.mark.parametrize(
    ("tokens", "width", "chunks", "room"), [(64, 1, 0, 0.3), (64, 4, 0, 2.5), (1024, 1, 8, 0.3)]
)
def test_no_open_loop_and_no_copy_of_the_pages(tokens, width, chunks, room):
    """`room` is for scores, in units of one layer's pages. A gathered copy of the keys would add 1.45."""
    found = gpu_compiler.run_with_gpu_compiler(compile_a_layer, tokens, width, chunks)
    assert found["open loops"] == []
    assert chunks or found["loops"] == 0
    assert found["copies"] == []
    assert found["scatters"] == 2  # those that write; one that adds would not repeat exactly
    assert found["temporaries"] < room


def compile_triton_for_an_l4(dtype, head_size):
    kernel = paged_kernel("triton", page_size=64, heads=14, kv_heads=2, head_size=head_size, dtype=dtype)
    shape = PassShape(256, 17, 2)

    @jax.jit
    def both(q, k, packing, pages, batch):
        def total(*qkv):
            return packed_attention(*qkv, packing, window=99, implementation="triton").sum()

        with full_precision(jnp.dtype(dtype)):
            attended = kernel.attend(q, pages, kernel.plan(batch, shape, 99), shape, 99)
            return attended, jax.grad(total, (0, 1, 2))(q, k, k)

    q, k = (jax.ShapeDtypeStruct((256, heads, head_size), dtype) for heads in (14, 2))
    row, table, column = (jax.ShapeDtypeStruct(size, jnp.int32) for size in ((256,), (4, 20), (4,)))
    pages, batch = jax.eval_shape(lambda: kernel.empty(80, 2)), FlatBatch(table, column, column)
    compiled = gpu_compiler.compile_for("l4", both, q, k, Packing(row, row, row, row), pages, batch)
    return compiled.as_text().count(" custom-call(")


@pytest.mark.full
@gpu_compiler.needs_gpu_compiler
@pytest.mark.parametrize(("dtype", "head_size"), [("bfloat16", 128), ("bfloat16", 256), ("float32", 128)])
def test_the_triton_kernels_fit_the_shared_memory_of_a_small_gpu(dtype, head_size):
    assert gpu_compiler.run_with_gpu_compiler(compile_triton_for_an_l4, dtype, head_size) >= 5
