"""XLA's GPU compiler, on a machine with no GPU.

It needs `jax[cuda13]`, which the tests' own environment lacks. So `run_with_gpu_compiler` calls a test's
function in the interpreter that `GFCR_TEST_CUDA_PYTHON` names. There it may use `compile_for`.
"""

import json
import os
import subprocess
from pathlib import Path

import jax
import pytest

from gfcr_jax.training._check._absent import CARDS, gpu_target

# The other tests' settings would switch off the optimisations that are under test.
OPTIMISING = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "", "JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
needs_gpu_compiler = pytest.mark.skipif(
    not os.environ.get("GFCR_TEST_CUDA_PYTHON"),
    reason="GFCR_TEST_CUDA_PYTHON names no Python with jax[cuda13]",
)


def run_with_gpu_compiler(function, *arguments):
    """Calls a test module's top-level `function` in the other interpreter. Arguments and result are JSON."""
    program = (
        "import json, runpy, sys; file, name, arguments = sys.argv[1:]; "
        "print(json.dumps(runpy.run_path(file)[name](*json.loads(arguments))))"
    )
    command = [os.environ["GFCR_TEST_CUDA_PYTHON"], "-c", program]
    command += [function.__code__.co_filename, function.__name__, json.dumps(arguments)]
    root = Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, env=os.environ | OPTIMISING, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def as_on(card):
    """Pallas asks which card it lowers for, and with no mesh it would find the CPU."""
    device = jax.sharding.AbstractDevice(device_kind=CARDS[card].name, num_cores=None, platform="cuda")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def compile_for(card, jitted, *arguments):
    """Compiles for one card. Only the shapes and dtypes of the arguments' leaves are used."""
    sharding = jax.sharding.SingleDeviceSharding(gpu_target(card).devices[0])
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    with as_on(card):
        return jitted.lower(*shapes).compile()
