import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gfcr_jax import models
from gfcr_jax.errors import UserError

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def change_tensors(folder, change):
    """Rewrites the checkpoint with the entries of `change(tensors)`; None removes one."""
    tensors = load_file(folder / "model.safetensors")
    tensors |= change(tensors)
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / "model.safetensors")
    return folder


def test_weights_are_float32_whatever_was_stored(case, tiny):
    leaves = jax.tree.leaves(tiny(case))
    assert all(isinstance(leaf, jax.Array) and leaf.dtype == np.float32 for leaf in leaves)


def test_a_tied_config_with_another_head_is_refused(edited):
    with pytest.raises(UserError, match=r"lm_head\.weight differs"):
        models.load(edited("llama2", tie_word_embeddings=True))


def test_an_untied_config_without_a_head_is_refused(edited):
    with pytest.raises(UserError, match=r"missing: lm_head\.weight.*tie_word_embeddings"):
        models.load(edited("llama_tied", tie_word_embeddings=False))


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: {HEAD: tensors[EMBEDDING]},
        lambda tensors: {HEAD: tensors[EMBEDDING], EMBEDDING: None},
        lambda tensors: {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, np.float32)},
    ],
)
def test_redundant_tensors_are_accepted(change, edited, tokens, expected):
    model = models.load(change_tensors(edited("llama_tied"), change))
    np.testing.assert_allclose(model(tokens), expected["llama_tied"], atol=1e-4)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"model.norm.weight": None}, "missing: model.norm.weight"),
        ({"score.weight": np.ones(2, np.float32)}, "unexpected: score.weight"),
        ({"model.norm.weight": np.ones(3, np.float32)}, r"model.norm.weight is \[3\] instead of \[16\]"),
        ({"model.norm.weight": np.ones(16, np.int8)}, "I8. Quantised"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(entries, message, edited):
    with pytest.raises(UserError, match=message):
        models.load(change_tensors(edited("llama2"), lambda _: entries))


@pytest.mark.parametrize(
    ("name", "file", "damage", "message"),
    [
        ("llama2", "model.safetensors", lambda p: p.rename(p.with_name("pytorch_model.bin")), "Pickled"),
        ("llama2", "model.safetensors", lambda p: p.write_bytes(p.read_bytes()[:-9]), "not a whole"),
        ("llama3", "model-00002-*", lambda p: p.unlink(), "model-00002.* is missing"),
        ("llama3", "*.index.json", lambda p: p.write_text("{}"), "no weight_map"),
        ("llama2", "config.json", lambda p: p.unlink(), "no config.json"),
        ("llama2", "config.json", lambda p: p.write_text("{,"), "cannot be read as JSON"),
        ("llama2", "config.json", lambda p: p.rename(p.with_name("adapter_config.json")), "PEFT adapter"),
    ],
)
def test_damaged_folders_are_explained(name, file, damage, message, edited):
    folder = edited(name)
    damage(next(folder.glob(file)))
    with pytest.raises(UserError, match=message):
        models.load(folder)


@pytest.fixture
def hub_cache(monkeypatch, edited, tmp_path):
    """Stands in for the Hub with one sharded model, and returns the folder that it downloads into."""
    repository = edited("llama3")
    for name in ("consolidated.safetensors", "pytorch_model.bin", "tokenizer.json"):
        (repository / name).write_text("{}")

    def snapshot_download(name, *, allow_patterns, **_):
        if name != "someone/tiny":
            raise ConnectionError("no route to the Hub")
        for pattern in allow_patterns:
            for path in repository.glob(pattern):
                shutil.copy(path, tmp_path)
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return tmp_path


def test_only_the_needed_files_are_downloaded(hub_cache, fixtures, tokens, expected):
    models.read_config("someone/tiny")
    assert [path.name for path in hub_cache.iterdir()] == ["config.json"]
    np.testing.assert_allclose(models.load("someone/tiny")(tokens), expected["llama3"], atol=1e-4)
    assert {path.name for path in hub_cache.iterdir()} == {path.name for path in fixtures.glob("llama3/*")}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("./no/such", "folder ./no/such does not exist"),
        ("runs/a/model", "does not exist"),
        ("someone/else", "not a folder, and could not be downloaded.*no route"),
        (__file__, "is a file"),
        ("", "No model"),
    ],
    ids=["relative", "deep", "unreachable", "file", "empty"],
)
def test_a_model_that_cannot_be_found_is_explained(name, message, hub_cache):
    with pytest.raises(UserError, match=message):
        models.load(name)
