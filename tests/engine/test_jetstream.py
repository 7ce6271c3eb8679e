import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gfcr_jax.engine import Request, engine_api, unpack
from tests.support import Sampling


@pytest.mark.slow
def test_a_host_loop_over_jetstreams_api_gives_the_schedulers_tokens():
    rig = Sampling([[3, 4, 5, 6, 7, 8]], size=3, tokens=5, eos=(99,))
    engine, pool = rig.engine, rig.decode()
    assert isinstance(engine, engine_api.Engine)
    prefix = engine.prefill(params=rig.model, padded_tokens=jnp.array([3, 4, 0, 0]), true_length=2)
    prefix = engine.prefill(
        params=rig.model, existing_prefix=prefix, padded_tokens=jnp.array([5, 6, 7, 8]), true_length=4
    )
    request = Request(jax.random.key_data(jax.random.fold_in(jax.random.key(0), 0)), 1.0, 0, 5, serial=7)
    state = engine.insert(prefix.replace(request=request), engine.init_decode_state(), slot=2)
    generate = jax.jit(engine.generate)
    tokens, logprobs = [], []
    while len(tokens) < 5:
        state, result = generate(rig.model, state)
        slot = result.convert_to_numpy().get_result_at_slot(2)
        drawn = unpack(slot.tokens[0])
        tokens += drawn.tokens[drawn.tokens >= 0].tolist()
        logprobs += drawn.logprobs[drawn.tokens >= 0].tolist()
        assert (slot.lengths[0], slot.valid[0, 0], slot.valid[0, -1]) == (len(tokens), True, len(tokens) < 5)
    assert tokens == pool.tokens[0, 0].tolist()
    np.testing.assert_allclose(logprobs, pool.behaviour_logprobs[0, 0], atol=1e-5)
    assert not generate(rig.model, state)[1].convert_to_numpy().get_result_at_slot(2).valid.any()


@pytest.mark.slow
def test_importing_starts_no_backend_and_loads_no_tensorflow():
    script = """
import sys, gfcr_jax
assert "jax" not in sys.modules
for name in gfcr_jax.__all__:
    getattr(gfcr_jax, name)
import jax._src.xla_bridge
assert "jetstream.engine.engine_api" in sys.modules
assert not jax._src.xla_bridge.backends_are_initialized()
assert not {"tensorflow", "seqio"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
