import contextlib
import itertools
import json
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from gcsfs.retry import HttpError
from google.auth.exceptions import RefreshError, TransportError

import gfcr_jax as gfcr
from gfcr_jax import UserError, quickstart
from gfcr_jax.checkpoint import Checkpoints, Identity, RunFolder, _arrays
from gfcr_jax.checkpoint._restore import restore_params
from gfcr_jax.storage import locate
from tests.checkpoint.support import flip_byte
from tests.support import small_config

IDENTITY = Identity(
    model="m", model_fingerprint="a", model_traits={}, data_fingerprint="b", lora=None, seed=0
)
FOLDER, SIZE = "gs://bucket/checkpoints", 2**16


def weights(seed):
    return {"w": jnp.asarray(np.random.default_rng(seed).random(SIZE, np.float32))}


def saved(folder, *steps, keep=9):
    checkpoints = Checkpoints(locate(folder), keep=keep)
    for step in steps:
        checkpoints.save(step, {"params": weights(step)}, {})
    checkpoints.wait()
    return checkpoints


def newest(folder):
    """The step of the newest whole checkpoint, once its weights are found to be that step's."""
    checkpoint = Checkpoints(locate(folder)).open()
    step = checkpoint.manifest.step
    np.testing.assert_array_equal(restore_params(checkpoint, weights(0))["w"], weights(step)["w"])
    return step


def failing(fault, times, containing=""):
    """Fails the next requests whose method and URL contain a text. Its `left` counts down."""

    def decide(method, url):
        if decide.left and containing in f"{method} {url}":
            decide.left -= 1
            return fault
        return None

    decide.left = times
    return decide


@pytest.mark.parametrize("workdir", ["gs://bucket/run", "gs://bucket"])
def test_an_object_role_is_enough_to_begin_in_an_empty_bucket(cloud, workdir):
    folder = RunFolder(workdir)
    with folder.held():
        folder.begin(IDENTITY)
        folder.check_still_held()
    assert RunFolder(workdir).read_identity() == IDENTITY


def test_another_processs_file_is_seen_after_a_look_at_the_bucket(cloud):
    cloud.put("other", b"")
    probe = locate("gs://bucket/run/probe")
    assert locate("gs://bucket").exists() and not probe.exists()
    cloud.put("run/probe", b"")
    assert probe.exists()


@pytest.mark.parametrize("fault", [503, 502, 429, "drop"])
def test_a_step_waits_for_an_outage_to_end(cloud, caplog, fault):
    folder = RunFolder("gs://bucket/run")
    with folder.held():
        folder.begin(IDENTITY)
        cloud.fault = failing(fault, 60)
        folder.check_still_held()
    assert cloud.fault.left == 0
    assert "Waiting until it is back" in caplog.text
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize("kind", ["busy", "down", "revoked"])
def test_a_token_is_waited_for_unless_it_is_refused(cloud, monkeypatch, kind):
    refresh = RefreshError("no token", retryable=kind == "busy")
    refresh.__cause__ = TransportError("no route") if kind == "down" else None
    cloud.put("run/probe", b"x")
    failures = iter(range(20))

    def apply(self, headers):
        if next(failures, None) is not None:
            raise HttpError({"code": 401, "message": "Invalid Credentials"}) from refresh

    monkeypatch.setattr("gcsfs.credentials.GoogleCredentials.apply", apply)
    with (
        pytest.raises(OSError, match="Invalid Credentials") if kind == "revoked" else contextlib.nullcontext()
    ):
        assert locate("gs://bucket/run/probe").read_bytes() == b"x"


def test_a_restart_during_an_outage_waits_too(cloud):
    cloud.fault = failing(503, 60)
    with RunFolder("gs://bucket/run").held():
        assert cloud.fault.left == 0


@pytest.mark.parametrize(
    ("fault", "message"), [(401, "Unauthorized, 401. "), (403, "Forbidden"), ("drop", "cannot be reached")]
)
def test_a_refusal_or_a_missing_route_is_named_and_not_waited_for(cloud, fault, message):
    cloud.fault = lambda method, url: fault
    with pytest.raises(UserError, match=message), RunFolder("gs://bucket/run").held():
        pass


def test_a_lost_answer_doubles_no_line(cloud):
    log = RunFolder("gs://bucket/run").metrics
    log.cut(0)
    cloud.fault = failing("lose", 2, "/compose")
    for step in (1, 2):
        log.add([{"step": step}])
        log.sync()
    assert cloud.fault.left == 0
    assert [row["step"] for row in log] == [1, 2]


def test_a_save_and_a_restore_outlast_tensorstores_own_patience(cloud, monkeypatch):
    for delay in ("initial_delay", "max_delay"):
        monkeypatch.setitem(_arrays._RETRIES, delay, "1ms")
    saved(FOLDER, 1)
    cloud.fault = failing(503, 100, "ocdbt.process_0/d/")  # it would give up after 32
    saved(FOLDER, 2)
    assert cloud.fault.left == 0
    cloud.fault = failing("lose", 2, "DELETE")
    assert saved(FOLDER, 3, keep=1).steps() == [3]
    cloud.fault = failing(503, 100, "ocdbt.process_0/d/")
    assert newest(FOLDER) == 3
    assert cloud.fault.left == 0


def test_a_removal_that_fails_does_not_stop_the_run_and_is_made_up_for(cloud, caplog):
    cloud.fault = failing(403, 1, "DELETE /storage/v1/b/bucket/o/checkpoints/1/params/d/")
    checkpoints = saved(FOLDER, 1, 2, keep=1)
    assert checkpoints.steps() == [2]
    assert "The next start tries again" in caplog.text
    checkpoints.tidy()
    assert {name.split("/")[1] for name in cloud.objects} == {"2"}


def test_a_save_downloads_no_weights_and_a_resume_downloads_them_once(cloud):
    saved(FOLDER, 1)
    assert sum(size for _, size in cloud.downloads) < 0.1 * SIZE * 4
    assert newest(FOLDER) == 1
    assert 0.8 * SIZE * 4 < sum(size for _, size in cloud.downloads) < 1.1 * SIZE * 4


def test_damage_to_any_object_falls_back_to_the_checkpoint_before(cloud):
    saved(FOLDER, 1, 2)
    files = {name: content for name, content in cloud.objects.items() if name.startswith("checkpoints/2/")}
    assert len(files) > 3
    for name, whole in files.items():
        for content in (bytes([whole[0] ^ 1]) + whole[1:], whole[:-2], None):
            cloud.objects.pop(name) if content is None else cloud.put(name, content)
            assert Checkpoints(locate(FOLDER)).open().manifest.step == 1
        cloud.put(name, whole)
    assert newest(FOLDER) == 2


def test_a_checkpoint_is_still_checked_after_a_copy_to_or_from_a_bucket(cloud, tmp_path):
    saved(FOLDER, 1, 2)
    saved(tmp_path / "uploaded", 1, 2)
    for name, content in cloud.objects.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    for expected in (2, 1):
        cloud.put_folder(tmp_path / "uploaded", "uploaded")
        assert newest(tmp_path / "checkpoints") == newest("gs://bucket/uploaded") == expected
        for folder in ("checkpoints", "uploaded"):
            flip_byte(max((tmp_path / folder / "2").rglob("*"), key=lambda path: path.stat().st_size))


@pytest.mark.full
def test_a_run_on_a_buckets_model_and_data_outlasts_outages_resumes_and_exports(cloud, tmp_path):
    rows = quickstart.problems("train", 16)
    cloud.put("train.jsonl", "".join(json.dumps(row) + "\n" for row in rows).encode())
    cloud.put_folder(quickstart.MODEL, "model")
    keys = {"data__eval": None, "checkpoint__every": 1, "max_idle_steps": 0}
    expected = gfcr.train(small_config(steps=3, data__train=rows, **keys), tmp_path / "run")

    looks = itertools.count()
    cloud.fault = lambda method, url: 503 if ".lock" in url and next(looks) % 40 >= 20 else None
    keys |= {"model": "gs://bucket/model", "data__train": "gs://bucket/train.jsonl"}
    for steps in (2, 3):
        found = gfcr.train(small_config(steps=steps, **keys), "gs://bucket/run")
    assert next(looks) > 40
    assert [(row["step"], row["loss"]) for row in found] == [(row["step"], row["loss"]) for row in expected]
    exports = []
    for workdir in (tmp_path / "run", "gs://bucket/run"):
        gfcr.export(workdir, out := tmp_path / f"export{len(exports)}")
        exports.append({path.name: path.read_bytes() for path in out.iterdir()})
    assert exports[0] == exports[1]


@pytest.mark.full
def test_two_processes_share_a_new_folder_in_an_empty_bucket(cloud):
    command = [sys.executable, "-m", "gfcr_jax", "launch", "local", "quickstart", "--processes=2"]
    command += ["--workdir=gs://bucket/run", "--config.data.eval=None"]
    for steps in (1, 2):
        subprocess.run([*command, f"--config.steps={steps}"], cwd=Path(__file__).parents[2], check=True)
    assert [row["step"] for row in RunFolder("gs://bucket/run").metrics] == [1, 2]
    assert Checkpoints(locate("gs://bucket/run/checkpoints")).open().manifest.step == 2


def test_an_export_to_a_bucket_is_refused(tmp_path):
    with pytest.raises(UserError, match="Export to a local folder"):
        gfcr.export(tmp_path, "gs://bucket/model")
