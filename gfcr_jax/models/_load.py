"""Loading a Hugging Face model."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gfcr_jax.errors import UserError
from gfcr_jax.models._checkpoint import WeightFiles
from gfcr_jax.models._config import DecoderConfig
from gfcr_jax.models._config_json import parse_config
from gfcr_jax.models._decoder import Decoder
from gfcr_jax.models._files import NameOrFolder, read_settings
from gfcr_jax.models._names import EMBEDDING, HEAD, named_params
from gfcr_jax.models._stored_names import Tensor, from_stored

Place = Callable[[str, np.ndarray], jax.Array]


def read_config(name_or_folder: NameOrFolder) -> DecoderConfig:
    """The config of a Hugging Face model, without fetching its weights.

    Raises:
        UserError: if the model cannot be found, or has an architecture or setting that is not supported.
    """
    return checked_config(read_settings(name_or_folder), name_or_folder)


def checked_config(settings: dict[str, Any], name_or_folder: NameOrFolder) -> DecoderConfig:
    try:
        return parse_config(settings)
    except UserError as error:
        raise UserError(f"{name_or_folder}/config.json: {error}") from error
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{name_or_folder}/config.json has a value of the wrong type: {error}") from error


def load(name_or_folder: NameOrFolder, *, place: Place | None = None) -> Decoder:
    """A Hugging Face model, from the Hub or a folder, with float32 weights. It needs no tokenizer.

    Args:
        name_or_folder: The model.
        place: Puts one tensor, given with its name, on the devices. By default, all go to the first.

    Raises:
        UserError: if the model cannot be found, is not supported, or its weights do not fit its config.
    """
    return read_decoder(read_config(name_or_folder), WeightFiles(name_or_folder), str(name_or_folder), place)


def read_decoder(config: DecoderConfig, checkpoint: WeightFiles, origin: str, place: Place | None) -> Decoder:
    model = nnx.eval_shape(lambda: Decoder(config))
    tensors = _match_tensors(model, checkpoint, origin)
    for name, param, kernel_of in named_params(model):
        tensor = tensors[name].read()
        tensor = tensor if kernel_of is None else tensor.swapaxes(-1, -2)
        tensor = tensor.astype(np.float32, order="C", copy=False)
        # Waiting for each transfer keeps only one tensor on the host at a time.
        param.set_value((place(name, tensor) if place else jax.device_put(tensor)).block_until_ready())
    return model


class StoredModel:
    """A Hugging Face name or folder. Only its `config.json` is read until the weights are needed.

    Args:
        config: The sizes to assume, so that nothing is read.

    Attributes:
        fingerprint: Recognises the weights wherever they have moved. `load` sets it.
        checkpoint: Of a run, if the weights are not those in `name`, which still has the tokenizer.
    """

    checkpoint: str | None = None

    def __init__(self, name: str, config: DecoderConfig | None = None):
        self.name, self.config, self.fingerprint = name, config or read_config(name), ""

    def load(self, place: Place) -> Decoder:
        """The model, with each tensor put on the devices by `place(name, tensor)`."""
        digest = hashlib.sha256()

        def digest_and_place(name: str, tensor: np.ndarray) -> jax.Array:
            digest.update(tensor[:1].tobytes())
            return place(name, tensor)

        model = self.read(digest_and_place)
        self.fingerprint = digest.hexdigest()
        return model

    def read(self, place: Place) -> Decoder:
        """`load` without the fingerprint, for subclasses to replace."""
        return load(self.name, place=place)

    def read_fingerprint(self) -> str:
        """Reads the weights for their fingerprint alone, and keeps none."""
        self.load(lambda name, tensor: jnp.zeros(()))
        return self.fingerprint


def _match_tensors(model: Decoder, checkpoint: WeightFiles, origin: str) -> dict[str, Tensor]:
    """The stored tensor of each parameter. Raises `UserError` unless they match the model exactly."""
    tensors = from_stored(checkpoint, model.config)
    if model.config.tie_embeddings and HEAD in tensors:
        # Tied weights may be stored under either name, or both.
        head = tensors.pop(HEAD)
        embedding = tensors.setdefault(EMBEDDING, head)
        if embedding is not head and not np.array_equal(head.read(), embedding.read()):
            raise UserError(
                f"{origin}: config.json ties the embeddings, but the stored {HEAD} differs from {EMBEDDING}. "
                'If the head was trained separately, set "tie_word_embeddings": false there.'
            )

    shapes = {entry.name: entry.stored_shape for entry in named_params(model)}
    missing = [name for name in shapes if name not in tensors]
    unexpected = [tensor.label for name, tensor in tensors.items() if name not in shapes]
    misshapen = [
        f"{tensor.label} is {list(tensor.shape)} instead of {list(shapes[name])}"
        for name, tensor in tensors.items()
        if name in shapes and tensor.shape != shapes[name]
    ]
    problems = [
        f"{kind}: {', '.join(names[:3])}" + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        for kind, names in (("missing", missing), ("unexpected", unexpected), ("misshapen", misshapen))
        if names
    ]
    if problems:
        advice = "Check that config.json and the weights come from the same model."
        if missing == [HEAD]:
            advice = 'If the head is the embedding, set "tie_word_embeddings": true in config.json.'
        raise UserError(f"The tensors of {origin} do not fit its config ({'; '.join(problems)}). {advice}")
    return tensors
