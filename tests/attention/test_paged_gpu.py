"""What XLA's GPU compiler makes of the bucketed kernel, at the sizes of Qwen3-4B."""

import functools

import jax
import jax.numpy as jnp
import pytest

from gfcr_jax.attention import FlatBatch, PassShape, paged_kernel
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
    compiled = gpu_compiler.compile_for_h100(
        layer, pages, FlatBatch(table, column, column), row, row, q, k, k
    )
    text = compiled.as_text()
    return {
        "loops": text.count(" while("),
        "open loops": gpu_compiler.open_loops(text),
        "copies": gpu_compiler.copies(text, pages[0].size),
        "scatters": text.count(" scatter("),
        "temporaries": compiled.memory_analysis().temp_size_in_bytes / (2 * pages[0].size * 2),
    }


@pytest.mark.full
@gpu_compiler.needs_gpu_compiler
@pytest.mark.parametrize(("tokens", "width", "chunks"), [(64, 1, 0), (64, 4, 0), (1024, 1, 8)])
def test_no_open_loop_and_no_copy_of_the_pages(tokens, width, chunks):
    found = gpu_compiler.run_with_gpu_compiler(compile_a_layer, tokens, width, chunks)
    assert found["open loops"] == []
    assert chunks or found["loops"] == 0
    assert found["copies"] == []
    assert found["scatters"] == 2  # those that write; one that adds would not repeat exactly
    assert found["temporaries"] < 0.25 * width  # of one layer's pages
