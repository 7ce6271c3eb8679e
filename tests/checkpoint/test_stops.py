"""Whole runs that stop, are stopped or fail, and then resume."""

import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import gfcr_jax as gfcr
from gfcr_jax import quickstart
from gfcr_jax.training import _loop
from tests.checkpoint.examples import every_stage
from tests.checkpoint.support import (
    assert_same_run,
    files_limited_to,
    flip_byte,
    logs,
    saved_steps,
    stored_bytes,
)


def configured(**keys):
    config = every_stage.get_config()
    defaults = {"data__eval": None, "checkpoint__keep_best": 0, "checkpoint__every": 0, "log__groups": 4}
    config.update_from_flattened_dict({key.replace("__", "."): v for key, v in (defaults | keys).items()})
    return config


@pytest.fixture(autouse=True, scope="module")
def _keep_compiled_programs(tmp_path_factory):
    settings = {
        "jax_compilation_cache_dir": str(tmp_path_factory.mktemp("cache")),
        "jax_persistent_cache_min_compile_time_secs": 0.1,
    }
    before = {name: jax.config.values[name] for name in settings}
    for values in (settings, before):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        if values is settings:
            yield


@pytest.mark.full
def test_a_resume_at_the_end_of_an_epoch_trains_on(tmp_path):
    keys = {"pipeline": "grpo", "data__train": quickstart.problems("train", 8)}
    gfcr.train(configured(steps=4, **keys), tmp_path / "unbroken")
    assert gfcr.train(configured(steps=2, **keys), tmp_path / "broken")[-1]["prompts/epoch"] == 1
    gfcr.train(configured(steps=4, **keys), tmp_path / "broken")
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    assert {row["prompt_id"] for row in logs(tmp_path / "broken")[1] if row["step"] > 2} == set(range(8))


@pytest.mark.full
def test_restarts_a_full_disk_and_a_damaged_checkpoint_lose_nothing(tmp_path, caplog):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    gfcr.train(configured(steps=6), unbroken)
    assert gfcr.train(configured(steps=2), broken)[-1]["tokens/in_flight"] > 0
    with files_limited_to(2**18), pytest.raises(gfcr.UserError, match=r"File too large.*step 2 is kept"):
        gfcr.train(configured(steps=6, checkpoint__every=3), broken)
    assert [path.name for path in (broken / "checkpoints").iterdir()] == ["2"]
    assert gfcr.train(configured(steps=5, checkpoint__every=4), broken)[3]["tokens/in_flight"] > 0
    flip_byte(max((broken / "checkpoints" / "5").rglob("*"), key=lambda path: path.stat().st_size))
    gfcr.train(configured(steps=6), broken)
    assert "Falling back to step 4" in caplog.text
    assert (broken / "checkpoints" / "5.damaged").is_dir()
    assert_same_run(broken, unbroken)

    with caplog.at_level(logging.WARNING):
        rows = gfcr.train(configured(steps=8, pipeline="april", batch__groups=2), broken)
    assert "the state of vade, which has left the pipeline" in caplog.text
    assert [row["step"] for row in rows] == list(range(1, 9))
    fresh = [row["id"] for row in logs(broken)[1] if row["replayed_from_step"] is None]
    assert len(set(fresh)) == len(fresh)


@pytest.mark.full
def test_signals_and_failures_in_steps_and_evaluations_lose_nothing(tmp_path, monkeypatch, ctrl_c):
    monkeypatch.setattr(_loop, "_CHEAP_COPY_BYTES", 0)
    monkeypatch.setattr(_loop, "_LONG_STEP_SECONDS", 0)
    held_out = {"a": quickstart.problems("eval", 8), "b": quickstart.problems("eval", 8)}
    faults, hosts = {}, []

    def strike(moment):
        fault = faults.pop(moment, None)
        if isinstance(fault, Exception):
            raise fault
        if fault:
            os.kill(os.getpid(), fault)
            assert hosts[-1].interrupt.wait(30)
        return 0

    def before_decoding(state, pool, context):
        hosts.append(context.host)
        call = context.host.call
        zero, _ = call(
            lambda rows, step: strike(f"step {step}"), np.int32(0), jnp.ones(1, bool), context.step
        )
        return state, pool.replace(budget=pool.budget + zero), {}

    def reward(completions, prompts, answer, trainer_state, **columns):
        kind = "evaluation" if prompts[0] == held_out["a"][0]["prompt"] else "reward"
        strike(f"{kind} {trainer_state.global_step}")
        return quickstart.reward(completions, answer)

    def pipeline(config):
        trap = gfcr.Transform(name="trap", phase="select", apply=before_decoding)
        return gfcr.chain(trap, every_stage.pipeline(config))

    keys = {"data__eval": held_out, "eval__every": 2, "checkpoint__poll_every": 1}
    config, broken = configured(steps=8, pipeline=pipeline, reward=reward, **keys), tmp_path / "broken"
    gfcr.train(config, tmp_path / "unbroken")
    faults |= {"step 3": signal.SIGTERM, "evaluation 6": signal.SIGINT, "reward 8": KeyError("gold")}
    for error, message, saved in (
        (SystemExit, "42", 2),
        (KeyboardInterrupt, None, 6),
        (gfcr.UserError, "gold", 7),
    ):
        with pytest.raises(error, match=message):
            gfcr.train(config, broken)
        last = logs(broken)[0][-1]
        assert (saved_steps(broken)[-1], last["step"], "eval/accuracy" in last) == (saved, saved, saved == 2)
    gfcr.train(config, broken)
    assert_same_run(broken, tmp_path / "unbroken")


@pytest.mark.full
def test_a_non_finite_gradient_is_skipped_and_counted_and_stops_the_run_if_it_persists(tmp_path):
    def poison(state, pool, context):
        bad = (context.step == 2) | (context.step > 3)
        return state, pool.add_advantage(jnp.where(bad, jnp.nan, 0.1)), {}

    def pipeline(config):
        parts = (
            gfcr.recipes.grpo(config).chain,
            gfcr.Transform(name="poison", phase="advantage", apply=poison),
        )
        return gfcr.chain(*parts)

    gfcr.train(configured(pipeline=pipeline, steps=3, max_idle_steps=2), tmp_path)
    healthy = stored_bytes(tmp_path)
    with pytest.raises(gfcr.UserError, match=r"step 5.*gradient was not finite"):
        gfcr.train(configured(pipeline=pipeline, steps=9, max_idle_steps=2), tmp_path)
    assert [row["updates/non_finite"] for row in logs(tmp_path)[0]] == [0, 1, 0, 1, 1]
    assert saved_steps(tmp_path) == [3, 5]
    for path, found in stored_bytes(tmp_path).items():
        if path.startswith(("params", "optimizer")):
            assert found == healthy[path]
            assert np.isfinite(np.frombuffer(found, np.float32)).all()


@pytest.mark.full
@pytest.mark.parametrize(("signals", "status"), [("SIGTERM", 42), ("SIGINT", 130), ("SIGINT SIGINT", 130)])
def test_the_command_does_not_wait_for_the_compiler(tmp_path, ctrl_c, signals, status):
    config = Path(__file__).parent / "examples" / "slow_compiler.py"
    command = [sys.executable, "-m", "gfcr_jax", "train", str(config), "--workdir", str(tmp_path)]
    environment = os.environ | {"SIGNALS": signals}
    done = subprocess.run(command, env=environment, cwd=config.parents[3], capture_output=True, timeout=200)
    assert done.returncode == status, done.stderr
    assert (b"no step unsaved" in done.stderr) == (" " not in signals)
