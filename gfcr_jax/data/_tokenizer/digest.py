"""A digest of how a tokenizer treats text, independent of how its files are written.

Stored runs hold the digest, so these probes must never change. Store a digest of new probes under a new name.
"""

import hashlib
import json
import re
import struct
import unicodedata
from collections.abc import Iterator
from typing import Any

from gfcr_jax.data._tokenizer.tokenizer import Tokenizer, vocabulary_of
from gfcr_jax.errors import UserError

_PHRASES = (
    "The Quick brown fox, it's said, DOESN'T jump; we'll see... (won't we?!)",
    "1 12 123 1234 1234567890 3.14159 -2,000 1e-5 x2y  42\n\n7",
    "def f(x_y):\n\tif x_y>=0:\r\n        return camelCase['k']  # a/b\n\n\n",
    "\\frac{1}{2} $x^2$ ``q'' <b>https://a.b/c?d=e</b>",
    "\u00e9 e\u0301 \u00c9 \u00df \u0130 \ufb01 \u00b2 \u00bd \uff21 \u212b \u2026 \u201cq\u201d \u2013",
    "\u4f60\u597d\u3002 \u3053\u3093 \ud55c\uae00 \u041c\u0438\u0440 \u0633\u0644\u0627\u0645 \U0001f600",
    "a\u00a0b\u200bc\u3000d\u2581e\x00f\x7f",
)
_TAG = re.compile(r"<.+>|\[.+\]")
_IDS_PER_TEXT = 64
_IDS_TRIED_ALONE = 256  # at each end of the vocabulary, where single characters and added tokens are


def behaviour_digest(tokenizer: Tokenizer) -> str:
    """Covers merges, scores, the normaliser, the pre-tokenizer, added tokens, BOS and the decoder.

    Only the merges and scores are read as they are. The other parts are probed with sample texts, since
    each release of transformers builds and saves the same rules in its own way.
    """
    digest = hashlib.sha256()
    for result in (_ranking(tokenizer._backend), *_results(tokenizer)):
        digest.update(json.dumps(result).encode())
    return digest.hexdigest()


def _ranking(backend: Any) -> list[Any]:
    """BPE's merges in their order, or a unigram model's scores."""
    model = json.loads(backend.backend_tokenizer.to_str())["model"] if backend.is_fast else {}
    if model.get("type") == "Unigram":  # in single precision, since saving can change a double's last digit
        return [struct.pack("<f", score).hex() for _, score in model["vocab"]]
    return model.get("merges", [])


def _results(tokenizer: Tokenizer) -> Iterator[Any]:
    vocabulary = vocabulary_of(tokenizer)
    ids = sorted(set(vocabulary.values()))
    runs = [tokenizer.spell(ids[at : at + _IDS_PER_TEXT]) for at in range(0, len(ids), _IDS_PER_TEXT)]
    alone = [tokenizer.spell([token]) for token in ids[:_IDS_TRIED_ALONE] + ids[-_IDS_TRIED_ALONE:]]
    yield runs, alone

    word = next((text for text in alone if text.isascii() and text.isalnum()), "")
    tags = sorted(filter(_TAG.fullmatch, vocabulary))
    tag_runs = [" ".join(tags[at : at + _IDS_PER_TEXT]) for at in range(0, len(tags), _IDS_PER_TEXT)]
    settings = [form for text in alone for form in (text, f"{word}{text}{text}{word}", f" {text} {word} ")]
    known = "".join(runs + alone)
    # Leave out characters added after Unicode 3.2: a newer library may class them as letters and split anew.
    recent = {ord(each): None for each in set(known) if unicodedata.ucd_3_2_0.category(each) == "Cn"}
    for text in [*runs, *tag_runs, *settings]:
        yield _encoded(tokenizer, text.translate(recent))
    for phrase in _PHRASES:
        for text in (phrase, *phrase.split(" "), *phrase):
            yield _encoded(tokenizer, text)


def _encoded(tokenizer: Tokenizer, text: str) -> list[int] | None:
    try:
        return tokenizer.encode_prompts([text])[0]
    except UserError:
        return None
