import asyncio
import threading
import time

import pytest

from gfcr_jax.sandbox import Clock, Lane, TimedCall, TimeLimitError, _threads, map_in_threads, one_core


async def running_loop():
    return asyncio.get_running_loop()


def test_time_spent_queuing_for_a_core_is_not_counted(monkeypatch):
    monkeypatch.setattr(_threads, "_CORES", cores := threading.Semaphore(0))

    def run():
        with one_core():
            return "ran"

    call = TimedCall(Clock(0.4), run)
    threading.Timer(0.6, cores.release).start()
    assert call.result() == "ran"


def test_a_late_async_call_is_cancelled_and_later_ones_keep_its_loop_and_lane():
    lane, cancelled = Lane(), threading.Event()

    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    loop = TimedCall(Clock(30), running_loop, lane=lane).result()
    with pytest.raises(TimeLimitError, match=r"no result within 0\.3 s"):
        TimedCall(Clock(0.3), hang, lane=lane).result()
    assert cancelled.wait(10) and not lane.is_busy
    assert TimedCall(Clock(30), running_loop, lane=lane).result() is loop
    lane.finish()


def test_a_task_that_blocks_the_loop_is_named_and_does_not_hold_up_the_next_call():
    release = threading.Event()

    async def block():
        release.wait()

    async def gather():
        await asyncio.gather(block())

    with pytest.raises(TimeLimitError) as late:
        TimedCall(Clock(0.3), gather).result()
    assert [frame.name for frame in late.value.frames if frame.filename == __file__][-1] == "block"
    assert TimedCall(Clock(0.9), running_loop).result()  # less than the wait for the blocked loop
    release.set()


def test_async_code_may_wait_for_other_async_code_without_await():
    async def outer():
        return map_in_threads(lambda _: TimedCall(Clock(30), running_loop).result(), range(2), threads=2)

    first, second = TimedCall(Clock(30), outer).result()
    assert first is second


def test_a_map_raises_only_when_the_items_under_way_have_ended():
    started, ended = threading.Event(), []

    def work(number):
        if number == 0:
            started.wait()
            raise KeyError
        started.set()
        time.sleep(0.2)
        ended.append(number)

    with pytest.raises(KeyError):
        map_in_threads(work, range(1000), threads=2)
    assert 1 in ended and len(ended) < 999
