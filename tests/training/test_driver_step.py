import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax.cli._config_file import loaded_config
from gfcr_jax.errors import UserError
from gfcr_jax.step._collector import Collector
from gfcr_jax.step._learner import Extras
from gfcr_jax.step._policy import split_model
from gfcr_jax.step._program import Program, Sampler
from gfcr_jax.training._driver_step import DriverStep
from tests.support import Sampling, make_context, make_spec, small_config, tiny_model

PROMPTS = [[1 + i % 10, 1 + i // 2, 5][: 1 + i % 3] for i in range(12)]
BATCH = ("prompt_id", "id", "tokens", "length", "status", "version", "kv_version", "behaviour_logprobs")


class Shrinker:
    """A learner that is quick to compile: it changes every weight, and reports its batch."""

    optimizer = gfcr.Transform(name="no_optimizer")

    def first_extras(self, params, dtype):
        return Extras()

    def with_due_reference(self, extras, params, step, has_ended):
        return extras

    def learn(self, params, opt_state, policy, batch, prompts, version, extras):
        report = {f"batch/{name}": getattr(batch, name) for name in BATCH}
        return jax.tree.map(lambda weight: 0.97 * weight, params), opt_state, report | {"updates": 1}, extras


def april_in_a_loop():
    """APRIL, written with what a tool-turn transform uses: state, metrics and `decode` in a JAX loop."""

    def apply(calls, pool, context):
        def one_more_group(count, pool):
            return context.decode(pool, until_groups=count + 1)

        pool = jax.lax.fori_loop(0, context.spec.batch_groups - pool.ready.sum(), one_more_group, pool)
        return calls + 1, pool, {"draw": jax.random.uniform(context.key)}

    return dataclasses.replace(gfcr.generate.april(), init=lambda spec: 0, apply=apply)


class Run:
    def __init__(self, *parts):
        chain = gfcr.chain(*parts)
        spec = make_spec(chain, prompts=len(PROMPTS), tokens=16, prompt_tokens=3)
        self.rig = Sampling(
            PROMPTS, slots=6, model=tiny_model(num_layers=1), rows=spec.rows, needs=spec.needs
        )
        sampler = Sampler(
            spec=spec, host=make_context(spec).host, engine=self.rig.engine, forward=self.rig.forward
        )
        parts = sampler, Collector(chain, spec, temperature=0.9, max_groups=20), Shrinker()
        self.in_step, self.without_kv = (
            Program(*parts, keeps_kv=keeps) for keeps in (spec.needs.keep_kv, False)
        )
        self.policy, self.params = split_model(self.rig.model, dtype=jnp.float32, lora=None)

    def driver_trainer(self, run_ahead=0, devices=()):
        return DriverStep(self.without_kv, devices=list(devices), run_ahead=run_ahead)

    def steps(self, trainer, count):
        if isinstance(trainer, DriverStep):
            trainer.forget()
        state = getattr(trainer, "program", trainer).init(jax.tree.map(jnp.copy, self.params), 3)
        state = jax.device_put(state, jax.devices()[0])
        for _ in range(count):
            state, metrics = trainer.step(state, self.policy, self.rig.table)
            yield jax.device_get(metrics)


@pytest.fixture(scope="module")
def run():
    return Run(april_in_a_loop())


@pytest.fixture(scope="module")
def trainer(run):
    with contextlib.closing(run.driver_trainer()) as trainer:
        yield trainer


@pytest.mark.slow
def test_both_schedulers_give_the_same_batches_and_metrics(run, trainer):
    trainer.run_ahead = 0
    for found, expected in zip(run.steps(trainer, 5), run.steps(run.in_step, 5), strict=True):
        assert found.keys() == expected.keys()
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], atol=1e-5, err_msg=name)
    assert (found["batch/kv_version"] < 4).any()


@pytest.mark.slow
@pytest.mark.parametrize("bound", [1, 3])
def test_run_ahead_stays_within_its_bound_and_loses_no_token(run, trainer, bound):
    trainer.run_ahead, lags, balance, ahead = bound, set(), 0, 0
    for version, metrics in enumerate(run.steps(trainer, 8), start=1):
        lags.add(version - trainer.scheduler.version)
        newest = metrics["batch/version"].max()
        assert newest <= trainer.scheduler.version
        balance += metrics["tokens/generated"] - metrics["batch/length"].sum()
        assert balance == metrics["tokens/in_flight"]
        assert not metrics["decode/occupancy"] > 1
        ahead += sum(len(rollout.fresh) for rollout in trainer.scheduler._rollouts.values())
    assert lags == set(range(1, bound + 1))
    assert ahead > 0


@pytest.mark.slow
def test_every_piece_compiles_once(run, trainer):
    list(run.steps(trainer, 4))
    engine = trainer.scheduler.drivers[0].engine
    pieces = trainer._jit_begin, trainer._jit_open, trainer._jit_close, trainer._jit_end
    assert [piece._cache_size() for piece in (*pieces, engine._insert, engine._generate)] == [1] * 6


@pytest.mark.slow
def test_an_error_in_the_driver_comes_out_of_the_step_and_shuts_it_down(run, trainer):
    steps = run.steps(trainer, 4)
    next(steps)
    trainer.scheduler.drivers[0].engine.generate = lambda *args: 1 / 0
    with pytest.raises(ZeroDivisionError):
        list(steps)
    assert not [each for each in threading.enumerate() if each.name.endswith(("-0", "ahead_0"))]


def test_what_cannot_work_is_refused_by_name(run, monkeypatch):
    with pytest.raises(UserError, match=r"driver\.run_ahead is 1.*generate\.april"):
        Run(gfcr.generate.sync()).driver_trainer(run_ahead=1)
    with pytest.raises(UserError, match=r"driver\.devices is 7.*6 slot"):
        run.driver_trainer(devices=jax.devices()[:1] * 7)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(UserError, match="one process"):
        run.driver_trainer()


@pytest.mark.slow
def test_a_chain_that_never_decodes_is_refused():
    run = Run(gfcr.Transform(name="idle", phase="generate"))
    with pytest.raises(UserError, match=r"Add gfcr\.generate\.sync"):
        next(run.steps(run.driver_trainer(), 1))


@pytest.mark.full
def test_a_generator_may_score_and_no_other_phase_may_decode():
    def rescore(state, pool, context):
        pool = context.decode(pool)
        return (
            state,
            pool,
            {"gap": abs(context.score(pool, pool.length > 0)[0] - pool.behaviour_logprobs).max()},
        )

    run = Run(dataclasses.replace(gfcr.generate.sync(), apply=rescore))
    with contextlib.closing(run.driver_trainer()) as trainer:
        assert all(metrics["sync/gap"] < 1e-5 for metrics in run.steps(trainer, 2))
    run = Run(gfcr.generate.sync(), gfcr.Transform(name="late", apply=rescore))
    with pytest.raises(UserError, match="phase='generate'"):
        next(run.steps(run.driver_trainer(), 1))


@pytest.mark.full
def test_a_synchronous_run_through_the_driver_resumes_and_matches_the_jitted_one(tmp_path):
    expected = gfcr.train(small_config(), tmp_path / "in_step")
    gfcr.train(small_config(sampling__scheduler="driver", steps=2), tmp_path / "driver")
    found = gfcr.train(small_config(sampling__scheduler="driver"), tmp_path / "driver")
    for row, other in zip(found, expected, strict=True):
        assert row | {"step_time": 0, "time": 0} == pytest.approx(
            other | {"step_time": 0, "time": 0}, abs=1e-4
        )


@pytest.mark.full
def test_two_drivers_on_their_own_devices_run_ahead_of_a_sharded_learner(tmp_path):
    keys = (
        "pipeline=april sampling.scheduler=driver driver.devices=2 driver.run_ahead=1 steps=6 data.eval=None"
    )
    command = [sys.executable, "-m", "gfcr_jax", "train", "quickstart", "--workdir", str(tmp_path)]
    result = subprocess.run(
        command + [f"--config.{key}" for key in keys.split()],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4", "JAX_LOG_COMPILES": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    for piece in ("_begin", "_open", "_close", "_end"):
        assert result.stderr.count(f"Finished XLA compilation of jit({piece})") == 1
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [row["groups/trained"] for row in rows if row["step"]] == [8] * 6
    assert max(row.get("sampling/sampling_logp_difference/max", -1) for row in rows) == pytest.approx(
        0, abs=1e-4
    )


@pytest.mark.full
@pytest.mark.optimised
def test_april_learns_the_quickstart_through_the_driver(tmp_path):
    keys = ["--config.pipeline=april", "--config.sampling.scheduler=driver", "--config.steps=200"]
    with loaded_config("quickstart", keys) as config:
        accuracy = [row["eval/accuracy"] for row in gfcr.train(config, tmp_path) if "eval/accuracy" in row]
    print(accuracy)
    assert accuracy[-1] - accuracy[0] >= 0.3


@pytest.mark.full
def test_both_schedulers_overlap_tools_and_rewards_alike():
    class Echo:
        def reset(self, row):
            pass

        def step(self, action):
            return gfcr.environments.Reply("more", reward=len(action))

        def close(self):
            pass

    run = Run(
        gfcr.generate.interact(Echo, max_turns=2, collect=4),
        gfcr.control.stop_at_answer("never", every=2),
        gfcr.generate.april(),
        gfcr.filter.reward("environment", early=True),
    )
    with contextlib.closing(run.in_step.sampler.host), contextlib.closing(run.driver_trainer()) as trainer:
        in_step = list(run.steps(run.in_step, 3))
        for found, expected in zip(run.steps(trainer, 3), in_step, strict=True):
            # The engine's counters of KV may differ between the schedulers.
            for name in ["decode/steps", *(name for name in expected if not name.startswith("decode/"))]:
                np.testing.assert_allclose(found[name], expected[name], atol=1e-5, err_msg=name)
    for name in ("interact/overlapped_tokens", "rewards/scored_early"):
        assert sum(metrics[name] for metrics in in_step) > 0
