import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfcr_jax as gfcr
from gfcr_jax.control._regression import Regression
from gfcr_jax.testing import ScriptedRun
from tests.support import coin, packed_forward, table, tiny_model


def test_the_online_fit_equals_weighted_ridge_regression_on_all_examples():
    rng = np.random.default_rng(0)
    x = 30 + rng.normal(size=(6, 10, 5)) * [1, 2, 0.1, 5, 1]
    y = x @ rng.normal(size=(5, 2)) + rng.normal(size=(6, 10, 2))
    used = rng.random((6, 10)) < 0.7
    fit = jax.jit(lambda model, *batch: model.fitted(*batch, memory=20, prior=3))
    model = Regression.empty(5, 2)
    for batch in zip(np.where(used[..., None], x, np.nan), y, used, strict=True):
        model = fit(model, *batch)

    later = used.sum() - used.sum(axis=1).cumsum()
    weight = (np.exp(-later / 20)[:, None] * used).reshape(-1, 1)
    x, y = x.reshape(-1, 5), y.reshape(-1, 2)
    mean_x, mean_y = ((weight * each).sum(axis=0) / weight.sum() for each in (x, y))
    scatter = (weight * (x - mean_x)).T @ (x - mean_x)
    penalty = 3 * np.diag(np.diag(scatter)) / weight.sum()
    slopes = np.linalg.solve(scatter + penalty, (weight * (x - mean_x)).T @ (y - mean_y))
    np.testing.assert_allclose(model.predict(x), mean_y + (x - mean_x) @ slopes, atol=2e-2)


def test_a_fit_to_nothing_predicts_zero():
    model = Regression.empty(3, 1).fitted(
        jnp.ones((2, 3)), jnp.ones((2, 1)), jnp.zeros(2, bool), memory=9, prior=1
    )
    assert model.predict(jnp.ones((1, 3))).tolist() == [[0]]


@pytest.mark.slow
def test_a_prompts_embedding_is_the_last_hidden_state_of_that_prompt_alone():
    model, prompts = tiny_model(), [[1, 2, 3, 4, 5, 6, 7], [8], [3, 3, 9], [2, 1, 2, 1, 2, 1]]
    ids, wanted = jnp.array([3, 1, 0, 2, 0]), jnp.array([True, True, True, False, True])
    states = jax.jit(packed_forward(8).after_prompts)(model, table(prompts), ids, wanted)
    for state, index, is_wanted in zip(states, ids, wanted, strict=True):
        logits = model(jnp.array([prompts[index]]))[0, -1]
        np.testing.assert_allclose(model.logits(state[None])[0], logits * is_wanted, atol=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("generator", [gfcr.generate.sync, gfcr.generate.april])
def test_within_one_epoch_it_prefers_open_prompts_explores_and_reports_its_calibration(generator):
    run = ScriptedRun(
        gfcr.control.predict_mixed(6, explore=0.25),
        generator(),
        outcomes=coin(lambda prompt: jnp.where(prompt & 4, 0.5, 1)),
        lengths=lambda pool, step: 1 + pool.id % 8,
        prompts=6000,
        groups=8,
        group_size=8,
    )
    batches, steps = zip(*(run.step() for _ in range(70)), strict=True)
    chosen = np.concatenate([batch.prompt_id for batch in batches])
    assert len(set(chosen.tolist())) == len(chosen)
    # Half of the explored quarter are solved prompts.
    assert np.mean(chosen[-400:] & 4 > 0) == pytest.approx(0.875, abs=0.06)

    def mean(name):
        return np.mean(
            [each[f"predict_mixed/{name}"] for each in steps[30:] if "predict_mixed/error" in each]
        )

    assert mean("predicted") == pytest.approx(mean("observed"), abs=0.05)
    assert mean("error") < 0.3 * mean("constant_error")
    assert all(each["predict_mixed/probed_tokens"] == 2 * 6 * each["groups/admitted"] for each in steps)
