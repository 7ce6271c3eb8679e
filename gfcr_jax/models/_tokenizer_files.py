"""Carrying a model's tokenizer, chat template and end-of-sequence ids into an export."""

import shutil
from pathlib import Path
from typing import Any

from gfcr_jax.data import load_tokenizer
from gfcr_jax.models._files import read_json, write_json

TOKENIZER_PATTERNS = [
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model*",
    "tekken.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
    "*processor_config.json",
]


def copy_tokenizer(source: Path, out: Path, settings: dict[str, Any]) -> None:
    """Copies the tokenizer's files, and writes a generation config that stops at every EOS id.

    `settings` is the model's `config.json`.
    """
    for pattern in TOKENIZER_PATTERNS:
        for path in source.glob(pattern):
            target = out / path.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)

    # `generate` looks only at the generation config, while training ends a rollout at any of these ids.
    path = out / "generation_config.json"
    if path.exists():
        generation = read_json(path)
    else:
        keys = ("bos_token_id", "pad_token_id")
        generation = {key: settings[key] for key in keys if settings.get(key) is not None}
    listed = _eos_ids(generation)
    every = list(dict.fromkeys([*listed, *_eos_ids(settings), *_tokenizer_eos_ids(source)]))
    if set(every) != set(listed):
        write_json(path, generation | {"eos_token_id": every})


def write_image_options(source: Path, out: Path, options: dict[str, Any]) -> None:
    """Makes the options the defaults of an export's image processor."""
    processor = load_tokenizer(source, image_options=options).image_processor
    assert processor is not None  # or the options would have been refused
    inner, outer = processor.changed_settings()
    if (path := out / "preprocessor_config.json").exists():
        write_json(path, read_json(path) | inner)
    settings = read_json(path) if (path := out / "processor_config.json").exists() else {}
    if "image_processor" in settings:  # as transformers 5 saves it
        settings["image_processor"] |= inner
    if settings := settings | outer:
        write_json(path, settings)


def _eos_ids(settings: dict[str, Any]) -> list[int]:
    ids = settings.get("eos_token_id")
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def _tokenizer_eos_ids(folder: Path) -> list[int]:
    def read(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).is_file() else {}

    settings = read("tokenizer_config.json")
    token = settings.get("eos_token") or read("special_tokens_map.json").get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    if text is None:
        return []
    tokenizer = read("tokenizer.json")
    vocabulary = tokenizer.get("model", {}).get("vocab")
    ids = dict(vocabulary) if isinstance(vocabulary, dict) else {}
    ids |= {added["content"]: int(key) for key, added in settings.get("added_tokens_decoder", {}).items()}
    ids |= {added["content"]: added["id"] for added in tokenizer.get("added_tokens", [])}
    return [ids[text]] if text in ids else []
