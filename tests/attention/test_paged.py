"""The paged kernels against dense attention, and what they read."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as pallas
from jax.sharding import AbstractDevice, AbstractMesh

from gfcr_jax.attention import FlatBatch, PassShape, _paged_ragged, choose_paged_kernel, paged_kernel
from gfcr_jax.errors import UserError
from tests.attention.passes import script

# Each sequence's (start, count).
MIXED = [(0, 0), (37, 1), (40, 3), (9, 0), (0, 140), (300, 2), (523, 41), (0, 1), (7, 4), (16, 0)]
DECODING = [(15, 1), (0, 0), (16, 1), (0, 1), (50, 0), (530, 1), (33, 0)]
FULL = [(length, 1) for length in (575, 574, 3, 575)]
IDLE = [(0, 0), (20, 0)]


def padded(sequences, count=10):
    return sequences + [(0, 0)] * (count - len(sequences))


def check(kernel, shape, window, passes, *, jit=jax.jit, tolerance=1e-5):
    @jit
    def run(q, pages, batch):
        return kernel.attend(q, pages, kernel.plan(batch, shape, window), shape, window)

    for sequences in passes:
        case = script(kernel, shape, padded(sequences), columns=576 // kernel.page_size, pages=160)
        result = run(case.q, case.pages(kernel), jax.device_put(case.batch))
        assert result.dtype == kernel.dtype
        result, expected = np.asarray(result, np.float32), case.expected(window)
        np.testing.assert_allclose(result[: len(expected)], expected, atol=tolerance)
        assert np.isfinite(result).all()


def small(name, *, heads=6, head_size=16, dtype="float32"):
    return paged_kernel(name, page_size=16, heads=heads, kv_heads=2, head_size=head_size, dtype=dtype)


@pytest.mark.parametrize("window", [None, 21])
@pytest.mark.parametrize("name", ["list", "triton", pytest.param("bucketed", marks=pytest.mark.slow)])
def test_decoding_drafts_and_chunks_in_one_pass(name, window):
    check(small(name), PassShape(tokens=200, width=3, chunks=3), window, [MIXED, DECODING, IDLE])


def test_triton_cuts_up_drafts_that_outgrow_a_tile():
    check(small("triton", heads=16), PassShape(60, 20, 0), None, [[(37, 20), (9, 3), (70, 17), (5, 9)]])


@pytest.mark.parametrize("heads", [2, 6])
@pytest.mark.parametrize("name", ["list", "triton", "bucketed"])
def test_fewer_tokens_than_sequences(name, heads):
    check(small(name, heads=heads), PassShape(tokens=4, width=1, chunks=0), None, [DECODING, FULL, IDLE])


@pytest.mark.parametrize("name", ["list", "triton", "bucketed"])
def test_bfloat16(name):
    passes = [[(37, 1), (60, 9), (3, 1)]]
    check(small(name, heads=2, dtype=jnp.bfloat16), PassShape(12, 1, 1), 40, passes, tolerance=3e-2)


@pytest.mark.parametrize("name", ["list", "ragged", "bucketed"])
def test_writes_outside_the_pool_are_dropped(name):
    kernel = small(name, head_size=128)
    new = jnp.ones((3, 2, 128))
    pages = kernel.write(kernel.empty(4, 2), jnp.array([4, 2, -1]), jnp.array([0, 5, 1]), new, new)
    by_page = sum(leaf.reshape(4, -1).sum(axis=1) for leaf in jax.tree.leaves(pages))
    assert by_page.tolist() == [0, 0, 2 * 2 * 128, 0]
    wider = jax.eval_shape(lambda: kernel.empty(4, 6))
    for one, three in zip(jax.tree.leaves(pages), jax.tree.leaves(wider), strict=True):
        assert three.shape[kernel.heads_axis] == 3 * one.shape[kernel.heads_axis]


@pytest.mark.parametrize("pages", [8, 4096])
def test_scratch_pages_keep_what_is_written_to_each(pages):
    kernel = small("list")

    @jax.jit
    def run(new):
        layers = [kernel.empty(pages, 2, scratch=True) for _ in new]
        where = jnp.array([7]), jnp.array([3])
        return [kernel.write(layer, *where, x, -x) for layer, x in zip(layers, new, strict=True)]

    for value, (keys, values) in enumerate(run([jnp.full((1, 2, 16), value) for value in (1.0, 2.0)]), 1):
        assert (keys[7, :, :, 3] == value).all()
        assert (values[7, :, 3] == -value).all()


@pytest.mark.parametrize("name", ["list", pytest.param("bucketed", marks=pytest.mark.slow)])
def test_inside_shard_map(name):
    kernel, shape = small(name), PassShape(12, 2, 1)
    case = script(kernel, shape, [(37, 2), (20, 9)], columns=3, pages=8)

    def local(q, pages, batch):
        return kernel.attend(q, pages, kernel.plan(batch, shape, None), shape, None)

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("data", "tensor"))
    both = jax.P("data", "tensor")
    run = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=(both, both, jax.P("data")), out_specs=both))
    np.testing.assert_allclose(
        run(case.q, case.pages(kernel), case.batch)[:11], case.expected(None), atol=1e-5
    )


@pytest.mark.parametrize("name", ["list", "triton", pytest.param("bucketed", marks=pytest.mark.slow)])
def test_a_plan_passes_from_one_shard_map_to_another(name):
    kernel, shape = small(name), PassShape(12, 2, 1)
    case = script(kernel, shape, [(37, 2), (20, 9)], columns=3, pages=8)

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("data", "tensor"))
    rows, both = jax.P("data"), jax.P("data", "tensor")
    local = functools.partial(jax.shard_map, mesh=mesh, check_vma=False)

    @jax.jit
    def run(q, pages, batch):
        """As a pass does, it plans in one map and attends in another."""
        work = local(lambda batch: kernel.plan(batch, shape, None), in_specs=rows, out_specs=rows)(batch)
        attend = local(lambda *x: kernel.attend(*x, shape, None), in_specs=(both, both, rows), out_specs=both)
        return attend(q, pages, work)

    np.testing.assert_allclose(
        run(case.q, case.pages(kernel), case.batch)[:11], case.expected(None), atol=1e-5
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_list_makes_no_copy_of_the_pool(dtype):
    kernel, shape = small("list", dtype=dtype), PassShape(8, 1, 1)

    @functools.partial(jax.jit, donate_argnums=0)
    def layer(pages, batch, q, index):
        pages = kernel.write(pages, index, index, q[:, :2], q[:, 2:4])
        return pages, kernel.attend(q, pages, kernel.plan(batch, shape, None), shape, None)

    pages, index = jax.eval_shape(lambda: kernel.empty(10_000, 2)), np.zeros(8, np.int32)
    batch = FlatBatch(np.zeros((8, 100), np.int32), index, index)
    compiled = layer.lower(pages, batch, np.zeros((8, 6, 16), dtype), index).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < pages[0].size / 10


def read_over_needed(name, page_size, limit, lengths, window=None):
    """For passes in which sequences of `lengths[passes, S]` decode."""
    kernel = paged_kernel(name, page_size=page_size, heads=32, kv_heads=8, head_size=128, dtype=jnp.bfloat16)
    shape, table = PassShape(lengths.shape[1], 1, 0), jnp.zeros((lengths.shape[1], limit // page_size), int)

    def reads(length):
        return kernel.reads(kernel.plan(FlatBatch(table, length - 1, jnp.sign(length)), shape, window), shape)

    return int(jax.jit(jax.vmap(reads))(lengths).sum()) / np.minimum(lengths, window or limit).sum()


@pytest.mark.parametrize(
    ("name", "page_size", "most"),
    [("list", 16, 1.1), ("ragged", 128, 1.11), ("triton", 64, 1.1), ("bucketed", 128, 1.3)],
)
@pytest.mark.parametrize(("median", "limit"), [(6000, 17408), (650, 4096)])
def test_reads_follow_the_live_tokens(name, page_size, most, median, limit):
    """64 rollouts with log-normal lengths, seen at 40 moments until all have ended."""
    rng = np.random.default_rng(0)
    final = np.minimum(140 + rng.lognormal(np.log(median), 0.7, 64), limit)
    now = np.linspace(140, final.max(), 40)[:, None]
    assert (
        1 <= read_over_needed(name, page_size, limit, np.where(now <= final, now, 0).astype(np.int32)) <= most
    )


@pytest.mark.parametrize("name", ["list", "ragged", "triton", "bucketed"])
def test_pages_behind_a_window_are_not_read(name):
    assert read_over_needed(name, 128, 17408, np.full((1, 16), 17000), window=1024) < 1.2


@pytest.fixture
def ragged_reference(monkeypatch):
    """Puts JAX's checks and its reference in the place of the TPU kernel, which cannot be interpreted."""
    tables = []

    def kernel(q, *arguments, sliding_window, **blocks):
        pallas.dynamic_validate_inputs(q, *arguments, sliding_window=sliding_window, **blocks)
        pages, _, table, bounds, (sequences,) = arguments
        assert sequences >= 1
        assert (np.diff(bounds)[:sequences] > 0).all()
        assert 0 <= table.min() <= table.max() < len(pages)
        tables.append(table)
        result = pallas.ref_ragged_paged_attention(q, *arguments, sliding_window=sliding_window)
        return jnp.full_like(q, jnp.nan).at[: len(result)].set(result)

    monkeypatch.setattr(pallas, "ragged_paged_attention", kernel)
    return tables


@pytest.mark.slow
@pytest.mark.parametrize(("window", "rows_a_call"), [(None, 10), (21, 3)])
def test_the_ragged_kernels_arguments(ragged_reference, monkeypatch, window, rows_a_call):
    monkeypatch.setattr(_paged_ragged, "_TABLE_BYTES", rows_a_call * 512)
    check(small("ragged", head_size=128), PassShape(200, 3, 3), window, [MIXED, IDLE], jit=jax.disable_jit())
    assert max(len(table) for table in ragged_reference) == rows_a_call


def lower(name, platform, *, kv_heads=8, dtype=jnp.bfloat16, sequences=64, window=None, chunks=4):
    kernel = paged_kernel(
        name, page_size=128, heads=4 * kv_heads, kv_heads=kv_heads, head_size=128, dtype=dtype
    )
    shape = PassShape(max(sequences, 256), 1, chunks)

    @jax.jit
    def run(q, batch, pages):
        return kernel.attend(q, pages, kernel.plan(batch, shape, window), shape, window)

    q = jax.ShapeDtypeStruct((shape.tokens, kernel.heads, 128), dtype)
    table, column = (jax.ShapeDtypeStruct(size, jnp.int32) for size in ((sequences, 136), (sequences,)))
    chip = (
        AbstractDevice(device_kind="TPU v6 lite", num_cores=1, platform="tpu") if platform == "tpu" else None
    )
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=chip)):
        traced = run.trace(
            q, FlatBatch(table, column, column), jax.eval_shape(lambda: kernel.empty(999, kv_heads))
        )
        return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    "case",
    [
        {"kv_heads": 1, "chunks": 0},
        {"kv_heads": 2, "dtype": jnp.float32, "window": 1024},
        {"kv_heads": 1, "sequences": 600},
        {},
    ],
)
def test_ragged_lowers_for_tpu(case):
    assert "tpu_custom_call" in lower("ragged", "tpu", **case)


def test_bucketed_lowers_for_amd_with_no_loop_and_no_vendor_kernel():
    text = lower("bucketed", "rocm", chunks=0, window=256)
    assert "stablehlo.while" not in text
    assert "custom_call" not in text


@pytest.mark.parametrize(
    ("platform", "case", "expected"),
    [
        ("cpu", {}, "list"),
        ("cuda", {}, "triton"),
        ("cuda", {"head_size": 96}, "bucketed"),
        ("cuda", {"head_size": 256, "dtype": "float32"}, "bucketed"),
        ("older_cuda", {}, "bucketed"),
        ("rocm", {}, "bucketed"),
        ("tpu", {}, "ragged"),
        ("tpu", {"head_size": 64}, "list"),
        ("tpu", {"heads": 9, "kv_heads": 3}, "list"),
        ("tpu", {"dtype": "float16"}, "list"),
    ],
)
def test_choice(platform, case, expected):
    usual = {"heads": 32, "kv_heads": 8, "head_size": 128, "dtype": jnp.bfloat16}
    assert choose_paged_kernel(platform, **usual | case) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [("flash", "one of list, ragged, triton, bucketed"), ("ragged", 'not 16. Use "list"')],
)
def test_refusals_say_what_to_use(name, message):
    with pytest.raises(UserError, match=message):
        small(name)
