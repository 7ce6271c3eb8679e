"""Comparisons with transformers on PyTorch."""

import dataclasses
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

from gfcr_jax import models
from gfcr_jax.models import _checkpoint

pytestmark = pytest.mark.torch

LONG_TOKENS = np.random.default_rng(1).integers(32, size=(1, 300))

TRANSFORMERS4_SCRIPT = """
import pathlib, sys, numpy as np, torch, transformers
assert transformers.__version__.startswith("4."), transformers.__version__
root = pathlib.Path(sys.argv[1])
tokens = torch.tensor(np.load(root / "tokens.npy"))
for config in root.glob("*/config.json"):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(config.parent, output_loading_info=True)
    assert not any(info.values()), info
    np.save(config.parent / "logits.npy", model(tokens).logits.detach().numpy())
"""


def load_in_transformers(folder):
    import torch
    import transformers

    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info  # missing, unexpected and mismatched keys
    return model


def logits_of(torch_model, tokens):
    import torch

    with torch.no_grad():
        return torch_model(torch.tensor(tokens)).logits.numpy()


@pytest.mark.parametrize("with_source", [True, False])
def test_exports_match_in_transformers_5(case, with_source, tiny, fixtures, tmp_path):
    models.save(tiny(case), tmp_path, source=fixtures / case if with_source else None)
    logits = logits_of(load_in_transformers(tmp_path), LONG_TOKENS)
    np.testing.assert_allclose(logits, tiny(case)(LONG_TOKENS), atol=1e-3)


@pytest.mark.full
def test_exports_match_in_transformers_4(tiny, fixtures, tmp_path):
    packages = os.environ.get("GFCR_TEST_TRANSFORMERS4")
    if not packages:
        pytest.skip("set GFCR_TEST_TRANSFORMERS4 to a folder with transformers 4; see .ci/full")
    exports = {}
    for folder in (path.parent for path in fixtures.glob("*/config.json")):
        if folder.name.startswith("qwen3_5"):  # which came with transformers 5
            continue
        model, name = tiny(folder.name), folder.name
        if name == "granitemoe":  # In transformers 4 its heads are always hidden_size / heads wide.
            model = models.Decoder(dataclasses.replace(model.config, head_size=4))
            folder = tmp_path / "sources" / name
            models.save(model, folder)
        for suffix, source in (("source", folder), ("bare", None)):
            out = tmp_path / f"{name}-{suffix}"
            exports[out] = model
            models.save(exports[out], out, source=source)
    np.save(tmp_path / "tokens.npy", LONG_TOKENS)
    command = [sys.executable, "-c", TRANSFORMERS4_SCRIPT, tmp_path]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": packages}, check=True)
    for out, model in exports.items():
        np.testing.assert_allclose(
            np.load(out / "logits.npy"), model(LONG_TOKENS), atol=1e-3, err_msg=out.name
        )


@pytest.mark.parametrize("name", ["llama_tied", "llama2", "gemma3"])
def test_a_trained_model_matches(name, monkeypatch, tiny, fixtures, tokens, train, tmp_path):
    monkeypatch.setattr(_checkpoint, "MAX_SHARD_BYTES", 8000)
    model = train(tiny(name))
    assert np.abs(model(tokens) - tiny(name)(tokens)).max() > 0.1
    models.save(model, tmp_path, source=fixtures / name)
    np.testing.assert_allclose(logits_of(load_in_transformers(tmp_path), tokens), model(tokens), atol=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3", "gemma3_text"])
def test_a_model_built_from_sizes_matches(model_type, tiny, tokens, tmp_path):
    model = models.Decoder(dataclasses.replace(tiny("llama_tied").config, model_type=model_type))
    models.save(model, tmp_path)
    np.testing.assert_allclose(logits_of(load_in_transformers(tmp_path), tokens), model(tokens), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "targets"), [("llama2", None), ("qwen3", ["q_proj", "v_proj"]), ("gemma3_vision", None)]
)
def test_lora_matches_merged_and_in_peft(name, targets, tiny, fixtures, tokens, train, tmp_path):
    import peft

    model = train(models.add_lora(tiny(name), rank=2, alpha=6, targets=targets), nnx.LoRAParam, steps=2)
    assert np.abs(model(tokens) - tiny(name)(tokens)).max() > 0.01
    models.save(model, tmp_path / "merged", source=fixtures / name)
    models.save(model, tmp_path / "adapter", source=fixtures / name, adapter_only=True)

    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype="float32")
    keys = adapted.load_adapter(tmp_path / "adapter", "again")
    assert not keys.missing_keys and not keys.unexpected_keys
    for loaded in (load_in_transformers(tmp_path / "merged"), adapted):
        np.testing.assert_allclose(logits_of(loaded, tokens), model(tokens), atol=1e-4)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("HuggingFaceTB/SmolLM2-360M-Instruct", marks=pytest.mark.full),
    ],
)
def test_smollm2_matches_transformers_and_exports_whole(name, tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    question = " ".join(f"What is {n} times {n + 7}?" for n in range(20))
    chat = [{"role": "user", "content": question}]
    tokens = np.array([tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"]])
    model, reference = models.load(name), load_in_transformers(name)
    logits = logits_of(reference, tokens)
    gap = np.abs(jax.nn.log_softmax(model(tokens)) - jax.nn.log_softmax(logits)).max()
    print(f"{name}: largest log-prob difference over {tokens.size} tokens is {gap:.1e}")
    assert gap < 1e-3

    models.save(model, tmp_path, source=name, dtype="bfloat16")
    exported = load_in_transformers(tmp_path)
    np.testing.assert_allclose(logits_of(exported, tokens), logits, atol=1e-4)
    assert exported.generation_config.eos_token_id == reference.generation_config.eos_token_id
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"] == tokens[0].tolist()


@pytest.mark.hub
@pytest.mark.full
def test_granite_moe_matches_transformers():
    import transformers

    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    chat = [{"role": "user", "content": " ".join(f"What is {n} times {n + 7}?" for n in range(12))}]
    ids = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(chat, return_dict=True)
    tokens = np.array([ids["input_ids"]])
    expected = jax.nn.log_softmax(logits_of(load_in_transformers(name), tokens))
    gap = np.abs(jax.nn.log_softmax(models.load(name)(tokens)) - expected).max()
    print(f"{name}: largest log-prob difference over {tokens.size} tokens is {gap:.1e}")
    assert gap < 1e-3
