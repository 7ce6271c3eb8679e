"""The way from image ids to features: the cache, the callbacks, and the places they are called from."""

import functools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from gfcr_jax import vision
from gfcr_jax.errors import UserError
from gfcr_jax.vision._sizes import choose_sizes
from tests.vision import towers

SETTINGS = towers.settings_of("qwen3_vl", towers.QWEN3 | {"depth": 1, "deepstack_visual_indexes": [0]})
LENGTH = 24


class Bench:
    """A bfloat16 tower and four pieces, of which the last repeats the first. Tests share its program."""

    def __init__(self):
        self.tower = towers.random_tower(SETTINGS, jnp.bfloat16)
        self.store = towers.StandInStore(self.tower.config, [(2, 3), (1, 5), (3, 2), (2, 3)], [0, 1, 2, 0])
        self.cache, self.calls = vision.FeatureCache(2**20, []), 0
        self.images = vision.Images.of(self.store, self.cache, jnp.asarray, self.callback)
        self.table = self.features(self.store.tokens())

    def callback(self, function, like, *args):
        def counted(*args):
            self.calls += 1
            return function(*args)

        return jax.experimental.io_callback(counted, like, *args)

    def reset(self, max_bytes=2**20):
        self.cache.__init__(max_bytes, [])
        self.store.reads.clear()
        self.calls = 0

    def features(self, tokens):
        padded = np.pad(tokens, (0, LENGTH - len(tokens))).astype(np.int32)
        return np.asarray(self.images.features(self.tower, padded))[: len(tokens)].astype(np.float32)

    def expected(self, tokens):
        index = np.asarray(tokens) - towers.FIRST_IMAGE_TOKEN
        return np.where(index[:, None] >= 0, self.table[np.maximum(index, 0)], 0)

    def scattered(self):
        """Parts of every piece, with text between them and one part twice."""
        tokens = self.store.tokens()
        return np.concatenate([tokens[3:9], [1, 2], tokens[13:20], [3], tokens[3:6]]).astype(np.int32)


@pytest.fixture(scope="module")
def shared_bench():
    return Bench()


@pytest.fixture
def bench(shared_bench):
    shared_bench.reset()
    return shared_bench


def test_bfloat16_is_close_to_float32(bench):
    wide = jax.tree.map(lambda weight: weight.astype(jnp.float32), bench.tower)
    bench.features(bench.store.tokens())
    features = bench.images.features(wide, bench.store.tokens())
    assert features.dtype == jnp.float32
    assert 0 < np.abs(features - bench.table).max() < 0.1  # so not taken from the other dtype's entries


def test_each_picture_is_encoded_once_and_then_found_in_one_call(bench):
    tokens = bench.scattered()
    np.testing.assert_array_equal(bench.features(tokens), bench.expected(tokens))
    assert (sorted(bench.store.reads), bench.cache.take_counts()) == ([0, 1, 2], (3, 0))

    bench.calls = 0
    np.testing.assert_array_equal(bench.features(bench.store.tokens()), bench.table)
    assert (bench.calls, bench.cache.take_counts()) == (1, (0, 3))


def test_text_calls_nothing(bench):
    assert not bench.features([1, 2, 3]).any()
    assert bench.calls == 0


@pytest.mark.parametrize("max_bytes", [0, 300, 600])  # a piece has 240 or 288
def test_a_small_cache_changes_no_bit(bench, max_bytes):
    bench.reset(max_bytes)
    for tokens in (bench.scattered(), bench.store.tokens(), bench.store.tokens(1), bench.scattered()):
        np.testing.assert_array_equal(bench.features(tokens), bench.expected(tokens))
        assert max_bytes - 300 < bench.cache.used_bytes <= max_bytes


def test_the_least_recently_used_go_first():
    cache = vision.FeatureCache(20, [])
    for key in "aba":
        cache.put(key, np.zeros(10, np.uint8))
    cache.get("a")
    cache.put("c", np.zeros(10, np.uint8))
    cache.put("too large", np.zeros(21, np.uint8))
    assert [key for key in ("a", "b", "c", "too large") if cache.get(key) is not None] == ["a", "c"]
    cache.close()
    assert (cache.get("a"), cache.used_bytes) == (None, 0)


@pytest.mark.parametrize("method", ["pixels", "key"])
def test_an_exception_gives_nan_and_leaves_nothing_wrong_in_the_cache(bench, monkeypatch, method):
    error, working = UserError("The file is gone."), getattr(bench.store, method)

    def failing(piece):
        if piece == 1:
            raise error
        return working(piece)

    tokens = np.concatenate([[1], bench.store.tokens(0, 1)])
    with monkeypatch.context() as patch:
        patch.setattr(bench.store, method, failing)
        features = bench.features(tokens)
    assert bench.cache.errors == [error]
    assert not features[0].any() and np.isnan(features[7:]).all()
    np.testing.assert_array_equal(bench.features(tokens), bench.expected(tokens))


def test_pixels_of_the_wrong_shape_are_explained(bench, monkeypatch):
    monkeypatch.setattr(bench.store, "pixels", lambda piece: np.zeros((24, 7), np.float32))
    assert np.isnan(bench.features(bench.store.tokens(0))).all()
    assert "own image processor" in str(bench.cache.errors[0])


def test_inside_a_loop_under_a_gradient_it_gives_the_same_bits(bench):
    tokens = bench.scattered()

    def loss(scale, tower, images):
        def add(total, tokens):
            return total + (scale * images.features(tower, tokens, "teacher")).sum(), None

        return jax.lax.scan(add, 0.0, jnp.stack([tokens, jnp.ones_like(tokens)]))[0]

    bench.features(tokens)
    scale = np.ones((len(tokens), bench.tower.config.width), np.float32)
    gradient, of_tower = jax.jit(jax.grad(loss, (0, 1)))(scale, bench.tower, bench.images)
    np.testing.assert_array_equal(gradient, bench.expected(tokens))
    assert not any(np.asarray(leaf).any() for leaf in jax.tree.leaves(of_tower))
    assert bench.cache.take_counts() == (6, 0)  # each name has its own entries


def test_a_set_without_images_is_text(bench):
    images, _ = towers.images_of(towers.StandInStore(bench.tower.config, []))
    tokens = np.arange(3, dtype=np.int32)
    assert not np.asarray(images.features(bench.tower, tokens)).any()
    assert not np.asarray(jax.jit(vision.Images.rope_offsets)(images, tokens)).any()


def test_image_ids_read_as_the_placeholder(bench):
    assert bench.images.as_text(np.array([1, *bench.store.tokens(1)[:2], 2])).tolist() == [1, 5, 5, 2]


def test_the_same_host_objects_make_the_same_structure(bench):
    def structure(cache):
        return jax.tree.structure(vision.Images.of(bench.store, cache))

    assert structure(bench.cache) == structure(bench.cache) != structure(vision.FeatureCache(0, []))


def test_small_images_do_not_pay_for_the_largest():
    tokens = np.random.default_rng(0).lognormal(5.5, 0.8, 10_000).astype(int) + 4
    sizes = np.array(choose_sizes(tokens))
    assert len(sizes) == 3 and sizes[-1] == tokens.max()
    assert sizes[np.searchsorted(sizes, tokens)].sum() < 2.5 * tokens.sum()
    assert choose_sizes(np.array([63, 64, 64])) == (64,)


def on_each_device(devices, function=vision.Images.features):
    whole, own = PartitionSpec(), PartitionSpec("data")
    shard = functools.partial(jax.shard_map, in_specs=(whole, whole, own), out_specs=own, check_vma=False)
    return jax.jit(shard(function, mesh=Mesh(devices, ("data",))))


def echo(images, tower, values):
    return images.host.call(lambda values: [values], [jax.typeof(values)], values)[0][0]


def check_four_devices():
    """Runs in a process of its own, since the number of devices is fixed at the start."""
    jax.config.update("jax_num_cpu_devices", 4)
    bench, features = Bench(), on_each_device(jax.devices())
    shards = [bench.scattered(), [1], bench.store.tokens(1, 2), bench.store.tokens()]
    tokens = np.concatenate([np.pad(shard, (0, LENGTH - len(shard))) for shard in shards]).astype(np.int32)
    for max_bytes in (0, 300, 2**20):
        bench.reset(max_bytes)
        for _ in range(10):
            bench.cache.take_counts()
            found = np.asarray(features(bench.images, bench.tower, tokens)).astype(np.float32)
            np.testing.assert_array_equal(found, bench.expected(tokens))
    assert (bench.cache.errors, bench.cache.take_counts()) == ([], (0, 8))

    # This would hang if every device waited for JAX to copy a large argument.
    large, through_host = np.arange(2**21, dtype=np.int32).reshape(8, -1), on_each_device(jax.devices(), echo)
    for _ in range(10):
        np.testing.assert_array_equal(through_host(bench.images, None, large), large)

    # JAX lowers a callback only for a platform that is here.
    def stand_in(function, like, *args):
        assert {len(leaf.shape) for leaf in jax.tree.leaves(like)} == {1}  # as a TPU needs under shard_map
        return jax.lax.optimization_barrier((jax.tree.map(jnp.zeros_like, like), args))[0]

    traced = features.trace(
        vision.Images.of(bench.store, bench.cache, callback=stand_in), bench.tower, tokens
    )
    for platform in ("cuda", "tpu"):
        program = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "all_reduce" not in program and "all_gather" not in program


@pytest.mark.slow
def test_each_device_passes_its_own_tokens():
    script = "from tests.vision.test_images import check_four_devices; check_four_devices()"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True, timeout=120)
