"""The paged kernels that run anywhere, against dense attention."""

import jax
import numpy as np
import pytest

from gfcr_jax.attention import PassShape, paged_kernel
from tests.attention.passes import script

MIXED = [(0, 0), (37, 1), (40, 3), (9, 0), (0, 70), (150, 2), (143, 41), (0, 1), (7, 4), (16, 0)]


@pytest.mark.parametrize("window", [None, 13])
@pytest.mark.parametrize("name", ["list"])
def test_a_mixed_pass(name, window):
    kernel = paged_kernel(name, page_size=8, heads=6, kv_heads=2, head_size=16, dtype="float32")
    shape = PassShape(tokens=128, width=3, chunks=3)
    case = script(kernel, shape, MIXED, columns=24, pages=80)

    @jax.jit
    def run(q, batch):
        return kernel.attend(q, case.pages(kernel), kernel.plan(batch, shape, window), shape, window)

    result, expected = run(case.q, case.batch), case.expected(window)
    np.testing.assert_allclose(result[: len(expected)], expected, atol=1e-5)
    assert np.isfinite(result).all()
