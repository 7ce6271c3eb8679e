"""Runs untrusted Python in a scratch folder, with an empty environment, resource limits and no network."""

import contextlib
import dataclasses
import enum
import functools
import json
import os
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from pathlib import Path
from typing import IO

from gfcr_jax._errors import UserError

MAX_OUTPUT_BYTES = 16 << 20  # Also the limit for any one file.
MIN_MEMORY_MB = 64
_REWARD_OPT_IN = "rewards.code(allow_unisolated=True) (`--allow-unisolated` for `gfcr score`)"
_SCRATCH_BYTES = 64 << 20
_GRACE_SECONDS = 0.5  # The launcher has this long to end a late program tidily.
_LAUNCHER = Path(__file__).with_name("_sandbox_main.py").resolve()
_PYTHON = Path(sys.executable).resolve()
_SYSTEM_PATHS = ("/usr", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives", "/nix/store")


class Isolation(enum.StrEnum):
    """What separates a program from the machine."""

    BUBBLEWRAP = "bubblewrap"
    NAMESPACES = "namespaces"  # The same kernel features, set up by our launcher.
    NONE = "none"  # Limits only: the program can reach the user's files and the network.


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a program ended."""

    stdout: str
    timed_out: bool
    error: str  # Empty if it exited with status 0 inside its limits.


def choose_isolation(allow_unisolated: bool, opt_in: str = _REWARD_OPT_IN) -> Isolation:
    """Returns the best isolation that works here. Having none is a UserError unless it is allowed."""
    problems = []
    for isolation in (Isolation.BUBBLEWRAP, Isolation.NAMESPACES):
        if not (problem := why_unavailable(isolation)):
            return isolation
        problems.append(f"{isolation}: {problem}")
    if not allow_unisolated:
        raise UserError(
            "Model-written code cannot be isolated on this machine, so it could read and change your files "
            f"and use your network ({'; '.join(problems)}). Install bubblewrap and allow user namespaces. "
            f"Or, on a machine that you can throw away, opt in with {opt_in}."
        )
    if problem := why_unavailable(Isolation.NONE):
        raise UserError(f"Programs cannot be run on this machine: {problem}.")
    return Isolation.NONE


@functools.cache
def why_unavailable(isolation: Isolation) -> str:
    """Tries a small program, since containers often have the tools but forbid their use. "" if it ran."""
    if isolation is not Isolation.NONE and sys.platform != "linux":
        return "needs Linux"
    if isolation is Isolation.BUBBLEWRAP and not shutil.which("bwrap"):
        return "not installed"
    outcome = run_python("import math, random", isolation=isolation, timeout=60, memory_mb=1024)
    return outcome.error


def run_python(
    source: str, *, stdin: str = "", isolation: Isolation, timeout: float, memory_mb: int
) -> Outcome:
    """Runs `source` as the main module of a fresh interpreter, and leaves no process or file behind."""
    with contextlib.ExitStack() as stack:
        # Files, not pipes: nothing can block on them, and the kernel's file size limit stops a flood.
        job_file, input_file, output_file, error_file = (
            stack.enter_context(tempfile.TemporaryFile()) for _ in range(4)
        )
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="gfcr-", ignore_cleanup_errors=True))
        job = {
            "source": source,
            "timeout": timeout,
            "memory_bytes": int(memory_mb) << 20,
            "file_bytes": MAX_OUTPUT_BYTES,
            "scratch_bytes": _SCRATCH_BYTES,
            "packages": _package_folders(),
            "isolated": isolation is not Isolation.NONE,
            "visible": _visible_paths() if isolation is Isolation.NAMESPACES else None,
        }
        for file, text in ((job_file, json.dumps(job)), (input_file, stdin)):
            file.write(text.encode(errors="replace"))
            file.seek(0)
        command = [str(_PYTHON), "-SPB", "-Xutf8", str(_LAUNCHER), str(job_file.fileno())]
        if isolation is Isolation.BUBBLEWRAP:
            command = _bubblewrap(scratch) + command
        start = time.monotonic()
        process = subprocess.Popen(
            command,
            stdin=input_file,
            stdout=output_file,
            stderr=error_file,
            pass_fds=[job_file.fileno()],
            cwd=scratch,
            # The launcher removes these. A fixed hash seed makes a program's verdict repeatable.
            env={"PYTHONHASHSEED": "0", "LD_LIBRARY_PATH": str(Path(sys.base_prefix, "lib"))},
            start_new_session=True,
        )
        _wait_or_kill(process, timeout + _GRACE_SECONDS)
        if process.returncode and time.monotonic() - start >= timeout:
            return Outcome(_read(output_file), True, f"no result within {timeout:g} s")
        error = ""
        if max(os.fstat(file.fileno()).st_size for file in (output_file, error_file)) >= MAX_OUTPUT_BYTES:
            error = f"printed more than {MAX_OUTPUT_BYTES >> 20} MiB"
        elif process.returncode:
            last_line = _read(error_file).strip().rpartition("\n")[2][:300]
            error = last_line or f"exited with status {process.returncode}"
        return Outcome(_read(output_file), False, error)


def _wait_or_kill(process: subprocess.Popen[bytes], timeout: float) -> None:
    def kill() -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)

    # `wait(timeout)` polls, which would double the time of a short program.
    timer = threading.Timer(timeout, kill)
    timer.daemon = True
    timer.start()
    try:
        process.wait()
    finally:
        timer.cancel()
        kill()
        process.wait()


def _read(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(MAX_OUTPUT_BYTES).decode(errors="replace")


def _bubblewrap(scratch: str) -> list[str]:
    command = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--as-pid-1", "--die-with-parent"]
    command += ["--cap-drop", "ALL"]
    # Before version 0.7 a tmpfs cannot be capped, and then the disk is the lesser thing to fill.
    capped = _bubblewrap_caps_tmpfs(command[0])
    command += ["--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp"] if capped else ["--bind", scratch, "/tmp"]
    for path in _visible_paths():
        command += ["--ro-bind", path, path]
    return [*command, "--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]


@functools.cache
def _bubblewrap_caps_tmpfs(executable: str) -> bool:
    return b"--size" in subprocess.run([executable, "--help"], capture_output=True, check=False).stdout


@functools.cache
def _package_folders() -> list[str]:
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    return [folder for folder in folders if os.access(folder, os.R_OK)]


@functools.cache
def _visible_paths() -> list[str]:
    """The interpreter and its libraries, and nothing else: data files hold the answers."""
    # Python finds its library from its real location, which may differ from the prefix's spelling.
    libraries = [
        Path(sys.base_prefix, "lib"),
        _PYTHON.parent.parent / "lib",
        Path(sysconfig.get_path("stdlib")),
    ]
    visible: list[Path] = []
    for path in sorted([*map(Path, [*_SYSTEM_PATHS, *_package_folders()]), *libraries, _PYTHON, _LAUNCHER]):
        if os.access(path, os.F_OK) and not any(path.is_relative_to(parent) for parent in visible):
            visible.append(path)
    return list(map(str, visible))
