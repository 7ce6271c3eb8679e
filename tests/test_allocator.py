import platform
import subprocess
import sys

import pytest

# In a process of its own, whose heap has no large gaps yet.
PROGRAM = """
from gfcr_jax import allocator

def mebibytes():
    return int(open("/proc/self/statm").read().split()[1]) / 256

start = mebibytes()
for change in (allocator.keep_freed_memory, allocator.release_freed_memory):
    change()
    print(mebibytes() - start)
    len(bytes([1]) * 2**27)
    print(mebibytes() - start)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_a_freed_block_stays_until_it_is_released():
    held = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split()
    assert list(map(float, held)) == pytest.approx([0, 128, 0, 0], abs=8)
