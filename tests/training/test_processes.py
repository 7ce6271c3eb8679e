"""Two real processes, connected on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax import models, quickstart
from gfcr_jax.cli import main
from gfcr_jax.cluster._processes import shell_status
from gfcr_jax.cluster._statuses import LOST_PEER
from tests.checkpoint.support import logs, stored_bytes
from tests.support import small_config

ROOT = Path(__file__).parents[2]
CONFIG = str(Path(__file__).parent / "examples" / "two_processes.py")
GFCR = [sys.executable, "-m", "gfcr_jax"]
NO_EVAL = "--config.data.eval=None"  # one program fewer to compile, which is most of a run's time


def environment(tmp_path, fault):
    faults = {"FAULT": fault, "SCORED": str(tmp_path / "scored"), "SIGNALS": "SIGTERM"}
    return os.environ | faults | {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}


@pytest.fixture
def start(tmp_path):
    """Runs `gfcr train` in one process for each workdir, and returns their exit statuses and errors."""
    (tmp_path / "scored").mkdir()

    def run(*workdirs, fault="", flags=(), command=(*GFCR, "train", CONFIG, "--workdir")):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        env = environment(tmp_path, fault)
        if len(workdirs) > 1:
            env |= {"GFCR_PROCESSES": str(len(workdirs)), "GFCR_COORDINATOR": address}
        processes = [
            subprocess.Popen(
                [*command, str(workdir), *flags],
                env=env | ({"GFCR_PROCESS_ID": str(index)} if len(workdirs) > 1 else {}),
                cwd=ROOT,
                stderr=subprocess.PIPE,
                text=True,
            )
            for index, workdir in enumerate(workdirs)
        ]
        try:
            errors = [process.communicate(timeout=400)[1] for process in processes]
        finally:
            for process in processes:
                process.kill()
        return [process.returncode for process in processes], errors

    return run


def metrics(workdir):
    return list(map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines()))


def assert_same_steps(found, expected):
    for row, other in zip(found, expected, strict=True):
        assert (row["tokens/generated"], row["reward"]) == (other["tokens/generated"], other["reward"])
        assert row["grad_norm"] == pytest.approx(other["grad_norm"], rel=1e-3)


@pytest.mark.full
def test_two_processes_stop_together_and_one_goes_on_as_if_it_had_run_alone(start, tmp_path):
    run = tmp_path / "run"
    # Where APRIL pauses depends on the number of shards, and nothing in GRPO does.
    statuses, errors = start(run, run, fault="sigterm", flags=[NO_EVAL, "--config.pipeline=grpo"])
    assert statuses == [42, 42], errors
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["2"]
    assert len(list((tmp_path / "scored").iterdir())) == 2

    config = small_config(pipeline="grpo", steps=4, checkpoint__poll_every=2)
    assert_same_steps(gfcr.train(config, run), gfcr.train(config, tmp_path / "alone"))


@pytest.mark.full
def test_stop_together_relaunch_slowly_then_move_to_another_mesh(start, tmp_path):
    run = tmp_path / "run"
    statuses, errors = start(run, run, fault="sigterm")
    assert statuses == [42, 42], errors
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["2"]

    launch = [*GFCR, "launch", "local", CONFIG, "--workdir", str(run), "--config.steps=3", NO_EVAL]
    subprocess.run(launch, env=environment(tmp_path, "slow"), cwd=ROOT, check=True, timeout=400)
    shares = [
        {
            (step, prompt)
            for step, prompts, _ in map(json.loads, log.read_text().splitlines())
            if 0 < step < 3
            for prompt in prompts
        }
        for log in (tmp_path / "scored").iterdir()
    ]
    assert [len(share) >= 3 for share in shares] == [True, True]
    assert len(shares[0] | shares[1]) >= 8
    assert not shares[0] & shares[1]

    assert start(tmp_path / "unbroken", tmp_path / "unbroken", flags=["--config.steps=3", NO_EVAL])[0] == [
        0,
        0,
    ]
    assert stored_bytes(run) == stored_bytes(tmp_path / "unbroken")
    assert logs(run)[1] == logs(tmp_path / "unbroken")[1]

    # A checkpoint from two devices exports on one.
    assert main(["export", str(run), str(tmp_path / "model")]) == 0
    assert 0 < abs(models.load(tmp_path / "model").head() - models.load(quickstart.MODEL).head()).max() < 0.01

    statuses, (errors,) = start(run, flags=[NO_EVAL])
    assert statuses == [0]
    assert "Discarding" not in errors
    assert [row["step"] for row in metrics(run)] == [0, 1, 2, 3, 4]
    *_, before, last = metrics(run)
    spent = last["tokens/trained"] + last["tokens/no_gradient"] + last["tokens/dropped"]
    assert 0 < before["tokens/in_flight"] == spent + last["tokens/in_flight"] - last["tokens/generated"]


@pytest.mark.full
def test_a_reward_that_raises_in_one_process_stops_both(start, tmp_path):
    statuses, errors = start(tmp_path / "run", tmp_path / "run", fault="raise", flags=[NO_EVAL])
    assert all(statuses), errors
    assert "the verifier is down" in errors[1]
    assert (tmp_path / "run" / "checkpoints" / "1").is_dir()


@pytest.mark.full
def test_a_process_whose_peer_is_killed_exits_with_a_restartable_status(start, tmp_path):
    flags = [NO_EVAL, "--config.checkpoint.every=2"]
    statuses, errors = start(tmp_path / "run", tmp_path / "run", fault="killed", flags=flags)
    assert list(map(shell_status, statuses)) == [LOST_PEER, 137], errors
    assert "Another process of this job is gone" in errors[0]
    assert "Traceback" not in errors[0]
    assert stored_bytes(tmp_path / "run")["counters.step"] == np.int32(2).tobytes()


@pytest.mark.full
def test_a_sigterm_to_one_process_stops_both_while_they_compile(start, tmp_path):
    config = ROOT / "tests" / "checkpoint" / "examples" / "slow_compiler.py"
    statuses, errors = start(
        tmp_path / "run", tmp_path / "run", command=[*GFCR, "train", config, "--workdir"]
    )
    assert statuses == [42, 42], errors


@pytest.mark.slow
def test_a_disagreement_a_full_disk_or_damage_in_one_process_reaches_both(start, tmp_path):
    command = [sys.executable, "-m", "tests.training.examples.two_savers"]
    statuses, errors = start(tmp_path / "run", tmp_path / "run", command=command)
    assert statuses == [0, 0], errors


@pytest.mark.full
def test_workdirs_that_are_not_shared_are_refused(start, tmp_path):
    statuses, errors = start(tmp_path / "here", tmp_path / "there")
    assert all(statuses)
    assert "do not all see the same" in "".join(errors)
