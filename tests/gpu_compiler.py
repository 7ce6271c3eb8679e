"""XLA's GPU compiler, on a machine with no GPU.

It needs `jax[cuda13]`, which the tests' own environment lacks. So `run_with_gpu_compiler` calls a test's
function in the interpreter that `GFCR_TEST_CUDA_PYTHON` names. There it may use `compile_for`.
"""

import json
import math
import os
import re
import subprocess
from pathlib import Path

import jax
import pytest
from jax.experimental import topologies

needs_gpu_compiler = pytest.mark.skipif(
    not os.environ.get("GFCR_TEST_CUDA_PYTHON"),
    reason="GFCR_TEST_CUDA_PYTHON names no Python with jax[cuda13]",
)

_KIB, _MIB = 2**10, 2**20
_H100_SXM = {
    "name": "NVIDIA H100 80GB HBM3",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 81008 * _MIB,
    "memory_bandwidth": 3352 * 10**9,
    "l2_cache_size": 50 * _MIB,
    "shared_memory_per_core": 228 * _KIB,
    "shared_memory_per_block": 48 * _KIB,
    "shared_memory_per_block_optin": 227 * _KIB,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    **{f"thread_dim_limit_{axis}": limit for axis, limit in zip("xyz", (1024, 1024, 64), strict=True)},
    **{f"block_dim_limit_{axis}": 2**bits - 1 for axis, bits in zip("xyz", (31, 16, 16), strict=True)},
    **dict.fromkeys(("driver_version", "runtime_version", "compile_time_toolkit_version"), "13.0.0"),
    "dnn_version": "9.10.0",
    "cub_version": "3.1.2",
}
H100 = _H100_SXM, "major: 9 feature_extension: ACCELERATED_FEATURES"
# Only in what decides whether a kernel compiles.
L4 = (
    _H100_SXM
    | {"name": "NVIDIA L4", "shared_memory_per_core": 100 * _KIB, "shared_memory_per_block_optin": 99 * _KIB},
    "major: 8 minor: 9",
)


def run_with_gpu_compiler(function, *arguments):
    """Calls a test module's top-level `function` in the other interpreter. Arguments and result are JSON."""
    program = (
        "import json, runpy, sys; file, name, arguments = sys.argv[1:]; "
        "print(json.dumps(runpy.run_path(file)[name](*json.loads(arguments))))"
    )
    command = [os.environ["GFCR_TEST_CUDA_PYTHON"], "-c", program]
    command += [function.__code__.co_filename, function.__name__, json.dumps(arguments)]
    # The other tests' settings would switch off the optimisations that are under test.
    settings = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    root = Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def cards(count=1, card=H100):
    """Devices that can be compiled for, and not run on."""
    figures, capability = card
    fields = " ".join(f"{name}: {json.dumps(value)}" for name, value in figures.items())
    text = f"""
        platform_name: "CUDA"
        device_description_str: "{figures["name"]}"
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            {fields}
            cuda_compute_capability {{ {capability} }}
        }}
    """
    return topologies.get_topology_desc(platform="cuda", target_config=text, topology=f"1x1x{count}").devices


def as_on(card):
    """Pallas asks which card it lowers for, and with no mesh it would find the CPU."""
    device = jax.sharding.AbstractDevice(device_kind=card[0]["name"], num_cores=None, platform="cuda")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def compile_for(card, jitted, *arguments):
    """Compiles for one card. Only the shapes and dtypes of the arguments' leaves are used."""
    sharding = jax.sharding.SingleDeviceSharding(cards(1, card)[0])
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    with as_on(card):
        return jitted.lower(*shapes).compile()


def open_loops(text):
    """The loops in optimised HLO whose length depends on data. Each trip waits for the host."""
    return [
        line.strip() for line in text.splitlines() if " while(" in line and "known_trip_count" not in line
    ]


def copies(text, size):
    """The copies and transposes in optimised HLO whose result has exactly `size` elements."""
    found = re.finditer(r"^.* = \w+\[([\d,]+)\]\S* (?:copy|transpose)\(.*$", text, re.MULTILINE)
    return [each[0].strip() for each in found if math.prod(map(int, each[1].split(","))) == size]
