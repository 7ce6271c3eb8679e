"""The logged rate is the one applied, a resumed run takes it from its config, and it lasts the run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gfcr_jax as gfcr
from gfcr_jax.checkpoint._checkpoints import Checkpoints
from gfcr_jax.checkpoint._restore import _Item, _optimizer
from gfcr_jax.storage import locate
from gfcr_jax.training._learning_rate import applied_rate, check_schedule
from gfcr_jax.training._method import build_optimizer

WEIGHTS = {"w": np.zeros(1, np.float32)}
FALLING = optax.linear_schedule(0.8, 0.0, 8)
INJECTED = optax.inject_hyperparams(optax.sgd)


def config_with(steps=60, token_budget=None, **optimizer):
    config = gfcr.default_config()
    config.steps, config.token_budget = steps, token_budget
    config.optimizer.update({"algorithm": "sgd"} | optimizer)
    return config


def updates(count, state=None, **optimizer):
    """How far each update moves a weight whose gradient is -1, the logged rates, and the last state."""
    settings = config_with(**optimizer).optimizer
    subject, rate = build_optimizer(settings), applied_rate(settings)

    def update(state, _):
        moves, state = subject.update({"w": -jnp.ones(1)}, state, WEIGHTS, value=jnp.float32(1))
        logged = rate(state)
        return state, (moves["w"][0], logged and logged.value)

    state, (moves, rates) = jax.lax.scan(update, state or subject.init(WEIGHTS), length=count)
    return np.array(moves), rates, state


def accumulating(learning_rate):
    return optax.MultiSteps(optax.sgd(learning_rate), 2)


@pytest.mark.parametrize(
    "optimizer",
    [
        {"learning_rate": 0.5},
        {"learning_rate": FALLING},
        {"learning_rate": FALLING, "algorithm": lambda lr: optax.sgd(lr)},
        {"learning_rate": FALLING, "algorithm": INJECTED},
        {"learning_rate": 0.5, "algorithm": lambda lr: INJECTED(lr / 4)},
        {"algorithm": INJECTED(FALLING)},
        {"learning_rate": FALLING, "algorithm": accumulating},
        {
            "learning_rate": 0.5,
            "algorithm": lambda lr: optax.chain(optax.sgd(lr), optax.contrib.reduce_on_plateau(0.5, 2)),
        },
    ],
)
def test_the_logged_rate_is_how_far_sgd_moves(optimizer):
    moves, rates, _ = updates(6, warmup_updates=3, **optimizer)
    assert np.count_nonzero(moves) >= 3
    np.testing.assert_allclose(rates, np.where(moves, moves, np.nan), rtol=1e-6)


@pytest.mark.parametrize(
    "algorithm",
    [
        optax.sgd(0.5),
        lambda lr: optax.sgd(0.5),
        lambda lr: optax.sgd(10 * lr),
        lambda lr: optax.sgd(optax.cosine_decay_schedule(lr, 9)),
        lambda lr: optax.chain(optax.sgd(lr), optax.scale_by_schedule(FALLING)),
    ],
)
def test_a_rate_that_cannot_be_known_is_left_out(algorithm):
    assert updates(1, algorithm=algorithm)[1] is None


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"learning_rate": 0.5, "algorithm": INJECTED}, {"learning_rate": 0.01, "algorithm": INJECTED}),
        ({"learning_rate": 0.5, "algorithm": INJECTED}, {"learning_rate": FALLING, "algorithm": INJECTED}),
        ({"learning_rate": FALLING, "algorithm": INJECTED}, {"learning_rate": 1, "algorithm": INJECTED}),
        ({"algorithm": INJECTED(0.5)}, {"algorithm": INJECTED(0.01)}),
        (
            {"algorithm": functools.partial(optax.inject_hyperparams(optax.adam), eps=1e-8)},
            {"algorithm": functools.partial(optax.inject_hyperparams(optax.adam), eps=1.0)},
        ),
        ({"algorithm": accumulating}, {"learning_rate": FALLING, "algorithm": accumulating}),
    ],
)
def test_a_resumed_optimiser_goes_on_as_if_it_had_always_had_the_new_settings(tmp_path, before, after):
    checkpoints = Checkpoints(locate(tmp_path))
    checkpoints.save(4, {"optimizer": updates(4, warmup_updates=9, **before)[2]}, {})
    checkpoints.wait()
    fresh = jax.jit(build_optimizer(config_with(**after).optimizer).init)(WEIGHTS)
    state, discarded = _optimizer(_Item(checkpoints.open(), "optimizer", fresh))
    assert discarded == []
    expected = updates(6, warmup_updates=9, **after)[0][4:]
    np.testing.assert_allclose(updates(2, state, warmup_updates=9, **after)[0], expected, rtol=1e-5)


def cosine(length, **options):
    return optax.cosine_decay_schedule(1e-4, length, **options)


@pytest.mark.parametrize(
    "settings",
    [
        {"learning_rate": cosine(60)},
        {"learning_rate": cosine(60), "token_budget": 10**9},
        {"learning_rate": optax.linear_schedule(1e-4, 1e-12, 200)},
        {"learning_rate": optax.warmup_cosine_decay_schedule(0, 1e-4, 6, 60), "algorithm": INJECTED},
        {"learning_rate": cosine(60), "algorithm": accumulating},
        {"learning_rate": 1e-4, "algorithm": lambda lr: optax.adam(optax.linear_schedule(lr, 0, 60))},
        {"algorithm": optax.adamw(cosine(60))},
        {"algorithm": INJECTED(cosine(60))},
    ],
)
def test_a_schedule_that_runs_out_is_refused_with_the_runs_updates(settings):
    with pytest.raises(gfcr.UserError, match=r"takes 240 \(60 steps of 4\).*make it 240 long"):
        check_schedule(config_with(**settings), 4)


@pytest.mark.parametrize(
    "settings",
    [
        {"learning_rate": 0.0},
        {"learning_rate": optax.constant_schedule(0.0)},
        {"learning_rate": lambda count: 1e-4},
        {"learning_rate": cosine(240)},
        {"learning_rate": cosine(236)},
        {"learning_rate": cosine(60, alpha=0.1)},
        {"learning_rate": optax.join_schedules([cosine(100), cosine(900)], [240])},
        {"learning_rate": cosine(120), "algorithm": accumulating},
        {"learning_rate": cosine(60), "token_budget": 15 * 8 * 8 * 256, "steps": 10**9},
        {"algorithm": optax.adamw(cosine(240))},
        {"algorithm": optax.masked(optax.adam(cosine(240)), {"embedding": True})},
    ],
)
def test_a_rate_that_lasts_or_was_chosen_to_be_zero_is_accepted(settings, caplog):
    check_schedule(config_with(**settings), 4)
    assert not caplog.text


def test_a_resumed_run_is_judged_by_the_updates_that_it_has_taken():
    config = config_with(steps=120, learning_rate=cosine(60))
    with pytest.raises(gfcr.UserError, match=r"takes 120 \(60 so far, then 60 steps of 1\)"):
        check_schedule(config, 1, step=60, updates=60)
    check_schedule(config, 1, step=100, updates=40)  # most steps had no gradient
    check_schedule(config, 1, step=120, updates=120)  # it is only being opened
    config.steps = 62
    check_schedule(config, 1, step=60, updates=60)  # it was stopped just before its end
    with pytest.raises(gfcr.UserError, match="the last 2 would learn nothing"):
        check_schedule(config, 1, step=60, updates=60, is_extended=True)


@pytest.mark.parametrize(
    "settings",
    [{"warmup_updates": 500}, {"learning_rate": optax.warmup_cosine_decay_schedule(0, 1e-4, 500, 900)}],
)
def test_a_run_that_ends_while_it_warms_up_is_told_so(settings, caplog):
    check_schedule(config_with(**settings), 1)
    assert "still warming up after the run's 60 updates, at 12% of" in caplog.text
