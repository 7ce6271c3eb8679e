import json
import socket
import sys
import time
from pathlib import Path

import pytest

from gfcr_jax import UserError, rewards
from gfcr_jax.sandbox import _mounts, _programs
from gfcr_jax.sandbox._programs import Isolation, run_python, why_unavailable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the limits need Linux")


@pytest.fixture(params=Isolation)
def isolation(request):
    if problem := why_unavailable(request.param):
        pytest.skip(problem)
    return request.param


def run(source, isolation, timeout=20):
    return run_python(source, isolation=isolation, timeout=timeout, memory_mb=256)


def test_scratch_folder_is_fresh_and_environment_is_empty(isolation, monkeypatch):
    monkeypatch.setenv("SECRET", "x")
    source = "import os; print(dict(os.environ), os.path.exists('note')); open('note', 'w').write('x')"
    assert [run(source, isolation).stdout for _ in range(2)] == ["{} False\n"] * 2


def test_threads_and_installed_packages_work(isolation):
    source = "import numpy, threading; threading.Thread(target=print, args=[numpy.ones(3).sum()]).start()"
    assert run(source, isolation).stdout == "3.0\n"


def test_network_and_files_are_out_of_reach_only_when_isolated(isolation, tmp_path):
    (tmp_path / "gold").write_text("42")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        attempts = [
            f"import socket; socket.create_connection({listener.getsockname()!r}, 5)",
            f"open({str(tmp_path / 'gold')!r}).read()",
            f"open({str(tmp_path / 'new')!r}, 'w')",
        ]
        succeeded = [not run(source, isolation).error for source in attempts]
    assert succeeded == [isolation is Isolation.NONE] * 3


def test_libraries_are_read_only(isolation):
    if isolation is not Isolation.NONE:
        source = (
            "import os; print([os.statvfs(p).f_flag & os.ST_RDONLY for p in ('/', '/usr', os.__file__, '.')])"
        )
        assert run(source, isolation).stdout == "[1, 1, 1, 0]\n"


def test_the_standard_library_works_with_what_is_shown(isolation):
    source = "import bz2, ctypes, decimal, hashlib, lzma, sqlite3, ssl, zlib; print(0)"
    assert run(source, isolation).stdout == "0\n"


def test_system_folders_that_hold_projects_are_not_shown(isolation):
    if isolation is not Isolation.NONE:
        folders = ["/usr/src", "/usr/local/src", "/usr/local/share", "/usr/share/doc", "/usr/include", "/opt"]
        paths = [*folders, "/srv", "/var", "/proc", "/etc/passwd", "/usr/bin/env", __file__]
        needed = [Path(path) for _, path in _mounts.mounts()]
        paths = [path for path in paths if not any(shown.is_relative_to(path) for shown in needed)]
        assert len(paths) > 8
        assert run(f"import os; print(list(filter(os.path.exists, {paths})))", isolation).stdout == "[]\n"


@pytest.mark.parametrize("libraries", [1, 40], ids=["few libraries", "many libraries"])
def test_a_project_beside_the_interpreters_files_is_hidden(isolation, tmp_path, monkeypatch, libraries):
    """Makes a prefix that has projects in every place that a user might put one."""
    prefix = tmp_path / "prefix"
    packages = "lib/app/venv/site-packages"
    standard = f"lib/{Path(json.__file__).parents[1].name}"
    needed = [f"lib/lib{number}.so.1" for number in range(libraries)]
    needed += [f"{standard}/os.py", f"{packages}/mine/__init__.py", f"{packages}/theirs/table.json"]
    secret = ["src/app/gold.json", "lib/app/gold.json", "lib/gold.json", f"{standard}/site-packages/gold.py"]
    secret += [f"{packages}/{name}" for name in ("mine/gold.csv", "mine/data/gold", "theirs/set.jsonl.gz")]
    secret += [f"{packages}/checkout/gold.json"]
    for name in (*needed, *secret):
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).write_text("42")
    for package in ("mine", "theirs"):
        (metadata := prefix / packages / f"{package}-1.dist-info").mkdir()
        files = [name.removeprefix(f"{packages}/") for name in (*needed, *secret) if f"/{package}/" in name]
        (metadata / "RECORD").write_text("".join(f"{name},,\n" for name in files))
    (prefix / packages / "mine-1.dist-info/direct_url.json").write_text("{}")
    (prefix / packages / "editable.pth").write_text(str(prefix / "src/app"))
    monkeypatch.setattr(sys, "base_exec_prefix", str(prefix))
    monkeypatch.setattr(_mounts, "package_folders", lambda: [str(prefix / packages)])
    monkeypatch.setattr(_programs, "mounts", _mounts.mounts.__wrapped__)
    monkeypatch.chdir(prefix / packages / "checkout")
    source = f"""
import contextlib
for name in {[*needed, *secret]}:
    with contextlib.suppress(OSError):
        print(name if open("{prefix}/" + name).read() else "")
"""
    readable = run(source, isolation).stdout.split()
    assert readable == ([*needed, *secret] if isolation is Isolation.NONE else needed)


def processes_named(name):
    found = []
    for path in Path("/proc").glob("[0-9]*/comm"):
        try:
            found += [path] if path.read_text().strip() == name else []
        except OSError:
            continue
    return found


@pytest.mark.parametrize(
    ("source", "timed_out"),
    [
        ("while True: pass", True),
        ("import signal, time; signal.alarm(0); time.sleep(30)", True),
        ("import os, time\nif not os.fork(): os.setsid(); time.sleep(30)", False),
        (
            "import subprocess, sys; subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(30)'])",
            False,
        ),
        ("while True: print('x' * 10000)", False),
        ("bytearray(1 << 30)", False),
    ],
    ids=["loop", "sleep", "fork", "child", "flood", "allocation"],
)
def test_code_does_not_outlive_its_limits(isolation, source, timed_out):
    name = f"t{time.monotonic_ns() % 10**12}"
    timeout = 0.3 if timed_out else 20
    start = time.monotonic()
    outcome = run(
        f"import ctypes; ctypes.CDLL(None).prctl(15, {name.encode()!r})\n{source}", isolation, timeout
    )
    assert time.monotonic() - start < timeout + 1
    assert outcome.error
    assert outcome.timed_out == timed_out
    assert not processes_named(name)
    assert run("print(1)", isolation).stdout == "1\n"


def test_refuses_without_isolation_unless_allowed(monkeypatch):
    monkeypatch.setattr(
        _programs, "why_unavailable", lambda kind: "" if kind is Isolation.NONE else "forbidden"
    )
    arguments = {"completions": ["x = 1"], "tests": [["assert x == 1"]]}
    with pytest.raises(UserError, match=r"bubblewrap: forbidden.*allow_unisolated=True"):
        rewards.Scorer("code").check(["tests"], [])
    with pytest.raises(UserError, match="cannot be isolated"):
        rewards.code()(**arguments)
    assert rewards.code(allow_unisolated=True)(**arguments) == [1]
