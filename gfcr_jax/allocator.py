"""Has glibc keep freed memory while steps run on a CPU.

XLA asks for a step's temporaries anew each time, and glibc gives so large a block straight back to Linux. The
next step then faults every page in again, which can take a third of its time.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_KEEP = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1}
# What glibc settles on by itself in a program that frees large blocks.
_USUAL = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}
_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_in_force = _USUAL


def keep_freed_memory() -> None:
    _set(_KEEP)


def release_freed_memory() -> None:
    """Gives back what was kept, and keeps no more."""
    if _in_force is _KEEP:
        _set(_USUAL)
        trim()


def trim() -> None:
    """Gives back all memory that is free now."""
    if _LIBC:
        _LIBC.malloc_trim(0)


def _set(options: dict[int, int]) -> None:
    global _in_force
    _in_force = options
    if _LIBC:
        for option, value in options.items():
            _LIBC.mallopt(option, value)
