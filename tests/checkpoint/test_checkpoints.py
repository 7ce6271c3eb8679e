import dataclasses
import json
import pickle
import shutil
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gfcr_jax import UserError
from gfcr_jax.checkpoint import _arrays, _manifest
from gfcr_jax.checkpoint._checkpoints import Checkpoints
from gfcr_jax.checkpoint._checksums import checksums
from gfcr_jax.checkpoint._restore import restore_params
from gfcr_jax.storage import files_under, locate
from tests.checkpoint.support import files_limited_to, flip_byte


def weights(seed, size=600):
    return {"w": jnp.asarray(np.random.default_rng(seed).random(size, np.float32))}


def saved(folder, steps, metrics=None, **rules):
    checkpoints = Checkpoints(locate(folder), **{"keep": 9} | rules)
    for step in steps:
        checkpoints.save(step, {"params": weights(step)}, {"metrics": (metrics or {}).get(step, {})})
    checkpoints.wait()
    return checkpoints


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_save_goes_on_in_the_background_while_its_arrays_are_donated(tmp_path, storage):
    checkpoints, release, size = Checkpoints(locate(tmp_path)), threading.Event(), 2**21
    overwrite = jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)
    params = overwrite(overwrite(weights(1, size)))
    checkpoints.save(1, {"params": params}, {}, release.wait)
    params = jax.block_until_ready(overwrite(params))
    assert checkpoints.steps() == []
    release.set()
    checkpoints.wait()
    np.testing.assert_array_equal(restore_params(checkpoints.open(), params)["w"], weights(1, size)["w"])


def test_keys_empty_arrays_and_odd_names_survive_a_save_and_a_host_copy(tmp_path):
    def tree(seed):
        odd = {"a.b/c": jnp.full(2, seed, jnp.bfloat16), "a": {"b/c": jnp.array(seed > 0)}}
        return odd | {"key": jax.random.key(seed), "empty": jnp.zeros((0, 3))}

    checkpoints = Checkpoints(locate(tmp_path))
    checkpoints.save(1, {"params": tree(7)}, {})
    checkpoints.wait()
    for found in (restore_params(checkpoints.open(), tree(0)), _arrays.HostCopy(tree(7)).put_back(tree(0))):
        assert jax.tree.all(jax.tree.map(lambda a, b: a.dtype == b.dtype and (a == b).all(), found, tree(7)))


@pytest.mark.parametrize(
    ("metrics", "kept", "best"),
    [
        ({1: {"eval/accuracy": 0.9}, 2: {"eval/accuracy": 0.5}, 3: {"reward": 1.0}}, [1, 4], 1),
        ({1: {"reward": 0.7}, 2: {"reward": 0.7}, 3: {"reward": 0.2}}, [2, 4], 2),
    ],
)
def test_pruning_keeps_the_last_and_the_best_across_a_restart(tmp_path, storage, metrics, kept, best):
    saved(tmp_path, [1, 2], metrics, keep=1, keep_best=1)
    checkpoints = saved(tmp_path, [3, 4], metrics, keep=1, keep_best=1)
    assert names(tmp_path) == list(map(str, kept))
    assert [checkpoints.open(which).manifest.step for which in ("best", None, best)] == [best, 4, best]
    with pytest.raises(UserError, match=f"no checkpoint of step 3.*It has {best}, 4"):
        checkpoints.open(3)


@pytest.mark.parametrize(
    "damage", [flip_byte, lambda path: path.write_bytes(path.read_bytes()[:-2]), Path.unlink]
)
def test_damage_to_any_file_falls_back_to_the_checkpoint_before(tmp_path, damage, caplog):
    saved(tmp_path, [1, 2])
    files = [path for path in (tmp_path / "2").rglob("*") if path.is_file()]
    assert len(files) > 3
    for path in files:
        whole = path.read_bytes()
        damage(path)
        caplog.clear()
        assert Checkpoints(locate(tmp_path)).open().manifest.step == 1
        assert f"{path.relative_to(tmp_path / '2')} " in caplog.text
        assert "Falling back to step 1" in caplog.text
        path.write_bytes(whole)
    assert Checkpoints(locate(tmp_path)).open().manifest.step == 2


def test_no_flipped_byte_of_a_manifest_passes_or_looks_like_another_version(tmp_path):
    saved(tmp_path, [1])
    path = tmp_path / "1" / "manifest.json"
    for at in range(path.stat().st_size):
        flip_byte(path, at)
        with pytest.raises(_manifest.Damaged):
            _manifest.Manifest.read(locate(path.parent))
        flip_byte(path, at)


def test_a_damaged_checkpoint_is_set_aside_and_an_unfinished_one_removed(tmp_path, storage):
    saved(tmp_path, [1])
    for _ in range(2):
        saved(tmp_path, [2])
        flip_byte(tmp_path / "2" / "params" / "_METADATA")
        unfinished = shutil.copytree(
            tmp_path / "1", tmp_path / ("3" if storage == "bucket" else "3.unfinished")
        )
        (unfinished / "manifest.json").unlink()
        checkpoints = Checkpoints(locate(tmp_path))
        assert checkpoints.open().manifest.step == 1
        checkpoints.tidy()
    assert names(tmp_path) == ["1", "2.damaged", "2.damaged1"]
    assert (tmp_path / "2.damaged" / "params" / "_METADATA").exists()


def test_with_no_whole_checkpoint_nothing_is_touched(tmp_path):
    checkpoints = saved(tmp_path, [1])
    flip_byte(tmp_path / "1" / "params" / "_METADATA")
    with pytest.raises(UserError, match=r"is damaged.*Restore it"):
        checkpoints.open()
    assert names(tmp_path) == ["1"]


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path, monkeypatch):
    saved(tmp_path, [1])
    with monkeypatch.context() as patch:
        patch.setattr(_manifest, "FORMAT_VERSION", _manifest.FORMAT_VERSION + 1)
        checkpoints = saved(tmp_path, [2])
    with pytest.raises(UserError, match="Upgrade"):
        checkpoints.open()


def test_an_amended_checkpoint_keeps_its_format_version(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_manifest, "FORMAT_VERSION", 1)
        checkpoints = saved(tmp_path, [1])
    checkpoints.amend(1, {"metrics": {}})
    assert checkpoints.open().manifest.format_version == 1


def test_an_item_that_is_made_on_demand_leaves_the_devices_before_the_next(tmp_path):
    made = []

    def make():
        assert all(array.is_deleted() for array in made)
        made.append(jnp.full(3, len(made) + 1))
        return {"w": made[-1]}

    checkpoints = Checkpoints(locate(tmp_path))
    checkpoints.save(1, {"params": make, "other": make}, {})
    checkpoints.wait()
    assert restore_params(checkpoints.open(), {"w": jnp.full(3, 0)})["w"].tolist() == [1, 1, 1]


def test_a_full_disk_is_reported_and_leaves_the_checkpoint_before(tmp_path):
    checkpoints, large = saved(tmp_path, [1], keep=1), weights(2, 2**19)
    with files_limited_to(2**20):
        checkpoints.save(2, {"params": large}, {})
        with pytest.raises(
            UserError, match=r"save step 2 in .*: File too large. The checkpoint of step 1 is"
        ):
            checkpoints.wait()
    assert names(tmp_path) == ["1"]
    np.testing.assert_array_equal(restore_params(checkpoints.open(), weights(0))["w"], weights(1)["w"])


@pytest.mark.parametrize("planted_in", ["_METADATA", "checkpoint", "manifest.ocdbt", "type names"])
def test_loading_runs_no_code_from_a_checkpoint_whose_checksums_match(tmp_path, monkeypatch, planted_in):
    marker, folder = tmp_path / "ran", tmp_path / "1"
    manifest = saved(tmp_path, [1]).open().manifest

    class Payload:
        def __reduce__(self):
            return Path.touch, (marker,)

    pickle.loads(pickle.dumps(Payload()))
    marker.unlink()  # so the payload works
    (folder / "planted.py").write_text(f"open({str(marker)!r}, 'w').close()\nclass Handler: ...\n")
    monkeypatch.syspath_prepend(folder)
    if planted_in == "type names":
        handlers = json.dumps({"item_handlers": "planted.Handler"})
        for place in (folder, folder / "params"):
            (place / "_CHECKPOINT_METADATA").write_text(handlers)
        metadata = folder / "params" / "_METADATA"
        assert "jax.Array" in metadata.read_text()
        metadata.write_text(metadata.read_text().replace("jax.Array", "planted.Handler"))
    else:
        (folder / "params" / planted_in).write_bytes(pickle.dumps(Payload()))
    path = locate(folder)
    files = checksums(path, set(files_under(path)) - {"manifest.json"})
    dataclasses.replace(manifest, files=files).write(path)

    try:
        found = restore_params(Checkpoints(path.parent).open(), weights(0))
    except UserError as error:
        assert "Cannot read the arrays" in str(error)
    else:
        np.testing.assert_array_equal(found["w"], weights(1)["w"])
    assert not marker.exists()
    assert "planted" not in sys.modules
