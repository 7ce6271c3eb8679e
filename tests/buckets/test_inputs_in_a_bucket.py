import json

import jax
import numpy as np
import pytest

from gfcr_jax import UserError, data, models, quickstart

MODEL = "gs://bucket/model"


@pytest.fixture
def stored(cloud):
    cloud.put_folder(quickstart.MODEL, "model")
    return cloud


def test_data_is_read(cloud):
    cloud.put("my data/a[1].csv", b"prompt,answer\nq,1\n")
    assert list(data.read_rows("gs://bucket/my data/a[1].csv")) == [{"prompt": "q", "answer": "1"}]


def test_a_model_and_its_tokenizer_load_and_only_their_files_are_fetched_once(stored):
    others = {
        "model/pytorch_model.bin",
        "model/old/config.json",
        "model/../config.json",
        "model2/config.json",
    }
    for name in others:
        stored.put(name, b"unused")
    tokenizers = [data.load_tokenizer(name) for name in (MODEL, str(quickstart.MODEL))]
    assert len({(tuple(each.encode("12")), each.eos_ids) for each in tokenizers}) == 1
    assert models.read_config(f"{MODEL}/") == models.read_config(quickstart.MODEL)
    assert "model/model.safetensors" not in dict(stored.downloads)

    found, expected = (jax.tree.leaves(models.load(name)) for name in (MODEL, quickstart.MODEL))
    np.testing.assert_equal(jax.device_get(found), jax.device_get(expected))
    assert not others & dict(stored.downloads).keys()
    stored.downloads.clear()
    models.load(MODEL)
    assert stored.downloads == []


def test_a_file_that_changes_or_goes_is_not_served_from_the_cache(stored):
    settings = json.loads(stored.objects["model/config.json"])
    for positions in (111, 222):
        stored.put(
            "model/config.json", json.dumps(settings | {"max_position_embeddings": positions}).encode()
        )
        assert models.read_config(MODEL).max_positions == positions
    del stored.objects["model/config.json"]
    with pytest.raises(UserError, match=r"gs://bucket/model has no config\.json"):
        models.read_config(MODEL)


@pytest.mark.parametrize("load", [models.read_config, data.load_tokenizer])
def test_a_wrong_path_or_a_refusal_is_named(stored, load):
    for path in ("gs://bucket/mode", f"{MODEL}/config.json"):
        with pytest.raises(UserError, match=f"no files under {path}"):
            load(path)
    stored.fault = lambda method, url: 401
    with pytest.raises(UserError, match=r"Unauthorized.*account may list and read"):
        load(MODEL)
