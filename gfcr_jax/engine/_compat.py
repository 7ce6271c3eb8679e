"""Imports JetStream without TensorFlow, and without its changes to the root logger.

JetStream imports seqio, and so TensorFlow, only for two vocabulary classes that an engine working on
token ids never uses. Placeholders stand in for them during the import; the real seqio, if it is
installed, still imports afterwards.
"""

import importlib
import importlib.metadata
import logging
import sys
import types
from typing import Any

from gfcr_jax.errors import UserError

_VERSION = "0.2.2"  # later code changed what `prefill` returns
_INSTALL = (
    f"pip install --no-deps google-jetstream=={_VERSION} && "
    "pip install grpcio prometheus-client shortuuid tiktoken"
)


def import_jetstream(module: str) -> Any:
    """The named module of the `jetstream` package."""
    try:
        found = importlib.metadata.version("google-jetstream")
    except importlib.metadata.PackageNotFoundError:
        found = "none"
    if found != _VERSION:
        raise UserError(
            f"gfcr_jax needs google-jetstream {_VERSION}, and found {found}. Install it, without TensorFlow, "
            f"with: {_INSTALL}"
        )
    placeholders = {}
    if "seqio" not in sys.modules:
        placeholders = {name: types.ModuleType(name) for name in ("seqio", "seqio.vocabularies")}
        for name in ("Vocabulary", "SentencePieceVocabulary"):
            setattr(placeholders["seqio.vocabularies"], name, type(name, (), {}))
    sys.modules.update(placeholders)
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    try:
        return importlib.import_module(f"jetstream.{module}")
    except ModuleNotFoundError as error:
        raise UserError(f"JetStream needs {error.name}, which is not installed. Run: {_INSTALL}") from error
    finally:
        # The orchestrator's module sets the level to DEBUG and adds a handler for stdout.
        root.setLevel(level)
        for handler in set(root.handlers) - set(handlers):
            root.removeHandler(handler)
        for name in placeholders:
            del sys.modules[name]
