import contextlib
import json
import resource

import jax

from gfcr_jax.checkpoint import _arrays
from gfcr_jax.checkpoint._checkpoints import Checkpoints
from gfcr_jax.storage import locate


@contextlib.contextmanager
def files_limited_to(size):
    """Writes past this size fail part-way, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def flip_byte(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)


def lines(path):
    """Fails on a half line."""
    *whole, rest = path.read_text().split("\n")
    assert not rest
    return [json.loads(line) for line in whole]


def logs(workdir):
    """Both logs, without what depends on the process: timings, and misses of its cache of images."""
    metrics = lines(workdir / "metrics.jsonl")
    untimed = [
        {key: row[key] for key in row if key not in ("step_time", "time", "images/encoded")}
        for row in metrics
    ]
    return untimed, lines(workdir / "rollouts.jsonl")


def saved_steps(workdir):
    return Checkpoints(locate(workdir / "checkpoints")).steps()


def stored_bytes(workdir):
    """Every array of the newest checkpoint."""
    checkpoint = Checkpoints(locate(workdir / "checkpoints")).open()
    here, found = jax.sharding.SingleDeviceSharding(jax.devices()[0]), {}
    for item, layout in checkpoint.manifest.layout.items():
        wanted = {
            path: jax.ShapeDtypeStruct(tuple(shape), dtype, sharding=here)
            for path, (dtype, shape) in layout.items()
        }
        arrays = jax.device_get(_arrays.read(checkpoint.path / item, wanted))
        found |= {f"{item}.{path}": array.tobytes() for path, array in arrays.items()}
    return found


def assert_same_run(found, expected):
    assert logs(found) == logs(expected)
    ours, theirs = stored_bytes(found), stored_bytes(expected)
    assert [path for path in ours | theirs if ours.get(path) != theirs.get(path)] == []
