"""A model's architecture and tokenizer, as JSON for `run.json`, so that a later change to them is noticed."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from typing import Any

from gfcr_jax import data, models
from gfcr_jax.data import behaviour_digest, vocabulary_of

Traits = dict[str, Any]

_DIGESTS = {
    "vocabulary": "the tokenizer's vocabulary",
    "tokenization": "how the tokenizer splits text into tokens or joins them again",
    "chat_template": "the chat template",
}


def traits_of(config: models.DecoderConfig, tokenizer: data.Tokenizer) -> Traits:
    """The traits. The context length and the EOS ids are left out, because they change no log-prob."""
    settings = dataclasses.asdict(config)
    del settings["max_positions"]
    return json.loads(json.dumps(settings)) | {  # tuples come back from a file as lists
        "vocabulary": _digest(vocabulary_of(tokenizer)),
        "tokenization": behaviour_digest(tokenizer),
        "chat_template": _digest(tokenizer.template_source),
    }


def changes(stored: Traits, found: Traits) -> str:
    """Describes the traits that differ, if any. Traits that the stored run did not record are ignored."""
    if stored.get("vocabulary") != found.get(
        "vocabulary"
    ):  # then a change of tokenization goes without saying
        found = {name: trait for name, trait in found.items() if name != "tokenization"}
    return "; ".join(_differences(stored, found))


def _differences(stored: Traits, found: Traits, prefix: str = "") -> Iterator[str]:
    for name, now in found.items():
        before = stored.get(name, now)
        if isinstance(before, dict) and isinstance(now, dict):
            yield from _differences(before, now, f"{prefix}{name}.")
        elif before != now:
            yield _DIGESTS.get(name, f"{prefix}{name}, from {before} to {now}")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
