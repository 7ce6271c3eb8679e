"""Rebuilds `fixtures/`: tiny image models written by transformers, with the log-probs that it gives.

Run `python -m tests.families.make_fixtures`. It needs torch and transformers 5.
"""

import copy
import shutil

import numpy as np
import torch
import transformers

from gfcr_jax import data
from tests.families.pictures import FIXTURES, IMAGE_TYPES, REPLY, ROWS
from tests.image_support import write_image_tokenizer
from tests.models.make_fixtures import DELTA, EXPERTS, NO_IDS, SIZES, randomised

TEXT = SIZES | NO_IDS | {"vocab_size": 72, "num_hidden_layers": 3}
TOWER = {"hidden_size": 16, "intermediate_size": 12, "patch_size": 2}
QWEN_TOWER = TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 16}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 25}
AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [2, 1, 1]}}
SMOL = {
    "text_config": TEXT | {"model_type": "llama"},
    "vision_config": TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8},
}
QWEN3 = {"text_config": TEXT | AXES, "vision_config": QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}}
SETTINGS = {
    "idefics3": SMOL,
    "smolvlm": SMOL,
    "qwen2_5_vl": {
        "text_config": TEXT | AXES | {"num_attention_heads": 2},
        "vision_config": QWEN_TOWER | {"window_size": 8, "fullatt_block_indexes": [1]},
        "tie_word_embeddings": True,
    },
    "qwen3_vl": QWEN3,
    "qwen3_vl_moe": QWEN3 | {"text_config": TEXT | AXES | EXPERTS},
    "qwen3_5": {"text_config": TEXT | DELTA | {"full_attention_interval": 3}, "vision_config": QWEN3_TOWER},
    "qwen3_5_moe": {
        "text_config": TEXT
        | DELTA
        | EXPERTS
        | {"full_attention_interval": 3, "shared_expert_intermediate_size": 8},
        "vision_config": QWEN3_TOWER,
    },
}


def reply_logprobs(folder, rows=ROWS, reply=REPLY, **options):
    """[rows, reply] From transformers. tests/data compares these ids and pixels with its processors."""
    model, info = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    prompts = data.load_prompts(rows, data.load_tokenizer(str(folder), **options), max_prompt_tokens=4096)
    store, found = prompts.images, []
    for ids in np.split(prompts.tokens, prompts.offsets[1:-1]):
        pieces = np.flatnonzero(np.isin(data.FIRST_IMAGE_TOKEN + store.offsets[:-1], ids))
        pieces = sorted(
            pieces, key=lambda piece: ids.tolist().index(data.FIRST_IMAGE_TOKEN + store.offsets[piece])
        )
        is_image = np.append(ids >= data.FIRST_IMAGE_TOKEN, [False] * len(reply))
        inputs = {"input_ids": np.where(is_image, store.placeholder_id, [*ids, *reply])[None]}
        if pieces and model.config.model_type.startswith("qwen"):
            inputs["pixel_values"] = np.concatenate([store.pixels(piece) for piece in pieces])
            inputs["image_grid_thw"] = np.array([[1, *2 * store.grids[piece]] for piece in pieces])
            inputs["mm_token_type_ids"] = is_image[None].astype(int)
        elif pieces:
            inputs["pixel_values"] = np.stack([store.pixels(piece) for piece in pieces])[None]
        with torch.no_grad():
            logits = model(**{name: torch.tensor(value) for name, value in inputs.items()}).logits[0]
        found.append(logits[len(ids) - 1 : -1].log_softmax(-1)[range(len(reply)), reply].numpy())
    return np.stack(found)


def main():
    shutil.rmtree(FIXTURES, ignore_errors=True)
    expected = {}
    for model_type in IMAGE_TYPES:
        torch.manual_seed(0)
        ids = write_image_tokenizer(folder := FIXTURES / model_type, model_type)
        ids = {name: value for name, value in ids.items() if name.startswith(("image", "video", "vision"))}
        config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SETTINGS[model_type]), **ids)
        model = randomised(transformers.AutoModelForImageTextToText.from_config(config), model_type)
        model.to(torch.bfloat16).save_pretrained(folder)
        (folder / "generation_config.json").unlink()
        expected[model_type] = reply_logprobs(folder)
    np.savez(FIXTURES / "expected.npz", **expected)


if __name__ == "__main__":
    main()
