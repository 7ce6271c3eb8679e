"""Rebuilds `fixtures/`: what transformers gives for the tiny random towers of `towers.py`.

Run `python -m tests.vision.make_fixtures`. It needs torch and transformers 5.
"""

import json

import numpy as np
import torch
import transformers

from gfcr_jax import vision
from tests.vision import towers


def reference_model(settings):
    """transformers' whole model, whose tower has the weights of `towers.random_tensor`."""
    settings = json.loads(json.dumps(settings))
    config = transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for stored_name, tensor in model.state_dict().items():
        if name := vision.tower_name(stored_name):
            tensor.copy_(torch.from_numpy(towers.random_tensor(name, tuple(tensor.shape))))
    return model


@torch.no_grad()
def reference_features(model, store):
    """`[tokens, width]` for all of the store's pieces."""
    pieces = [torch.from_numpy(store.pixels(piece)) for piece in range(len(store.grids))]
    if pieces[0].ndim == 3:
        hidden = model.model.vision_model(torch.stack(pieces)).last_hidden_state
        return model.model.connector(hidden).flatten(0, 1).numpy()
    output = model.model.visual(torch.cat(pieces), patch_grids(model, store.grids))
    return torch.cat([output.pooler_output, *(output.get("deepstack_features") or [])], dim=1).numpy()


def reference_positions(model, store, tokens):
    """`[L, 3]` for a sequence of whole images and text."""
    starts = towers.FIRST_IMAGE_TOKEN + store.offsets[:-1]
    pieces = [starts.tolist().index(token) for token in tokens if token in starts]
    is_image = torch.from_numpy(tokens >= towers.FIRST_IMAGE_TOKEN)[None]
    ids = torch.where(is_image, model.config.image_token_id, torch.from_numpy(tokens).long())
    positions, _ = model.model.get_rope_index(ids, is_image.int(), patch_grids(model, store.grids[pieces]))
    return positions[:, 0].T.numpy()


def patch_grids(model, grids):
    merge = model.config.vision_config.spatial_merge_size
    return torch.tensor([[1, rows * merge, columns * merge] for rows, columns in grids.tolist()])


def default_settings(model_type):
    """A config with nothing left out, as transformers completes one that has only its type."""
    settings = transformers.AutoConfig.for_model(model_type).to_dict()
    kept = {key: settings[key] for key in ("model_type", "image_token_id", "scale_factor") if key in settings}
    if "scale_factor" in kept:
        kept["text_config"] = {"hidden_size": settings["text_config"]["hidden_size"]}
    return kept | {"vision_config": settings["vision_config"]}


def main():
    expected = {}
    for case, (settings, _) in towers.CASES.items():
        model, store = reference_model(settings), towers.store_for(case)
        expected[case] = reference_features(model, store)
        if case == "qwen3_vl":
            expected["positions"] = reference_positions(model, store, towers.mixed_prompt(store))
    towers.FIXTURES.mkdir(exist_ok=True)
    np.savez_compressed(towers.FIXTURES / "expected.npz", **expected)
    defaults = [json.dumps(default_settings(model_type)) for model_type in towers.MODEL_TYPES]
    (towers.FIXTURES / "default_configs.jsonl").write_text("\n".join(defaults) + "\n")


if __name__ == "__main__":
    main()
