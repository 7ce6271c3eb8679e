"""The script that confines itself and then runs an untrusted program.

It starts once for every program, so it imports little, and nothing outside the standard library.
"""

# Importing pathlib would slow every start.
# ruff: noqa: PTH102, PTH103, PTH108, PTH109, PTH110, PTH112, PTH120, PTH123, PTH211

import ctypes
import errno
import json
import os
import resource
import signal
import site
import struct
import sys
import types

_libc = ctypes.CDLL(None, use_errno=True)

_NEW_NAMESPACES = 0x7C020000  # CLONE_NEW: NS, UTS, IPC, USER, PID and NET
_MS_NOSUID_NODEV, _MS_BIND, _MS_REC, _MS_PRIVATE = 0x6, 0x1000, 0x4000, 0x40000
_SYS_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE = 442, -100, 0x8000
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 4, 22, 38
_CAPABILITY_VERSION_3, _CAP_SYS_PTRACE = 0x20080522, 19
_CLONE_THREAD, _SYS_CLONE3 = 0x10000, 435
# For each machine: its audit id, the numbers of clone and prlimit, and the calls to refuse. Those are fork
# and vfork; unshare; shmget and memfd_create, which hold memory beyond the limit; add_key, request_key and
# keyctl; setsid and setpgid, which leave the group that is killed; and ptrace, process_vm_readv,
# process_vm_writev, perf_event_open and pidfd_getfd, which could reach the tests or the timer's process.
_SYSCALLS = {
    "x86_64": (0xC000003E, 56, 302, (57, 58, 272, 29, 319, 248, 249, 250, 112, 109, 101, 310, 311, 298, 438)),
    "aarch64": (0xC00000B7, 220, 261, (97, 194, 279, 217, 218, 219, 157, 154, 117, 270, 271, 241, 438)),
}


def _call(name: str, *arguments: object) -> None:
    words = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    if getattr(_libc, name)(*words) == -1:
        raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")


def _enter_namespaces(mounts: list[list[str]], scratch_bytes: int, timeout: float) -> None:
    """Does what bubblewrap would: no network, no other processes, and a read-only view of a few files."""
    maps = {"setgroups": "deny", "uid_map": f"0 {os.getuid()} 1", "gid_map": f"0 {os.getgid()} 1"}
    _call("unshare", _NEW_NAMESPACES)
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    _continue_in_child(timeout + 1)  # Only children join a new process namespace.
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)

    root = os.getcwd()
    _call("mount", None, b"/", None, _MS_REC | _MS_PRIVATE, None)
    _call("mount", b"tmpfs", os.fsencode(root), b"tmpfs", _MS_NOSUID_NODEV, None)
    os.mkdir(root + "/tmp")
    scratch = os.fsencode(root + "/tmp")
    _call("mount", b"tmpfs", scratch, b"tmpfs", _MS_NOSUID_NODEV, b"size=%d" % scratch_bytes)
    made = [root]
    for action, path in [*mounts, *(["show", f"/dev/{name}"] for name in ("null", "zero", "urandom"))]:
        target = root + path
        if not os.path.exists(path):
            continue
        if action == "link":
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.symlink(os.path.realpath(path), target)
        elif action == "hide" and os.path.isdir(path):
            _call("mount", b"tmpfs", os.fsencode(target), b"tmpfs", _MS_NOSUID_NODEV, None)
            made.append(target)
        else:
            _bind(path if action == "show" else os.devnull, target)
    for folder in made:  # Only now, since what is shown may lie inside what is hidden.
        _make_read_only(folder, 0)
    os.chroot(root)
    os.chdir("/tmp")
    _call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))


def _bind(path: str, target: str) -> None:
    os.makedirs(target if os.path.isdir(path) else os.path.dirname(target), exist_ok=True)
    if not os.path.exists(target):
        os.close(os.open(target, os.O_CREAT))
    _call("mount", os.fsencode(path), os.fsencode(target), None, _MS_BIND | _MS_REC, None)
    _make_read_only(target, _AT_RECURSIVE)


def _make_read_only(path: str, flags: int) -> None:
    attributes = struct.pack("4Q", 1, 0, 0, 0)
    _call("syscall", _SYS_MOUNT_SETATTR, _AT_FDCWD, os.fsencode(path), flags, attributes, len(attributes))


def _continue_in_child(timeout: float) -> None:
    """Forks. The parent only passes on the child's exit status, or exits when the time is up."""
    if child := os.fork():
        signal.signal(signal.SIGALRM, lambda *_: os._exit(1))
        signal.setitimer(signal.ITIMER_REAL, timeout)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(status if status >= 0 else 128 - status)


def _forbid_inspection() -> None:
    """Closes the memory and descriptors of this process and its children to each other, even for root."""
    _call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)
    header = struct.pack("Ii", _CAPABILITY_VERSION_3, 0)
    sets = (ctypes.c_uint32 * 6)()
    _call("capget", header, sets)
    for index in range(3):  # Effective, permitted and inheritable.
        sets[index] &= ~(1 << _CAP_SYS_PTRACE)
    _call("capset", header, sets)


def _fork_program() -> dict[str, object]:
    """Forks a process that shares only a pair of pipes with this one. Returns the globals of each."""
    (program_reads, tests_write), (tests_read, program_writes) = os.pipe(), os.pipe()
    program_id = os.fork()
    ends = [[program_reads, program_writes], [tests_read, tests_write]]
    for descriptor in ends[not program_id]:
        os.close(descriptor)
    if not program_id:
        # A file, so that the limit on size stops a flood.
        nothing, output = os.open(os.devnull, os.O_RDONLY), os.open("output", os.O_CREAT | os.O_WRONLY)
        os.unlink("output")
        for standard, descriptor in enumerate((nothing, output, output)):
            os.dup2(descriptor, standard)
        os.close(nothing)
        os.close(output)
    return {"program_id": program_id, "descriptors": ends[bool(program_id)]}


def _forbid_new_processes() -> None:
    """Allows threads but not processes, so that the limits bound the whole program and none of it survives.

    RLIMIT_NPROC cannot do this on Linux: it counts threads, and does not apply to root.
    """
    if sys.platform == "linux":
        _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    if sys.platform != "linux" or os.uname().machine not in _SYSCALLS:
        _set_limit(resource.RLIMIT_NPROC, 0)
        return
    audit_id, clone, prlimit, refused = _SYSCALLS[os.uname().machine]
    load, if_equal, if_at_least, if_bit, give = 0x20, 0x15, 0x35, 0x45, 0x06
    allow = (give, 0, 0, 0x7FFF0000)
    refuse, unknown = ((give, 0, 0, 0x50000 | code) for code in (errno.EPERM, errno.ENOSYS))
    # Each seccomp instruction is (operation, skip if true, skip if false, operand).
    program = [(load, 0, 0, 4), (if_equal, 1, 0, audit_id), refuse]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), refuse]  # The x32 numbering.
    program += [(if_equal, 0, 1, _SYS_CLONE3), unknown]  # Its flags cannot be read; libc falls back to clone.
    for number in refused:
        program += [(if_equal, 0, 1, number), refuse]
    # The limits of this process, 0, but not of another.
    program += [(if_equal, 0, 4, prlimit), (load, 0, 0, 16), (if_equal, 0, 1, 0), allow, refuse]
    program += [(if_equal, 1, 0, clone), allow]  # Any other call.
    program += [(load, 0, 0, 16), (if_bit, 0, 1, _CLONE_THREAD), allow, refuse]  # clone, for a thread only.
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    _call("prctl", _PR_SET_SECCOMP, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


def _set_limit(kind: int, value: int) -> None:
    hard = resource.getrlimit(kind)[1]
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(kind, (value, value))


def _main() -> None:
    with open(int(sys.argv.pop()), "rb") as file:
        job = json.load(file)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    if job["mounts"]:
        _enter_namespaces(job["mounts"], job["scratch_bytes"], job["timeout"])
    if sys.platform == "linux":
        _forbid_inspection()
    if job["isolated"]:
        # Process 1 enforces the time limit, and the program cannot reach it. When it exits, the kernel kills
        # and reaps the rest. That leaves no zombie even in a container whose own process 1 reaps nothing.
        _continue_in_child(job["timeout"])
    pairing = _fork_program() if job["paired"] else {}

    # Without isolation, these two end the program if the caller has been killed.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, job["timeout"])
    _set_limit(resource.RLIMIT_CPU, int(job["timeout"]) + 2)
    if sys.platform == "linux":  # macOS refuses this one.
        _set_limit(resource.RLIMIT_AS, job["memory_bytes"])
    _set_limit(resource.RLIMIT_FSIZE, job["file_bytes"])
    _set_limit(resource.RLIMIT_NOFILE, 64)
    _set_limit(resource.RLIMIT_CORE, 0)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # Python ignores it, and a flood would go on.
    _forbid_new_processes()

    os.environ.clear()
    # Seen by C libraries only. NumPy otherwise maps a buffer for each core and hits the memory limit.
    os.putenv("OPENBLAS_NUM_THREADS", "1")
    sys.path += job["packages"]
    sys.set_int_max_str_digits(0)  # Contest answers may have more digits than Python prints by default.
    sys.argv[:] = ["main.py"]
    site.setquit()  # `exit()` comes from `site`, which was skipped for speed.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(pairing)
    exec(compile(job.pop("source"), "main.py", "exec"), vars(main))


if __name__ == "__main__":
    _main()
