"""A tiny model of any family, and a task that it can learn from random weights in a few dozen steps."""

import dataclasses

import numpy as np
from flax import nnx
from PIL import Image

from gfcr_jax import models
from gfcr_jax.quickstart.pretraining import save_tokenizer
from tests.families.pictures import FIXTURES, IMAGE_TYPES

TEXT_FIXTURES = FIXTURES.parents[1] / "models" / "fixtures"
TEXT_FAMILIES = ["granite", "granitemoe", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "smollm3", "olmo3", "phi3"]
EVERY_FAMILY = [*TEXT_FAMILIES, *(f"images-{name}" for name in IMAGE_TYPES)]


def write_model(family, folder):
    """The fixture's architecture, with the usual initial weights in its language model."""
    if family in TEXT_FAMILIES:
        config = dataclasses.replace(models.read_config(TEXT_FIXTURES / family), vocab_size=8)
        models.save(models.Decoder(config), folder)
        save_tokenizer(folder, {token: index for index, token in enumerate([*"abxy01=", "<eos>"])}, "<eos>")
    else:
        source = FIXTURES / family.removeprefix("images-")
        fixture = models.load(source)
        model = models.Decoder(fixture.config, nnx.Rngs(0))
        model.tower = fixture.tower
        models.save(model, folder, source=source)
    return str(folder)


def rows(family, count, seed):
    """The answer follows from the prompt's first letter, or from its picture's colour."""
    rng, found = np.random.default_rng(seed), []
    for index in range(count):
        if family in TEXT_FAMILIES:
            row = {"prompt": "xy"[index % 2] + f"{2 * (index // 2) + seed:b}="}
        else:
            pixels = rng.integers(60, size=(8, rng.choice([8, 12]), 3)) + 190 * np.eye(3)[2 * (index % 2)]
            row = {"prompt": "?", "image": Image.fromarray(pixels.astype(np.uint8))}
        found.append(row | {"answer": "ab"[index % 2]})
    return found


def right_letters(completions, answer, **columns):
    """Up to three of the right letter count for it, and the other counts against."""
    other = {"a": "b", "b": "a"}
    pairs = zip(completions, answer, strict=True)
    return [(min(text.count(gold), 3) - text.count(other[gold])) / 3 for text, gold in pairs]


def keys(family, folder, **changes):
    """For `small_config`."""
    return {
        "model": write_model(family, folder),
        "data__train": rows(family, 32, seed=0),
        "reward": right_letters,
        "pipeline": "april",
        "batch__groups": 8,
        "sampling__max_prompt_tokens": 64,
        "sampling__max_new_tokens": 10,
        "sampling.slots": 40,
        "optimizer.learning_rate": 5e-3,
    } | changes
