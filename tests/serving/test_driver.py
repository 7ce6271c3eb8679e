import contextlib
import logging
import subprocess
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gfcr_jax.core import Status
from gfcr_jax.serving._scheduler import DriverScheduler
from tests.support import Sampling, dense_logprobs, tiny_model

PROMPTS = [[3, 4, 5], [7], [1, 0, 0, 2, 9, 8, 0, 6, 5], [2, 2, 6, 1, 4]]


@pytest.fixture(scope="module")
def rig():
    return Sampling(PROMPTS, slots=6)


@pytest.fixture(scope="module")
def running(rig):
    with contextlib.closing(DriverScheduler(rig.engine, jax.devices()[:1])) as scheduler:
        yield scheduler


@pytest.fixture
def decode(running, rig):
    return reset(running, rig)


def reset(scheduler, rig):
    scheduler.set_stream(rig.table, jax.random.key(0))
    swap(scheduler, rig.model, 0)
    scheduler.take_usage()
    return scheduler


def swap(scheduler, model, version):
    scheduler.swap(lambda device: jax.device_put(model, device), version)


def assert_same(found, expected):
    for name in ("tokens", "length", "status", "version", "origin", "kv_version"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), name)
    np.testing.assert_allclose(found.behaviour_logprobs, expected.behaviour_logprobs, atol=1e-5)


@pytest.mark.parametrize("temperature", [0.0, 1.3])
def test_the_driver_samples_what_the_jitted_loop_does_with_as_much_work(decode, rig, temperature):
    expected = rig.decode(rig.start(temperature))
    assert_same(decode(rig.start(temperature)), expected)
    usage = decode.take_usage()
    assert usage == jax.device_get(expected.decode_state.usage)


@pytest.mark.parametrize("keep_kv", [True, False])
def test_a_pause_and_a_weight_swap_give_true_versions(decode, rig, keep_kv):
    found, expected, newer = decode(rig.start(), until_groups=1), rig.decode(until=1), tiny_model(seed=1)
    assert_same(found, expected)
    assert ((found.status == Status.RUNNING) & (found.length > 0)).sum() >= 2
    swap(decode, newer, 1)
    if not keep_kv:
        decode.drop_kv()
        expected = expected.replace(decode_state=rig.engine.core.empty())
    assert_same(decode(found), rig.decode(expected, model=newer, version=1))
    assert (decode.take_usage().prefilled_tokens == 0) == keep_kv


def edit_first_tokens(pool):
    return pool.replace(tokens=pool.tokens.at[..., 0].set(jnp.where(pool.length > 0, 9, 0)))


@pytest.mark.parametrize(
    "edit",
    [
        edit_first_tokens,
        lambda pool: pool.abandon(jnp.arange(4) == 1),
        lambda pool: pool.abandon(pool.running),
        lambda pool: pool.replace(id=pool.id + 100),
        lambda pool: pool.replace(budget=pool.length + jnp.arange(4) % 2),
        lambda pool: pool.replace(prompt_id=pool.prompt_id[::-1]),
        lambda pool: pool.replace(temperature=pool.temperature / 2),
    ],
    ids=["tokens", "one_dropped", "all_dropped", "replaced", "budgets", "prompts", "temperature"],
)
def test_it_follows_what_transforms_do_to_paused_rollouts(decode, rig, edit):
    assert_same(decode(edit(decode(rig.start(), until_groups=1))), rig.decode(edit(rig.decode(until=1))))
    assert not decode.drivers[0]._in_slots


def test_tokens_decoded_ahead_arrive_in_the_next_call_with_their_own_version(decode, rig):
    paused = decode(rig.start(), until_groups=1)
    with decode.running_ahead(paused):
        pass
    swap(decode, tiny_model(seed=1), 1)
    decode.drop_kv()
    done = decode(paused)
    old, new = (done.token_mask & (done.version == version) for version in (0, 1))
    assert old.sum() > paused.length.sum()
    for model, mask in ((rig.model, old), (tiny_model(seed=1), new)):
        np.testing.assert_allclose(
            done.behaviour_logprobs[mask], dense_logprobs(model, PROMPTS, done)[mask], atol=1e-5
        )


def test_the_drain_race_loses_nothing(decode, rig, monkeypatch):
    driver, restarts = decode.drivers[0], []
    backlog, allocate = driver._generate_backlogs[0], driver.engine.init_decode_state
    get = backlog.get

    def slow_get(block=True, timeout=None):
        if not block:  # the last slot then frees while the generate thread looks for work
            time.sleep(0.01)
        return get(block, timeout)

    monkeypatch.setattr(backlog, "get", slow_get)
    monkeypatch.setattr(driver.engine, "init_decode_state", lambda: restarts.append(1) or allocate())
    pool = rig.start()
    pool = pool.abandon(jnp.arange(4) > 0).replace(budget=jnp.full_like(pool.budget, 2))
    expected, deadline = rig.decode(pool), time.monotonic() + 20
    while len(restarts) < 2:
        assert time.monotonic() < deadline
        assert_same(decode(pool), expected)
        time.sleep(0.05)


def fail(*args, **kwargs):
    raise AssertionError("out of order")


@pytest.mark.parametrize("thread", ["prefill", "transfer", "generate", "detokenize"])
def test_an_error_in_any_thread_reaches_the_caller_and_no_thread_is_left(decode, rig, thread):
    before = set(threading.enumerate())
    decode(rig.start())
    with contextlib.closing(DriverScheduler(rig.engine, jax.devices()[:1])) as scheduler:
        driver = reset(scheduler, rig).drivers[0]
        for compiled in ("_prepare", "_insert", "_generate"):
            setattr(driver.engine, compiled, getattr(decode.drivers[0].engine, compiled))
        owner, method = {
            "prefill": (driver.engine, "prefill"),
            "transfer": (driver._generate_backlogs[0], "qsize"),
            "generate": (driver.engine, "generate"),
            "detokenize": (driver, "_receive"),
        }[thread]
        setattr(owner, method, fail)
        with pytest.raises(AssertionError, match="out of order") as caught:
            scheduler(rig.start())
    assert f"{thread}-0" in caught.value.__notes__[0]
    assert set(threading.enumerate()) <= before


def test_a_running_driver_logs_nothing(decode, rig, caplog):
    with caplog.at_level(logging.INFO):
        decode(rig.start())
    assert not [record for record in caplog.records if "jetstream" in record.pathname]


@pytest.mark.slow
def test_the_root_logger_is_untouched_and_a_forgotten_driver_does_not_hang_the_exit():
    script = """
import logging, sys, time, types
from gfcr_jax.serving._driver import Driver
nothing = lambda *args: None
methods = "load_params", "get_tokenizer", "build_tokenizer", "init_decode_state"
driver = Driver(types.SimpleNamespace(max_concurrent_decodes=1, **dict.fromkeys(methods, nothing)), nothing)
time.sleep(0.1)
driver.raise_if_failed()
assert (logging.root.level, logging.root.handlers) == (logging.WARNING, [])
assert not {"tensorflow", "seqio"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
