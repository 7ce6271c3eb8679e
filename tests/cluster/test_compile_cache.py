import os
import subprocess
import sys

import pytest

# Something compiles first, as it may in a notebook or a config file.
PROGRAM = (
    "import jax, gfcr_jax.cluster as c; jax.numpy.ones(2); c.initialize(); jax.jit(lambda x: x * 3)(1.0)"
)


@pytest.mark.slow
@pytest.mark.parametrize(("chosen", "used"), [(None, "home/gfcr_jax/compiled"), ("mine", "mine"), ("", None)])
def test_compiled_programs_are_kept_unless_the_user_says_otherwise(chosen, used, tmp_path):
    settings = {"XDG_CACHE_HOME": str(tmp_path / "home"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    environment = os.environ | settings | {"JAX_COMPILATION_CACHE_DIR": chosen and str(tmp_path / chosen)}
    environment = {name: value for name, value in environment.items() if value is not None}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)
    assert [entry.parent for entry in tmp_path.rglob("jit__lambda*-cache")] == (
        [tmp_path / used] if used else []
    )
