"""What the towers compute, against transformers' stored results, and how they are read and held."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from gfcr_jax import vision
from gfcr_jax.errors import UserError
from gfcr_jax.vision import _attention
from gfcr_jax.vision._encoder import encode
from tests.vision import towers

EXPECTED = np.load(towers.FIXTURES / "expected.npz")


@pytest.mark.parametrize("case", towers.CASES)
def test_features_are_those_of_transformers(case):
    tower, store = towers.random_tower(towers.CASES[case][0]), towers.store_for(case)
    images, cache = towers.images_of(store)
    features = images.features(tower, store.tokens())
    assert cache.errors == []
    np.testing.assert_allclose(features, EXPECTED[case], atol=1e-4)


def test_positions_are_those_of_transformers():
    store = towers.store_for("qwen3_vl")
    images, _ = towers.images_of(store)
    prompt = towers.mixed_prompt(store)
    tokens = np.stack([prompt, np.ones_like(prompt)])
    offsets = np.asarray(jax.jit(vision.Images.rope_offsets)(images, tokens))
    assert offsets.dtype == np.int32
    np.testing.assert_array_equal(offsets[0] + np.arange(len(prompt))[:, None], EXPECTED["positions"])
    assert not offsets[1].any()


def test_attention_in_blocks_equals_attention_at_once(monkeypatch):
    q, k, v = np.random.default_rng(0).normal(size=(3, 21, 2, 4)).astype(np.float32)

    def attend():
        return jax.jit(lambda: _attention.full_attention(q, k, v, np.arange(21) < 18))()

    at_once = attend()
    monkeypatch.setattr(_attention, "_MAX_SCORES", 1)
    np.testing.assert_allclose(attend(), at_once, atol=1e-6)


def traced_encoder(settings, tokens):
    tower = nnx.eval_shape(lambda: towers.random_tower(settings))
    config = tower.config
    patches = jax.ShapeDtypeStruct((tokens * config.patches_per_token, config.patch_features), np.float32)
    return encode.trace(config, jax.eval_shape(vision.Tower.stacked, tower), patches, np.ones(2, np.int32))


def test_a_large_image_needs_far_less_memory_than_its_scores():
    program = traced_encoder(towers.CASES["qwen2_5_vl"][0], tokens=8192).lower().compile()
    assert program.memory_analysis().temp_size_in_bytes < (2 * 32_768**2 * 4) / 16


def test_the_program_does_not_grow_with_depth():
    shallow, deep = (
        traced_encoder(towers.settings_of("qwen3_vl", towers.QWEN3 | {"depth": depth}), 4).lower().as_text()
        for depth in (3, 9)
    )
    assert shallow.count("\n") == deep.count("\n")


def test_a_tower_keeps_its_tensors_and_has_no_parameters():
    config = vision.parse_tower(towers.CASES["qwen3_vl"][0])
    given = {name: np.zeros(shape, np.float16) for name, shape in vision.tower_shapes(config).items()}
    tower = vision.Tower(config, given.__getitem__)
    graph, state = nnx.split(tower)
    nnx.replace_by_pure_dict(state, nnx.to_pure_dict(state))
    tensors = nnx.merge(graph, state).tensors()

    assert all(tensors[name].get_value() is tensor for name, tensor in given.items())
    assert sum(tensor.size for tensor in given.values()) == config.weight_count
    assert not jax.tree.leaves(nnx.state(tower, nnx.Param))
    assert jax.tree.map(lambda x: x.astype(jnp.bfloat16), tower).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    "line", (towers.FIXTURES / "default_configs.jsonl").read_text().splitlines(), ids=len
)
def test_missing_keys_get_the_defaults_of_transformers(line):
    settings = json.loads(line)
    config = vision.parse_tower({"model_type": settings["model_type"]})
    assert config == vision.parse_tower(settings)
    assert {vision.TowerConfig(**json.loads(json.dumps(dataclasses.asdict(config))))} == {config}


@pytest.mark.parametrize(
    ("model_type", "change"),
    [
        ("idefics3", {"hidden_act": "relu"}),
        ("idefics3", {"patch_size": [2, 4]}),
        ("idefics3", {"image_size": 8}),
        ("idefics3", {"layer_norm_eps": None}),
        ("qwen2_5_vl", {"window_size": 14}),
        ("qwen2_5_vl", {"fullatt_block_indexes": "7|15"}),
        ("qwen2_5_vl", {"rope_parameters": {"rope_type": "yarn"}}),
        ("qwen3_vl", {"deepstack_visual_indexes": [5, 2]}),
        ("qwen3_vl", {"deepstack_visual_indexes": [27]}),
        ("qwen3_vl", {"head_dim": 64}),
        ("qwen3_5", {"hidden_size": 32}),
        ("qwen3_5", {"out_hidden_size": 64}),
    ],
)
def test_a_setting_that_is_not_supported_is_named(model_type, change):
    settings = {"model_type": model_type, "text_config": {"hidden_size": 3584}, "vision_config": change}
    with pytest.raises(UserError, match=next(iter(change))):
        vision.parse_tower(settings)


def test_other_models_have_no_tower():
    assert [vision.parse_tower({"model_type": kind}) for kind in ("llama", "gemma3", None)] == [None] * 3


def test_towers_read_alike_if_their_pixels_and_tokens_agree():
    def config(model_type, **changes):
        return vision.parse_tower({"model_type": model_type, "vision_config": changes})

    assert config("qwen3_vl").reads_like(config("qwen3_5_moe", depth=2, out_hidden_size=8))
    assert config("idefics3").reads_like(config("smolvlm"))
    assert not config("qwen3_vl").reads_like(config("qwen3_vl", spatial_merge_size=1))
    assert not config("qwen3_vl").reads_like(config("qwen2_5_vl"))


def test_each_spelling_of_a_tensor_has_one_name():
    prefixes = ("", "model.", "model.language_model.")
    assert {vision.tower_name(f"{prefix}visual.blocks.0.x") for prefix in prefixes} == {"visual.blocks.0.x"}
    assert vision.tower_name("model.connector.x") == "connector.x"
    others = (
        "model.language_model.norm.weight",
        "model.text_model.norm.weight",
        "vision_tower.vision_model.x",
    )
    assert not any(map(vision.tower_name, others))
