"""Each test starts an interpreter, because XLA reads its flags only once."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CPU = "--xla_cpu_collective_call_terminate_timeout_seconds"
GPU = "--xla_gpu_first_collective_call_terminate_timeout_seconds"
# XLA waits for this long and then for the limit, which is 40 s unless it is raised.
NO_GRACE = "--xla_cpu_collective_call_warn_stuck_timeout_seconds=0"
TWO_DEVICES = f"--xla_force_host_platform_device_count=2 {NO_GRACE}"
HOST_CALL = """
import time, jax, numpy as np
from gfcr_jax.core import Host

def reward(rows):
    time.sleep({seconds})
    return 7

host = Host(None, None, jax.sharding.Mesh(jax.devices(), ("data",)))
print(jax.jit(lambda rows: host.call(reward, np.int32(0), rows))(np.ones(1, bool))[0])
"""


def run(program, flags, *folders):
    paths = os.pathsep.join(map(str, [*folders, ROOT]))
    env = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu", "PYTHONPATH": paths}
    return subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True
    )


def flags_after_import(flags, *folders):
    program = "import os, sys, gfcr_jax; assert 'jax' not in sys.modules; print(os.environ['XLA_FLAGS'])"
    return run(program, flags, *folders).stdout.split()


def test_importing_raises_the_limits_and_keeps_the_users_flags():
    assert flags_after_import("") == [f"{CPU}=604800", f"{GPU}=604800"]
    assert flags_after_import(f"--xla_dump_to=a {CPU}=5") == [f"{GPU}=604800", "--xla_dump_to=a", f"{CPU}=5"]
    assert flags_after_import("flags.txt") == ["flags.txt"]


def test_a_tpu_host_gets_no_flags(tmp_path):
    (tmp_path / "libtpu.py").write_text("")
    assert flags_after_import("", tmp_path) == []


@pytest.mark.slow
def test_xla_takes_the_flags_even_if_a_config_file_replaces_the_variable():
    start = f"import os, gfcr_jax; os.environ['XLA_FLAGS'] = {TWO_DEVICES!r}; gfcr_jax.cluster.initialize()"
    done = run(start + HOST_CALL.format(seconds=0), "")
    assert done.stdout == "7\n"
    assert "will abort" not in done.stderr


@pytest.mark.slow
def test_a_program_that_used_jax_first_is_told_what_to_set():
    done = run("import jax; jax.devices()" + HOST_CALL.format(seconds=0), TWO_DEVICES)
    assert f"add {CPU}=604800 to XLA_FLAGS" in done.stderr


@pytest.mark.full
def test_a_reward_may_outlast_xlas_own_limit():
    assert run("import gfcr_jax" + HOST_CALL.format(seconds=45), TWO_DEVICES).stdout == "7\n"
