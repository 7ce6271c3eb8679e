import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from gfcr_jax import UserError
from gfcr_jax.sandbox import TimeLimitError, WorkerCrashError, WorkerPool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

JOBS = """
import os, pathlib
def pid(): print("noise"); return os.getpid()
def allocate(megabytes): return len(bytearray(megabytes << 20))
def refuse(): return KeyError(os.getpid())
def die(): os._exit(3)
def spin(path):
    pathlib.Path(path).write_text(str(os.getpid()))
    9 ** 9 ** 9
"""


@pytest.fixture
def pool(tmp_path, monkeypatch):
    (tmp_path / "jobs.py").write_text(JOBS)
    monkeypatch.syspath_prepend(tmp_path)
    pool = WorkerPool("jobs", memory_mb=64)
    yield pool
    pool.close()


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


def test_memory_is_capped_and_workers_are_replaced(pool, tmp_path):
    assert pool.call("allocate", 8, timeout=10) == 8 << 20
    with pytest.raises(WorkerCrashError, match="MemoryError"):
        pool.call("allocate", 256, timeout=10)
    with pytest.raises(WorkerCrashError, match="status 3"):
        pool.call("die", timeout=10)
    pid = pool.call("pid", timeout=10)
    assert pool.call("pid", timeout=10) == pid
    with pytest.raises(TimeLimitError):
        pool.call("spin", str(tmp_path / "pid"), timeout=0.2)
    assert not Path(f"/proc/{pid}").exists()


def test_a_returned_exception_is_raised_and_keeps_the_worker(pool):
    with pytest.raises(KeyError) as raised:
        pool.call("refuse", timeout=10)
    assert raised.value.args == (pool.call("pid", timeout=10),)


def test_a_worker_killed_while_idle_costs_no_job(pool):
    pid = pool.call("pid", timeout=10)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: has_ended(pid))
    assert pool.call("pid", timeout=10) != pid


def test_a_worker_that_cannot_start_is_an_error():
    with pytest.raises(UserError, match="No module named 'not_installed'"):
        WorkerPool("not_installed", memory_mb=64).call("f", timeout=10)


def test_a_busy_worker_ends_when_its_parent_is_killed(pool, tmp_path):
    pid_file = tmp_path / "pid"
    script = (
        f"import sys; sys.path.append({str(tmp_path)!r}); from gfcr_jax.sandbox import WorkerPool;"
        f"WorkerPool('jobs', 512).call('spin', {str(pid_file)!r}, timeout=1)"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        eventually(lambda: pid_file.exists() and pid_file.read_text())
        parent.kill()
    eventually(lambda: has_ended(int(pid_file.read_text())))
