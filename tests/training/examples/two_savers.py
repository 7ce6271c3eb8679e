"""Run in each of two processes: faults that only the second meets must reach both, and hang neither."""

import contextlib
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from gfcr_jax import UserError, cluster
from gfcr_jax.checkpoint._checkpoints import Checkpoints
from gfcr_jax.checkpoint._manifest import Manifest
from gfcr_jax.checkpoint._restore import restore_params
from gfcr_jax.checkpoint._run_folder import RunFolder
from gfcr_jax.cluster.agreement import any_process, require_agreement
from gfcr_jax.storage import locate
from tests.checkpoint.support import files_limited_to, flip_byte

cluster.initialize("cpu")
folder, is_second = Path(sys.argv[1]), jax.process_index() == 1
halves = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))


def weights(seed):
    values = np.random.default_rng(seed).random(2**20, np.float32)
    return {"w": jax.make_array_from_callback(values.shape, halves, values.__getitem__)}


with pytest.raises(UserError, match=r"disagree on: training prompts\. Give"):
    require_agreement(seed=1, training_prompts=is_second)

with RunFolder(folder).held(), pytest.raises(UserError, match="in use"), RunFolder(folder).held():
    pass

checkpoints = Checkpoints(locate(folder), keep=9)
for step in (1, 2, 3):
    checkpoints.save(step, {"params": weights(step)}, {})
checkpoints.wait()
with files_limited_to(2**20) if is_second else contextlib.nullcontext():
    checkpoints.save(4, {"params": weights(4)}, {})
    with pytest.raises(UserError, match=r"File too large. The checkpoint of step 3 is kept"):
        checkpoints.wait()

if is_second:  # each process checks every other file, so each finds one of these
    for step, index in ((2, 0), (3, 1)):
        flip_byte(folder / str(step) / list(Manifest.read(locate(folder / str(step))).files)[index])
any_process(False)
found = restore_params(checkpoints.open(), weights(0))
np.testing.assert_array_equal(found["w"].addressable_data(0), weights(1)["w"].addressable_data(0))
checkpoints.tidy()
assert sorted(path.name for path in folder.glob("[0-9]*")) == ["1", "2.damaged", "3.damaged"]
