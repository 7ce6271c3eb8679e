import dataclasses
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gfcr_jax import models
from gfcr_jax.errors import UserError
from gfcr_jax.models import _checkpoint


def tensors_in(folder):
    return {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


def json_in(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def test_import_then_export_keeps_names_shapes_and_values(case, tiny, fixtures, tmp_path):
    models.save(tiny(case), tmp_path, source=fixtures / case)
    original, settings = tensors_in(fixtures / case), json_in(fixtures / case)
    if case == "gemma3_vision":  # exported as its language model alone
        prefix, settings = "language_model.", settings["text_config"]
        original = {name.removeprefix(prefix): x for name, x in original.items() if name.startswith(prefix)}
    exported = tensors_in(tmp_path)
    assert exported.keys() == original.keys()
    for name, tensor in original.items():
        np.testing.assert_array_equal(exported[name], tensor.astype(np.float32), strict=True)
    assert json_in(tmp_path).keys() >= settings.keys()
    assert models.read_config(tmp_path) == tiny(case).config


def test_a_tied_head_that_was_stored_is_stored_again(edited, tiny, tmp_path):
    source = edited("qwen3")
    tensors = tensors_in(source)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    save_file(tensors, source / "model.safetensors")
    models.save(tiny("qwen3"), tmp_path, source=source)
    assert tensors_in(tmp_path).keys() == tensors.keys()


@pytest.mark.parametrize(("generation", "eos_ids"), [([5, 6], [5, 6, 2, 7]), (None, [2, 7])])
def test_tokenizer_template_and_every_eos_id_are_kept(generation, eos_ids, edited, tiny, tmp_path):
    source = edited("llama2", eos_token_id=2)
    files = {
        "tokenizer.json": json.dumps({"added_tokens": [{"id": 7, "content": "<end>"}]}),
        "tokenizer_config.json": json.dumps({"eos_token": "<end>"}),
        "tokenizer.model": "pieces",
        "chat_template.jinja": "{{ messages }}",
        "additional_chat_templates/tools.jinja": "{{ tools }}",
    }
    for name, text in files.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    if generation:
        (source / "generation_config.json").write_text(json.dumps({"eos_token_id": generation, "top_k": 3}))

    models.save(tiny("llama2"), tmp_path, source=source)
    assert {name: (tmp_path / name).read_text() for name in files} == files
    written = json_in(tmp_path, "generation_config.json")
    assert written["eos_token_id"] == eos_ids
    assert written.get("top_k") == (3 if generation else None)


def test_the_export_has_both_layouts(case, tiny, tmp_path):
    models.save(tiny(case), tmp_path)
    settings = json_in(tmp_path)
    for dropped in (["rope_parameters"], ["rope_theta", "rope_scaling", "rope_local_base_freq"]):
        kept = {key: value for key, value in settings.items() if key not in dropped}
        (tmp_path / "config.json").write_text(json.dumps(kept))
        assert models.read_config(tmp_path) == tiny(case).config


@pytest.mark.parametrize(("name", "tied"), [("llama_tied", True), ("llama2", False)])
def test_the_tie_flag_comes_from_the_model(name, tied, edited, tiny, tokens, train, tmp_path):
    model = train(tiny(name))
    models.save(model, tmp_path, source=edited(name, tie_word_embeddings=not tied))
    assert json_in(tmp_path)["tie_word_embeddings"] is tied
    assert ("lm_head.weight" in tensors_in(tmp_path)) is not tied
    np.testing.assert_array_equal(models.load(tmp_path)(tokens), model(tokens))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_config_names_the_dtype_of_the_tensors(dtype, tiny, fixtures, tmp_path):
    models.save(tiny("llama2"), tmp_path, source=fixtures / "llama2", dtype=dtype)
    assert {x.dtype.name for x in tensors_in(tmp_path).values()} == {dtype}
    assert json_in(tmp_path)["dtype"] == json_in(tmp_path)["torch_dtype"] == dtype


def test_large_models_are_sharded(monkeypatch, tiny, tokens, tmp_path):
    monkeypatch.setattr(_checkpoint, "MAX_SHARD_BYTES", 8000)
    out = tmp_path / "new" / "model"
    models.save(tiny("llama2"), out)
    shards = {path.name for path in out.glob("*.safetensors")}
    assert len(shards) > 1
    assert set(json_in(out, "model.safetensors.index.json")["weight_map"].values()) == shards
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    np.testing.assert_array_equal(models.load(out)(tokens), tiny("llama2")(tokens))


def test_an_adapter_is_written_in_peft_format(tiny, fixtures, tmp_path):
    model = models.add_lora(tiny("llama2"), rank=2, alpha=4, targets=["up_proj"])
    models.save(model, tmp_path, source=fixtures / "llama2", adapter_only=True)
    assert {name: x.shape for name, x in tensors_in(tmp_path).items()} == {
        f"base_model.model.model.layers.{index}.mlp.up_proj.lora_{part}.weight": shape
        for index in range(2)
        for part, shape in (("A", (2, 16)), ("B", (24, 2)))
    }
    settings = json_in(tmp_path, "adapter_config.json")
    assert (settings["r"], settings["lora_alpha"], settings["target_modules"]) == (2, 4, ["up_proj"])
    assert not (tmp_path / "config.json").exists()


def test_a_folder_in_use_is_left_alone(tiny, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "notes.txt", tmp_path / "notes.txt" / "model"):
        with pytest.raises(UserError, match=r"already exists|Cannot write"):
            models.save(tiny("llama2"), out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("out", [".", "new"])
def test_a_failed_export_leaves_nothing(out, monkeypatch, tiny, fixtures, tmp_path):
    monkeypatch.setattr(_checkpoint, "MAX_SHARD_BYTES", 1000)  # so that shards precede the failure
    model = tiny("llama2")

    def with_head(value):
        return jax.tree.map(lambda x: np.full(x.shape, value) if x is model.head() else x, model)

    windowed = models.Decoder(dataclasses.replace(model.config, windows=(4, None)))
    for bad_model, options, message in [
        (with_head(1e6), {"dtype": "float16"}, "lm_head.weight has values too large"),
        (with_head(np.nan), {}, "lm_head.weight holds NaN"),
        (model, {"dtype": "int8"}, "int8"),
        (model, {"adapter_only": True}, "no LoRA adapter"),
        (model, {"source": fixtures / "llama3"}, "num_kv_heads=4 but its source has 2"),
        (windowed, {}, "cannot express this model's windows"),
    ]:
        with pytest.raises(UserError, match=message):
            models.save(bad_model, tmp_path / out, **options)
        assert not list(tmp_path.iterdir())
