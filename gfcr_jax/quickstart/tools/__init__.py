"""The offline task of `configs/tools.py`, and its tiny base model."""

from gfcr_jax.quickstart.tools._task import MODEL, problems, reward

__all__ = ["MODEL", "problems", "reward"]
