"""The towers against transformers itself."""

import json
import time

import numpy as np
import pytest
from safetensors import safe_open

from gfcr_jax import vision
from gfcr_jax.vision._patches import position_buckets
from tests.vision import towers

pytestmark = pytest.mark.torch

MOE = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 4}
HYBRID = {"layer_types": ["full_attention"]}
ROPE = {"rope_parameters": {"rope_type": "axial", "rope_theta": 30.0}}
THREE_BY_THREE = {"spatial_merge_size": 3, "temporal_patch_size": 1, "hidden_act": "gelu"}
# Beyond the stored cases. `full` has those that repeat another's maths under a new name.
CASES = [
    pytest.param(towers.settings_of("smolvlm", towers.SMOLVLM), [(5, 5)] * 2, id="smolvlm"),
    pytest.param(
        towers.settings_of("qwen2_5_vl", towers.QWEN2_5 | THREE_BY_THREE | ROPE | {"window_size": 20}),
        [(4, 5), (7, 3)],
        id="qwen2_5_vl",
    ),
    pytest.param(towers.settings_of("qwen3_5", towers.QWEN3 | ROPE, HYBRID), [(3, 2), (1, 5)], id="qwen3_5"),
    *(
        pytest.param(settings, [(3, 2), (1, 5)], id=settings["model_type"], marks=pytest.mark.full)
        for settings in (
            towers.settings_of("qwen3_vl", towers.QWEN3 | THREE_BY_THREE),
            towers.settings_of("qwen3_vl_moe", towers.QWEN3, MOE),
            towers.settings_of("qwen3_5_moe", towers.QWEN3, MOE | HYBRID),
        )
    ),
]


@pytest.fixture(scope="module")
def reference():
    pytest.importorskip("torch")
    from tests.vision import make_fixtures

    return make_fixtures


def load_tower(folder, dtype=np.float32):
    config = vision.parse_tower(json.loads((folder / "config.json").read_text()))
    with safe_open(folder / "model.safetensors", "flax") as file:
        names = {vision.tower_name(name): name for name in file.keys()}  # noqa: SIM118
        tensors = {name: file.get_tensor(stored) for name, stored in names.items() if name}
    assert {name: tensor.shape for name, tensor in tensors.items()} == vision.tower_shapes(config)
    return vision.Tower(config, lambda name: tensors[name].astype(dtype))


@pytest.mark.parametrize(("settings", "grids"), CASES)
def test_a_saved_model_gives_the_same_features_and_positions(reference, tmp_path, settings, grids):
    model = reference.reference_model(settings)
    model.save_pretrained(tmp_path)
    tower = load_tower(tmp_path)
    assert tower.config == vision.parse_tower(settings)
    store = towers.StandInStore(tower.config, grids, spare_pixels=2)
    images, cache = towers.images_of(store)

    features = images.features(tower, store.tokens())
    assert cache.errors == []
    np.testing.assert_allclose(features, reference.reference_features(model, store), atol=1e-4)
    if not tower.config.family.tiled:
        tokens = np.concatenate([[1], store.tokens(1), [2, 3], store.tokens(0), [4, 4]]).astype(np.int32)
        positions = images.rope_offsets(tokens) + np.arange(len(tokens))[:, None]
        np.testing.assert_array_equal(positions, reference.reference_positions(model, store, tokens))


@pytest.mark.parametrize("table_side", [26, 27, 32])  # Idefics3, the large SmolVLMs and the small ones
def test_every_size_of_tile_gets_the_same_position_buckets(reference, table_side):
    import torch
    from transformers.models.idefics3 import Idefics3VisionConfig
    from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionEmbeddings

    config = Idefics3VisionConfig(hidden_size=1, num_attention_heads=1, patch_size=1, image_size=table_side)
    embeddings = Idefics3VisionEmbeddings(config).requires_grad_(False)
    embeddings.patch_embedding.bias.zero_()
    embeddings.position_embedding.weight[:, 0] = torch.arange(table_side**2)
    for side in range(1, 2 * table_side + 1):
        ids = embeddings(torch.zeros(1, 3, side, side), torch.ones(1, side, side, dtype=torch.bool))
        assert position_buckets(side, table_side).tolist() == ids[0, :side, 0].tolist(), side


@pytest.mark.hub
@pytest.mark.full
@pytest.mark.parametrize("pixels", [512, 256])
def test_the_real_smolvlm_tower(reference, pixels):
    from pathlib import Path

    import huggingface_hub
    import torch
    import transformers

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    folder = Path(
        huggingface_hub.snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    )
    tower = load_tower(folder)
    store = towers.StandInStore(tower.config, [(pixels // 64, pixels // 64)] * 2)
    images, cache = towers.images_of(store)
    first = np.asarray(images.features(tower, store.tokens(0)))
    start = time.perf_counter()
    second = np.asarray(images.features(tower, store.tokens(1)))
    seconds = time.perf_counter() - start

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    expected = reference.reference_features(model, store)
    difference, largest = np.abs(np.concatenate([first, second]) - expected).max(), np.abs(expected).max()
    print(f"{pixels} pixels: {seconds:.2f} s a tile, {difference:.1e} apart on values up to {largest:.0f}")
    assert cache.errors == []
    assert difference < 1e-4 * largest
