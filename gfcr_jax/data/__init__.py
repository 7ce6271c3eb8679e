"""Reads prompts as users have them, and tokenises them. Host code: nothing here imports JAX."""

from gfcr_jax.data._chat import PromptFormat
from gfcr_jax.data._prompt_set import PromptSet
from gfcr_jax.data._prompts import load_prompts
from gfcr_jax.data._rows import read_rows
from gfcr_jax.data._tokenizer import Tokenizer, load_tokenizer

__all__ = ["PromptFormat", "PromptSet", "Tokenizer", "load_prompts", "load_tokenizer", "read_rows"]
