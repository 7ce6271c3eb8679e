"""The `gfcr` command."""

from gfcr_jax.cli._config_file import loaded_config
from gfcr_jax.cli._main import main

__all__ = ["main"]
