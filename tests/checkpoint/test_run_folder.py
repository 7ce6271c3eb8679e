import dataclasses
import errno
import fcntl
import os
import subprocess
import sys

import pytest

from gfcr_jax import UserError
from gfcr_jax.checkpoint._run_folder import Identity, RunFolder
from tests.checkpoint.support import files_limited_to, lines

IDENTITY = Identity(
    model="m", model_fingerprint="a", model_traits={}, data_fingerprint="b", lora=None, seed=0
)
# What another run does to the lock, without the seconds that importing JAX takes.
HOLDER = """
import filelock, os, pathlib, sys
lock = filelock.FileLock(sys.argv[1])
lock.acquire(blocking=False)
pathlib.Path(sys.argv[1]).write_text("process 7 on elsewhere")
if os.fork() == 0:  # like a reward's worker, it outlives a kill
    print(flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("tail", [b"", b'{"step": 4, "rew', b'{"step": 2}', b"\0\0\xff\n"])
def test_a_cut_log_goes_on_with_no_step_doubled_and_no_half_line(tmp_path, storage, tail):
    log, path = RunFolder(tmp_path).rollouts, tmp_path / "rollouts.jsonl"
    log.cut(0)
    for step in (1, 2, 2, 3):
        log.add([{"step": step, "text": "a\u2028b\n"}])
    log.sync()
    path.write_bytes(path.read_bytes() + tail)
    log = RunFolder(tmp_path).rollouts
    log.cut(2)
    log.add([{"step": 3}])
    log.sync()
    assert [row["step"] for row in lines(path)] == [1, 2, 2, 3]
    assert list(log) == lines(path)


def test_a_bucket_gets_only_the_new_lines(tmp_path, bucket):
    log = RunFolder(tmp_path).metrics
    log.cut(0)
    for step in (1, 2):
        log.add([{"step": step}])
        log.sync()
    assert lines(tmp_path / ".metrics.jsonl.tail") == [{"step": 2}]


def test_a_full_disk_leaves_no_half_line(tmp_path):
    log = RunFolder(tmp_path).metrics
    log.cut(0)
    log.add([{"step": 1}])
    with files_limited_to(2**20), pytest.raises(UserError, match=r"metrics\.jsonl: File too large. Free"):
        log.add([{"step": 2, "text": "x" * 2**21}])
    assert lines(tmp_path / "metrics.jsonl") == [{"step": 1}]


def test_two_runs_cannot_share_a_folder_and_a_kill_frees_it(tmp_path):
    command = [sys.executable, "-c", HOLDER, str(tmp_path / ".lock")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(UserError, match="in use by a run in process 7"), RunFolder(tmp_path).held():
            pass
        other.kill()
        other.wait()
        folder = RunFolder(tmp_path)
        with folder.held():
            folder.begin(IDENTITY)
            folder.check_still_held()
            with pytest.raises(UserError, match=f"in process {os.getpid()} "), RunFolder(tmp_path).held():
                pass
            assert b"Timeout" in subprocess.run(command, input=b"", capture_output=True).stderr
    assert subprocess.run(command, input=b"", capture_output=True).returncode == 0


def test_a_profile_that_the_user_put_in_the_workdir_is_not_overwritten(tmp_path):
    (tmp_path / "profile.jsonl").write_text("")
    with pytest.raises(UserError, match=r"would overwrite: profile\.jsonl"), RunFolder(tmp_path).held():
        pass


@pytest.mark.parametrize("failure", ["bucket", errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_locks_the_earlier_run_gives_way(tmp_path, monkeypatch, request, failure):
    def flock(*_):
        raise OSError(failure, os.strerror(failure))

    if failure == "bucket":
        request.getfixturevalue("bucket")
    else:
        monkeypatch.setattr(fcntl, "flock", flock)
    folder = RunFolder(tmp_path)
    with folder.held():
        folder.begin(IDENTITY)
        folder.check_still_held()
        (tmp_path / ".lock").write_text("process 7 on elsewhere")
        with pytest.raises(UserError, match="process 7 on elsewhere, has taken over"):
            folder.check_still_held()


def test_a_model_trait_that_a_later_release_adds_does_not_refuse_an_earlier_run(tmp_path):
    folder = RunFolder(tmp_path)
    with folder.held():
        folder.begin(dataclasses.replace(IDENTITY, model_traits={"rope": {"old": 1}}))
    folder.check_same_run(
        dataclasses.replace(IDENTITY, model_traits={"rope": {"old": 1, "new": 3}, "new": 3})
    )
    with pytest.raises(UserError, match=r"began: rope\.old, from 1 to 2\. "):
        folder.check_same_run(dataclasses.replace(IDENTITY, model_traits={"rope": {"old": 2}}))


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format_version": 99}', "Upgrade"), ('{"format_version": 1}', "is damaged"), ("{", "is damaged")],
)
def test_an_unreadable_run_json_is_refused(tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(UserError, match=message):
        RunFolder(tmp_path).read_identity()
