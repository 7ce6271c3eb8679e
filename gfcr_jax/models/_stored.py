"""A model that is named now and loaded later."""

import hashlib
from collections.abc import Callable

import jax
import numpy as np

from gfcr_jax.models._config import DecoderConfig
from gfcr_jax.models._decoder import Decoder
from gfcr_jax.models._load import load, read_config


class StoredModel:
    """A Hugging Face name or folder. Only its `config.json` is read until the weights are needed.

    Args:
        config: The sizes to assume, so that nothing is read.

    Attributes:
        fingerprint: Recognises the weights wherever they have moved. `load` sets it.
    """

    def __init__(self, name: str, config: DecoderConfig | None = None):
        self.name, self.config, self.fingerprint = name, config or read_config(name), ""

    def load(self, place: Callable[[str, np.ndarray], jax.Array]) -> Decoder:
        """The model, with each tensor put on the devices by `place(name, tensor)`."""
        digest = hashlib.sha256()

        def digest_and_place(name: str, tensor: np.ndarray) -> jax.Array:
            digest.update(tensor[:1].tobytes())
            return place(name, tensor)

        model = load(self.name, place=digest_and_place)
        self.fingerprint = digest.hexdigest()
        return model
