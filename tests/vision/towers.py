"""Tiny random towers with awkward settings, and a stand-in for the image store."""

import math
import zlib
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from gfcr_jax import vision
from gfcr_jax.data import FIRST_IMAGE_TOKEN

FIXTURES = Path(__file__).parent / "fixtures"
MODEL_TYPES = ("idefics3", "smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")

TEXT = {
    "vocab_size": 32,
    "hidden_size": 12,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 12,
    "pad_token_id": None,
}
SMOLVLM = {
    "hidden_size": 12,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 30,
    "patch_size": 3,
    "layer_norm_eps": 0.01,
}
QWEN = {
    "hidden_size": 16,
    "intermediate_size": 20,
    "depth": 3,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 12,
}
QWEN2_5 = QWEN | {"window_size": 8, "fullatt_block_indexes": [1]}
QWEN3 = QWEN | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0, 2]}


def settings_of(model_type, vision_config, text=None, **outer):
    return {
        "model_type": model_type,
        "image_token_id": 5,
        "text_config": TEXT | (text or {}),
        "vision_config": vision_config,
        **outer,
    }


# Each has the settings and the pieces' grids. Windows are 2 x 2 tokens, and some pieces get padding.
CASES = {
    "idefics3": (settings_of("idefics3", SMOLVLM, scale_factor=3), [(2, 2)] * 3),
    "qwen2_5_vl": (settings_of("qwen2_5_vl", QWEN2_5), [(5, 7), (7, 5), (3, 11), (1, 31)]),
    "qwen3_vl": (settings_of("qwen3_vl", QWEN3), [(2, 3), (1, 1), (5, 4), (1, 5), (3, 6)]),
}


class StandInStore:
    """Random pixels. Pieces with the same entry in `contents` are the same picture."""

    placeholder_id = 5

    def __init__(self, config, grids, contents=None, spare_pixels=0):
        self.config, self.spare_pixels = config, spare_pixels
        self.grids = np.array(grids, np.int32).reshape(-1, 2)
        self.offsets = np.cumsum([0, *self.grids.prod(axis=1)], dtype=np.int64)
        self.contents = contents or range(len(grids))
        self.reads = []

    def key(self, piece):
        return f"{self.contents[piece]} {self.grids[piece]}".encode()

    def pixels(self, piece):
        self.reads.append(piece)
        config, (rows, columns) = self.config, self.grids[piece] * self.config.merge_size
        side = rows * config.patch_size + self.spare_pixels
        shape = (3, side, side) if config.family.tiled else (rows * columns, config.patch_features)
        return np.random.RandomState(self.contents[piece]).normal(size=shape).astype(np.float32)

    def tokens(self, *pieces):
        spans = [range(*self.offsets[piece : piece + 2]) for piece in pieces or range(len(self.grids))]
        return FIRST_IMAGE_TOKEN + np.concatenate(spans).astype(np.int32)


def random_tensor(name, shape):
    """The same for the same name, so the fixtures need not hold weights."""
    values = np.random.RandomState(zlib.crc32(name.encode())).normal(size=shape).astype(np.float32)
    if len(shape) > 1:
        return values / np.float32(math.sqrt(math.prod(shape[1:])))
    return 0.3 * values + name.endswith("weight")


def random_tower(settings, dtype=jnp.float32):
    config = vision.parse_tower(settings)
    shapes = vision.tower_shapes(config)
    return vision.Tower(config, lambda name: jnp.asarray(random_tensor(name, shapes[name]).astype(dtype)))


def store_for(case):
    settings, grids = CASES[case]
    return StandInStore(vision.parse_tower(settings), grids)


def images_of(store, max_bytes=2**30):
    cache = vision.FeatureCache(max_bytes, [])
    return vision.Images.of(store, cache), cache


def mixed_prompt(store):
    """Starts with an image, and has a wide one, a tall one and a repeat."""
    parts = store.tokens(3), [1, 2], store.tokens(2), [3], store.tokens(1), [4], store.tokens(3), [6, 7, 0, 0]
    return np.concatenate(parts).astype(np.int32)
