"""A reward model: a decoder of a supported family, with one number at its last token in place of logits."""

import functools
from typing import Any

import numpy as np

from gfcr_jax import data
from gfcr_jax.errors import UserError, require
from gfcr_jax.models._checkpoint import WeightFiles
from gfcr_jax.models._decoder import Decoder
from gfcr_jax.models._families import FAMILIES
from gfcr_jax.models._files import read_settings
from gfcr_jax.models._load import Place, StoredModel, checked_config, read_decoder

_SCORE = "score.weight"


def open_frozen(name: str) -> StoredModel:
    """A language model, or a reward model if that is what its `config.json` says."""
    architectures = read_settings(name).get("architectures") or ()
    is_classifier = any(str(each).endswith("ForSequenceClassification") for each in architectures)
    return StoredClassifier(name) if is_classifier else StoredModel(name)


class StoredClassifier(StoredModel):
    """A Hugging Face `...ForSequenceClassification` model. `load` gives its decoder, and `head` the rest."""

    def __init__(self, name: str):
        settings = read_settings(name)
        require(
            settings.get("model_type") in FAMILIES,
            f"The reward model {name} is a {settings.get('model_type')!r} model, and only "
            f"{', '.join(FAMILIES)} run inside the step. Call it from a reward function of your own.",
        )
        # Tied, because it has no output matrix.
        super().__init__(
            name, checked_config(settings | {"architectures": [], "tie_word_embeddings": True}, name)
        )
        self._pad_id = settings.get("pad_token_id")

    def read(self, place: Place) -> Decoder:
        files = WeightFiles(self.name)
        files.shapes.pop(_SCORE, None)
        return read_decoder(self.config, files, self.name, place)

    def head(self) -> np.ndarray:
        """[hidden] From the last hidden state to the reward."""
        files = WeightFiles(self.name)
        if (shape := files.shapes.get(_SCORE)) != (1, self.config.hidden_size):
            found = f"has {shape[0]} labels" if shape else f"has no {_SCORE}"
            raise UserError(f"{self.name} {found}, so it gives no single reward. Use a model with one label.")
        return files.read(_SCORE)[0].astype(np.float32)

    def encode(self, messages: list[dict[str, Any]], is_chat: bool) -> list[int]:
        """A conversation's tokens, up to the one at which transformers reads the reward."""
        tokenizer = self.tokenizer
        if is_chat and tokenizer.has_chat_template:
            text = tokenizer.render_whole(messages)
        else:
            text = ("\n\n" if is_chat else "").join(message["content"] for message in messages)
        ids = tokenizer.encode(tokenizer.encodable(text))
        while len(ids) > 1 and ids[-1] == self._pad_id:
            ids.pop()
        return ids

    @functools.cached_property
    def tokenizer(self) -> data.Tokenizer:
        return data.load_tokenizer(self.name)
