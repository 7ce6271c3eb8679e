"""Imports transformers, which this library uses with no PyTorch."""

import logging
from typing import Any


def from_transformers(name: str) -> Any:
    """One of its classes. Importing one may log that PyTorch is absent, which is no news here."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_relevant)
    try:
        import transformers

        return getattr(transformers, name)
    finally:
        logger.removeFilter(is_relevant)
