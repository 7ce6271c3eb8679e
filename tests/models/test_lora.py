import jax
import numpy as np
import pytest
from flax import nnx

from gfcr_jax import models
from gfcr_jax.errors import UserError


def adapters(model):
    return dict(nnx.to_flat_state(nnx.state(model, nnx.LoRAParam)))


def test_new_adapters_change_nothing_and_leave_the_base_alone(tiny, tokens):
    base = tiny("llama_biases")
    adapted = models.add_lora(base, rank=2, alpha=4)
    np.testing.assert_allclose(adapted(tokens), base(tokens), atol=1e-5)
    assert len(adapters(adapted)) == 2 * 7 * base.config.num_layers
    assert not adapters(base)
    assert adapted.head() is base.head()


def test_trained_adapters_switch_off_and_merge(tiny, tokens, train, tmp_path):
    base = tiny("llama_biases")
    trained = train(models.add_lora(base, rank=2, alpha=6), nnx.LoRAParam, steps=2)
    logits = trained(tokens)
    assert np.abs(logits - base(tokens)).max() > 0.1

    reference = jax.jit(models.without_lora)(trained)
    np.testing.assert_array_equal(reference(tokens), base(tokens))
    assert models.without_lora(trained).head() is trained.head()
    assert adapters(trained)

    models.save(trained, tmp_path)
    np.testing.assert_allclose(models.load(tmp_path)(tokens), logits, atol=1e-4)


def test_targets_and_seed(tiny):
    first, again, other = (
        adapters(models.add_lora(tiny("llama_biases"), rank=2, alpha=4, targets=["v_proj"], seed=seed))
        for seed in (0, 0, 1)
    )
    assert {path[2] for path in first} == {"v_proj"}
    path = ("layers", 0, "v_proj", "adapter", "a")
    assert np.array_equal(first[path][...], again[path][...])
    assert not np.array_equal(first[path][...], other[path][...])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["q_proj", "query"]}, "'query'.*q_proj"),
        ({"targets": []}, "at least one"),
        ({"rank": 0}, "rank"),
        ({"alpha": 0}, "alpha"),
    ],
)
def test_bad_options_are_refused(options, message, tiny):
    with pytest.raises(UserError, match=message):
        models.add_lora(tiny("llama_biases"), **{"rank": 2, "alpha": 4} | options)


def test_adapters_do_not_stack(tiny):
    with pytest.raises(UserError, match="already has"):
        models.add_lora(models.add_lora(tiny("llama_biases"), rank=2, alpha=4), rank=2, alpha=4)
